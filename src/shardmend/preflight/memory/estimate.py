"""The estimate for one model and one setup: the GPU's peak, the host's RAM and the checkpoint's size."""

from collections.abc import Iterator
from typing import NamedTuple

from shardmend.preflight.memory.model import Model
from shardmend.preflight.memory.setup import GPUS_PER_NODE, Setup
from shardmend.preflight.memory.step import Step
from shardmend.preflight.memory.torch_strategies import fully_sharded, replicated
from shardmend.preflight.memory.usage import Usage
from shardmend.preflight.memory.zero_strategies import partitioned_optimizer, partitioned_weights

GIB = 1 << 30
WORKSPACE_BYTES = 64 << 20
"""cuBLAS takes 32 MiB from torch's allocator for the forward pass's thread, and as much for autograd's."""
_CONTEXT_BYTES = GIB
_NCCL_BYTES = GIB
_FRAGMENTATION = 0.15
_PROCESS_BYTES = 3 * GIB
"""Python, torch and the CUDA libraries, in the host's RAM."""


class Estimate(NamedTuple):
    setup: Setup
    peak: Usage
    """Of rank 0."""
    allowance: dict[str, int]
    """Bytes that the card must have beyond the peak."""
    trained: int
    host_bytes: int
    """Of one node."""
    checkpoint_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.peak.total + sum(self.allowance.values())


def _moments(step: Step, rank: int) -> Iterator[Usage]:
    if step.setup.zero_stage == 3:
        return partitioned_weights(step)
    if step.setup.zero_stage:
        return partitioned_optimizer(step, rank)
    return fully_sharded(step) if step.setup.strategy == "fsdp2" else replicated(step)


def _peak(step: Step, rank: int = 0) -> Usage:
    peak = max(_moments(step, rank), key=lambda usage: usage.total)
    return peak.during(peak.phase, buffers=WORKSPACE_BYTES)


def _host_bytes(step: Step) -> int:
    setup = step.setup
    ranks, size = min(setup.gpus, GPUS_PER_NODE), setup.compute_bytes
    # While the model loads, each rank holds all of it, unless it is sharded as it arrives.
    stored = step.model.parameters * (size if setup.zero_stage or setup.lora_rank else 4)
    loading = stored if setup.strategy in ("zero3", "fsdp2") else ranks * stored
    offloaded = 0
    if setup.offload != "none":
        # Master weights, moments and fp32 gradients. Then 16-bit staging, or at stage 3 16-bit gradients.
        accumulated = size if setup.accumulation > 1 and setup.zero_stage < 3 else 0
        offloaded = (16 + size + accumulated) * step.trained_numel
        offloaded += size * (step.trained_numel + step.frozen_numel) * (setup.offload == "all")
    return ranks * _PROCESS_BYTES + max(loading, offloaded * ranks // setup.gpus)


def _checkpoint_bytes(step: Step) -> int:
    """To resume from: fp32 weights and two moments, and below stage 3 DeepSpeed's copy of the module."""
    has_module = step.setup.zero_stage in (1, 2)
    return (12 + step.setup.compute_bytes * has_module) * step.trained_numel


def estimate(model: Model, setup: Setup) -> Estimate:
    step = Step(model, setup)
    peak = _peak(step)
    # At stages 1 and 2 the last rank's gradients are due first, while the activations are still there.
    busiest = max(peak.total, _peak(step, setup.gpus - 1).total) if setup.zero_stage in (1, 2) else peak.total
    allowance = {
        "context": _CONTEXT_BYTES,
        "nccl": _NCCL_BYTES * (setup.gpus > 1),
        "fragmentation": int(_FRAGMENTATION * busiest),
        "other_ranks": busiest - peak.total,
    }
    return Estimate(setup, peak, allowance, step.trained_numel, _host_bytes(step), _checkpoint_bytes(step))
