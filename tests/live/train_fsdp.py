"""torchrun ... train_fsdp.py OUT: one run for each case, with a checkpoint after each of its two steps."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import llama, loss_of, record
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard


def as_trainer(folder, model, optimizer):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": state}, checkpoint_id=folder / "optimizer_0")


def as_torchtitan(folder, model, optimizer):
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    dcp.save({**weights, "optimizer": state, "train_state": {"step": torch.tensor(2)}}, checkpoint_id=folder)


def without_collectives(folder, model, _):
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder, use_collectives=False)


def as_safetensors(folder, model, _):
    dcp.save(model.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))


def as_pretrained(folder, model, _):
    weights = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    if dist.get_rank() == 0:
        whole = llama()
        whole.load_state_dict(weights)
        whole.save_pretrained(folder, max_shard_size=7000)


CASES = {
    "dcp": (as_trainer, {}),
    "dcp-tied": (as_trainer, {"tie_word_embeddings": True}),
    "dcp-columns": (as_trainer, {}),
    "dcp-top-level": (as_torchtitan, {}),
    "dcp-per-rank-metadata": (without_collectives, {}),
    "dcp-safetensors": (as_safetensors, {}),
    "hf": (as_pretrained, {}),
}


def train(folder, save, changes):
    model, options = llama(**changes), {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))}
    if "columns" in folder.name:
        options["shard_placement_fn"] = lambda parameter: Shard(parameter.ndim - 1)
    for unit in (*model.model.layers, model):
        fully_shard(unit, **options)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in (1, 2):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        save(folder / f"run/checkpoint-{step}", model, optimizer)
    record(folder, model, {name: tensor.full_tensor() for name, tensor in model.state_dict().items()})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, case in CASES.items():
        train(Path(sys.argv[1], name), *case)
    dist.destroy_process_group()
