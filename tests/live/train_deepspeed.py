"""torchrun ... train_deepspeed.py OUT: one run for each case, with a checkpoint after each of its two steps."""

import sys
from pathlib import Path

import deepspeed
import peft
import torch
import torch.distributed as dist
from common import llama, loss_of, record
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn


class Odd(nn.Module):
    """A module under two names, a frozen layer, a one-element parameter, and buffers of three types."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.scale = nn.Parameter(torch.ones(1))
        self.embed = nn.Embedding(47, 7)
        self.first = self.again = nn.Linear(7, 7)
        self.frozen = nn.Linear(7, 47).requires_grad_(False)
        self.register_buffer("seen", torch.tensor(2**50 + 1))
        self.register_buffer("keep", torch.tensor([True, False]))
        self.register_buffer("window", torch.tensor([0.0, -torch.inf]))

    def forward(self, input_ids, labels):
        self.seen += 1
        logits = self.frozen(self.first(self.embed(input_ids)) * self.scale)
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def tied():
    return llama(tie_word_embeddings=True)


def mostly_frozen():
    model = llama()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    return model


def lora():
    return peft.get_peft_model(tied(), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


BF16 = {"bf16": {"enabled": True}}
CASES = {
    "zero1": (Odd, {"stage": 1}, BF16),
    "zero1-bf16-optimizer": (llama, {"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2": (llama, {"stage": 2}, BF16),
    "zero2-fp32-tied": (tied, {"stage": 2}, {}),
    "zero2-aligned-elastic": (Odd, {"stage": 2, "parameter_alignment": True, "elastic_checkpoint": True}, BF16),
    "zero2-sgd": (llama, {"stage": 2}, BF16),
    "zero2-nofrozen": (mostly_frozen, {"stage": 2}, {}),
    "zero3": (llama, {"stage": 3}, BF16),
    "zero3-fp32-tied": (tied, {"stage": 3, "sub_group_size": 200}, {}),
    "zero3-odd": (Odd, {"stage": 3}, BF16),
    "zero3-lora-nofrozen": (lora, {"stage": 3}, BF16),
}


def live_weights(model, *, with_frozen):
    weights = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.requires_grad:
            weights[name] = safe_get_full_fp32_param(tensor)
        elif not isinstance(tensor, nn.Parameter):
            weights[name] = tensor
        elif with_frozen:
            with deepspeed.zero.GatheredParameters([tensor]):
                weights[name] = tensor.detach().clone()
    return weights


def train(folder, build, zero, precision):
    model, with_frozen = build(), "nofrozen" not in folder.name
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim == 1) == flag]} for flag in (False, True)]
    groups = [group for group in groups if group["params"]]
    optimizer = torch.optim.SGD(groups, 0.1, 0.9) if "sgd" in folder.name else torch.optim.AdamW(groups, 0.01)
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"reduce_bucket_size": 20_000, "stage3_param_persistence_threshold": 0, **zero},
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings | precision)[0]
    for step in (1, 2):
        engine.backward(loss_of(engine, step))
        engine.step()
        engine.save_checkpoint(folder / f"run/checkpoint-{step}", exclude_frozen_parameters=not with_frozen)
    record(folder, model, live_weights(model, with_frozen=with_frozen))
    engine.destroy()


if __name__ == "__main__":
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # plain gloo, with nothing to compile
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    for name, case in CASES.items():
        train(Path(sys.argv[1], name), *case)
    dist.destroy_process_group()
