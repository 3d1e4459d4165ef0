"""Check, merge and rescue the checkpoints of distributed training runs, without torch.

The names in `__all__` are the public API, with those of `shardmend.training`, which need torch.
Everything else may change between releases.
"""

from importlib import import_module

from shardmend._version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shardmend import training as training
    from shardmend.checkpoints.check import check
    from shardmend.checkpoints.diff import diff
    from shardmend.checkpoints.latest import latest
    from shardmend.checkpoints.merge import merge, repair
    from shardmend.checkpoints.reading import open
    from shardmend.checkpoints.reshard import reshard
    from shardmend.checkpoints.seal import seal
    from shardmend.findings.errors import ShardmendError
    from shardmend.recovery.verdict import DamagedCheckpointError

__all__ = [
    "DamagedCheckpointError",
    "ShardmendError",
    "__version__",
    "check",
    "diff",
    "latest",
    "merge",
    "open",
    "repair",
    "reshard",
    "seal",
]

# Imported on first use, so that `shardmend --help` does not wait for NumPy.
_HOMES = {
    "DamagedCheckpointError": "recovery.verdict",
    "ShardmendError": "findings.errors",
    "check": "checkpoints.check",
    "diff": "checkpoints.diff",
    "latest": "checkpoints.latest",
    "merge": "checkpoints.merge",
    "open": "checkpoints.reading",
    "repair": "checkpoints.merge",
    "reshard": "checkpoints.reshard",
    "seal": "checkpoints.seal",
}


def __getattr__(name: str) -> object:
    if name == "training":
        return import_module("shardmend.training")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardmend' has no attribute {name!r}")
    return getattr(import_module(f"shardmend.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
