"""The keys under which training scripts save their state beside the weights."""

from collections.abc import Mapping

LIGHTNING_KEY = "pytorch-lightning_version"
"""Lightning's Trainer saves this entry beside the weights."""
PER_GROUP_SCHEDULER_KEYS = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)
"""The entries of a scheduler's state that are lists with one value for each parameter group."""
_SCHEDULER_KEYS = ("lr_scheduler", "scheduler", "scheduler_state_dict", "lr_scheduler_state_dict", "lr_schedulers")


def find_scheduler_state(extras: Mapping[str, object]) -> object:
    """Return the scheduler's state from any of the keys that scripts save it under, or None unless there is one."""
    state = next((extras[key] for key in _SCHEDULER_KEYS if extras.get(key)), None)
    if isinstance(state, list):  # Lightning saves a list
        return state[0] if len(state) == 1 else None
    return state
