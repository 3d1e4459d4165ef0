"""Check, merge and rescue the checkpoints of distributed training runs, without torch.

The names in `__all__` are the public API, with those of `shardmend.training`, which need torch.
Everything else may change between releases.
"""

from importlib import import_module

from shardmend._version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shardmend import training as training
    from shardmend.api.check import check
    from shardmend.api.diff import diff
    from shardmend.api.latest import latest
    from shardmend.api.merge import merge, repair
    from shardmend.api.open import open
    from shardmend.api.reshard import reshard
    from shardmend.api.seal import seal
    from shardmend.checkpoints.recovery.verdict import DamagedCheckpointError
    from shardmend.findings.errors import ShardmendError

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
    "DamagedCheckpointError": "checkpoints.recovery.verdict",
    "ShardmendError": "findings.errors",
    "check": "api.check",
    "diff": "api.diff",
    "latest": "api.latest",
    "merge": "api.merge",
    "open": "api.open",
    "repair": "api.merge",
    "reshard": "api.reshard",
    "seal": "api.seal",
}


def __getattr__(name: str) -> object:
    if name == "training":
        return import_module("shardmend.training")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardmend' has no attribute {name!r}")
    return getattr(import_module(f"shardmend.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
