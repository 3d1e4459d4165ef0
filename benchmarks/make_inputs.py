"""Train a 374M-parameter Llama for one step on 4 CPU ranks, and save it with the real framework.

    torchrun --nproc-per-node 4 make_inputs.py FOLDER zero2|zero3|dcp|columns

`columns` is DCP with every matrix cut along its second axis. This takes about 14 GB of memory.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

CONFIG = transformers.LlamaConfig(
    hidden_size=1024, intermediate_size=2816, num_attention_heads=16, num_hidden_layers=24, vocab_size=32000
)


def loss_of(model):
    ids = torch.arange(4).view(1, 4) + 4 * dist.get_rank()
    return model(input_ids=ids, labels=ids).loss


def save_zero(model, folder, stage):
    import deepspeed

    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "allgather_bucket_size": 1 << 25, "reduce_bucket_size": 1 << 25},
    }
    engine = deepspeed.initialize(model=model.to(torch.bfloat16), config=settings)[0]
    engine.backward(loss_of(engine))
    engine.step()
    engine.save_checkpoint(folder)


def save_dcp(model, folder, *, columns):
    from torch.distributed import checkpoint, device_mesh, fsdp, tensor
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    options = {"mesh": device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))}
    if columns:
        options["shard_placement_fn"] = lambda parameter: tensor.Shard(parameter.ndim - 1)
    for unit in (*model.model.layers, model):
        fsdp.fully_shard(unit, **options)
    if not columns:
        optimizer = torch.optim.AdamW(model.parameters())
        loss_of(model).backward()
        optimizer.step()
        state = get_optimizer_state_dict(model, optimizer)
        checkpoint.save({"optimizer": state}, checkpoint_id=folder / "optimizer_0")
    checkpoint.save({"model": model.state_dict()}, checkpoint_id=folder / "pytorch_model_fsdp_0")


def main(folder, kind):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(CONFIG)
    if kind.startswith("zero"):
        save_zero(model, folder, int(kind.removeprefix("zero")))
    else:
        save_dcp(model, folder, columns=kind == "columns")
    if dist.get_rank() == 0:
        CONFIG.save_pretrained(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
