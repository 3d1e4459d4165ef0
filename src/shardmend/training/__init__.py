"""Resumes, saves and guards a torch training loop. This is the only package that imports torch.

The names in `__all__` are the public API. Each is imported on first use, and only the callback needs Transformers.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shardmend.training.batch_display import show_batch
    from shardmend.training.callback import ShardmendCallback
    from shardmend.training.fault import TrainingFault
    from shardmend.training.guard import Guard
    from shardmend.training.resuming import resume
    from shardmend.training.sanity_checks import can_overfit, preflight
    from shardmend.training.saving import save

__all__ = ["Guard", "ShardmendCallback", "TrainingFault", "can_overfit", "preflight", "resume", "save", "show_batch"]

_MODULES = {
    "Guard": "guard",
    "ShardmendCallback": "callback",
    "TrainingFault": "fault",
    "can_overfit": "sanity_checks",
    "preflight": "sanity_checks",
    "resume": "resuming",
    "save": "saving",
    "show_batch": "batch_display",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
