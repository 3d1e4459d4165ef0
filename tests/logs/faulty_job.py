"""A small DDP job under torchrun, in which rank 1 has the fault named by the first argument.

If a folder is given as well, every rank that can leaves its flight recorder there.
"""

import datetime
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

fault = sys.argv[1]
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store = dist.FileStore(f"store-{attempt}", int(os.environ["WORLD_SIZE"]))
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
rank = dist.get_rank()
torch.manual_seed(0)
embedding, head = torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(embedding, head))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)


def strike(ids):
    if fault == "bad-id" or (fault == "restart" and attempt == 0):
        return ids + 16
    if fault == "bug":
        return {"ids": ids}["input_ids"]
    if fault == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "extra-collective":
        dist.broadcast(torch.ones(3), 0)
    if fault == "slow":
        print(f"[rank {rank}] tokenizing the next shard", flush=True)
        time.sleep(60)
    if fault == "stuck":
        time.sleep(60)
    return ids


def train():
    for step in range(1, 13):
        ids = torch.randint(16, (32,))
        if step == 5:
            # Only now, so that a slow start on a busy machine does not time out.
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3 if fault != "none" else 600))
        if rank == 1 and step == 6:
            if fault == "uneven":
                print(f"[rank {rank}] epoch 0 finished", flush=True)
                break
            ids = strike(ids)
        loss = torch.nn.functional.cross_entropy(model(ids), ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"[rank {rank}] step {step} loss {loss.item():.4f}", flush=True)
    dist.barrier()


try:
    train()
finally:
    for folder in sys.argv[2:]:
        Path(folder, f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
dist.destroy_process_group()
