"""The layouts that can be written, by the names that `reshard --to` takes."""

from collections.abc import Callable
from functools import partial

from shardmend.checkpoints.formats.dcp.writer import write_dcp
from shardmend.checkpoints.formats.deepspeed.writer import write_zero
from shardmend.checkpoints.formats.torch_targets import write_torch
from shardmend.checkpoints.formats.training_state import Files, TrainingState

WRITERS: dict[str, Callable[[TrainingState, int], Files]] = {
    **{f"zero{stage}": partial(write_zero, stage) for stage in (1, 2, 3)},
    "dcp": write_dcp,
    "torch": write_torch,
}
"""Each takes the number of ranks."""
