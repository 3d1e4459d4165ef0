"""The keys under which training scripts save their state beside the weights."""

from collections.abc import Mapping

LIGHTNING_KEY = "pytorch-lightning_version"
"""Lightning's Trainer saves this entry beside the weights."""
_SCHEDULER_KEYS = ("lr_scheduler", "scheduler", "scheduler_state_dict", "lr_scheduler_state_dict", "lr_schedulers")


def find_scheduler_state(extras: Mapping[str, object]) -> object:
    """The scheduler's state, under any of the keys that scripts give it. Lightning keeps a list."""
    state = next((extras[key] for key in _SCHEDULER_KEYS if extras.get(key)), None)
    return (state[0] if len(state) == 1 else None) if isinstance(state, list) else state
