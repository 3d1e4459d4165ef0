"""The files that Transformers' Trainer and Accelerate save beside the weights, and what their contents mean."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shardmend.frameworks.batch import Batch
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

STATE_FILE = "trainer_state.json"
"""The Trainer writes this file last, so a checkpoint without it is unfinished."""
ARGUMENTS_FILE = "training_args.bin"
"""The pickled `TrainingArguments`, which the Trainer writes with the weights."""
OPTIMIZER_FILE = "optimizer.pt"
SCHEDULER_FILE = "scheduler.pt"
"""Without this file the Trainer ignores the saved optimizer too, and resumes with a fresh one."""
SCALER_FILE = "scaler.pt"
"""The fp16 loss scaler. Many releases of Transformers 4 do not save it."""
ACCELERATE_OPTIMIZER_FILE = "optimizer.bin"
ACCELERATE_SCHEDULER_FILE = "scheduler.bin"
RNG_STATE_FILE = re.compile(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl")
"""The Trainer's and Accelerate's names. Each rank writes one such file."""

_ACCELERATE_FILES = frozenset(
    {"random_states_0.pkl", ACCELERATE_OPTIMIZER_FILE, "optimizer_0", "optimizer_0_rank0.bin"}
)


@dataclass(frozen=True)
class TrainerState:
    """The parsed contents of a `trainer_state.json`. Any entry may be missing or of the wrong type."""

    entries: Mapping[str, Any]

    @property
    def step(self) -> int | None:
        """Return the number of optimizer steps, including those that the fp16 loss scaler skipped."""
        step = self.entries.get("global_step")
        return step if type(step) is int else None

    @property
    def matches_final_model(self) -> bool:
        """Return whether the model that is saved at the end of the run has this checkpoint's weights.

        That holds for the last step, unless the Trainer loads the best checkpoint first.
        """
        is_last = self.step is not None and self.entries.get("max_steps") == self.step
        return is_last and not self.entries.get("best_model_checkpoint")

    @property
    def log_history(self) -> list[Any] | None:
        """Return the logged metrics, or None if the JSON document has none and so is not a Trainer's state."""
        history = self.entries.get("log_history")
        return history if isinstance(history, list) else None

    def with_micro_batch(self, micro_batch: int) -> dict[str, Any]:
        """Return the entries with a new micro batch. The Trainer may resume with it, whatever its arguments say."""
        return {**self.entries, "train_batch_size": micro_batch}


def training_batch(state: TrainerState, arguments: Mapping[str, object], ranks: int | None) -> Batch | None:
    """Return the batch of a run from its state and the attributes of its `TrainingArguments`, or None if unknown."""
    # The state has the size that `auto_find_batch_size` settled on.
    micro_batch = state.entries.get("train_batch_size") or arguments.get("per_device_train_batch_size")
    return Batch.parse(micro_batch, arguments.get("gradient_accumulation_steps"), ranks)


def training_precision(arguments: Mapping[str, object]) -> DType | None:
    """Return the precision that the attributes of a `TrainingArguments` select, or None if they do not say."""
    if arguments.get("bf16"):
        return BFLOAT16
    if arguments.get("fp16"):
        return FLOAT16
    return FLOAT32 if "bf16" in arguments else None


def detect_training_loop(file_names: Collection[str]) -> Literal["trainer", "accelerate"] | None:
    """Return the library that saves a checkpoint folder with these file names, or None if neither does."""
    if STATE_FILE in file_names:
        return "trainer"
    return None if _ACCELERATE_FILES.isdisjoint(file_names) else "accelerate"


def rng_state_file(rank: int, world_size: int) -> str:
    """Return the name under which the Trainer saves a rank's random number generators."""
    return "rng_state.pth" if world_size == 1 else f"rng_state_{rank}.pth"
