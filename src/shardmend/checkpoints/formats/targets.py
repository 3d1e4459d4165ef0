"""The layouts that a training checkpoint can be written in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shardmend.checkpoints.formats.dcp.writer import write_dcp
from shardmend.checkpoints.formats.deepspeed.writer import write_zero
from shardmend.checkpoints.formats.torch_targets import write_torch
from shardmend.checkpoints.formats.training_state import Files, TrainingState


@dataclass(frozen=True)
class Target:
    """A layout that shardmend can write."""

    name: str
    """The value of `reshard --to`."""
    label: str
    """The layout's name for people."""
    lay_out: Callable[[TrainingState, int], Files]
    """Returns the files that hold a training state, for a number of ranks."""
    zero_stage: int | None = None


DCP = Target("dcp", "DCP", write_dcp)
TORCH = Target("torch", "torch files", write_torch)
ZERO_BY_STAGE = {
    stage: Target(f"zero{stage}", f"DeepSpeed ZeRO-{stage}", partial(write_zero, stage), stage) for stage in (1, 2, 3)
}
WRITERS = {target.name: target for target in (*ZERO_BY_STAGE.values(), DCP, TORCH)}
"""Every target, by its name."""
