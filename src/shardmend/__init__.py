"""Check, merge and rescue the checkpoints of distributed training runs, without torch.

The names in `__all__` are the public API, with those of `shardmend.training`, which need torch.
Everything else may change between releases.
"""

from importlib import import_module

from shardmend._version import __version__

TYPE_CHECKING = False  # importing `typing` for this would slow the start
if TYPE_CHECKING:
    from shardmend import training as training
    from shardmend.api.check import check
    from shardmend.api.diff import DiffResult, diff
    from shardmend.api.drift import DriftResult, drift
    from shardmend.api.latest import latest
    from shardmend.api.ls import RunListing, ls
    from shardmend.api.merge import merge, repair
    from shardmend.api.open import Checkpoint, Weight, open
    from shardmend.api.reshard import ReshardResult, reshard
    from shardmend.api.rollback import RollbackResult, rollback
    from shardmend.api.seal import SealResult, seal
    from shardmend.checkpoints.recovery.verdict import CheckReport, DamagedCheckpointError
    from shardmend.checkpoints.writing.result import ExportResult
    from shardmend.findings.action import Action
    from shardmend.findings.errors import ShardmendError
    from shardmend.findings.finding import Finding

__all__ = [
    "Action",
    "CheckReport",
    "Checkpoint",
    "DamagedCheckpointError",
    "DiffResult",
    "DriftResult",
    "ExportResult",
    "Finding",
    "ReshardResult",
    "RollbackResult",
    "RunListing",
    "SealResult",
    "ShardmendError",
    "Weight",
    "__version__",
    "check",
    "diff",
    "drift",
    "latest",
    "ls",
    "merge",
    "open",
    "repair",
    "reshard",
    "rollback",
    "seal",
]

# Imported on first use, so that `shardmend --help` does not wait for NumPy.
_MODULES = {
    "Action": "findings.action",
    "CheckReport": "checkpoints.recovery.verdict",
    "Checkpoint": "api.open",
    "DamagedCheckpointError": "checkpoints.recovery.verdict",
    "DiffResult": "api.diff",
    "DriftResult": "api.drift",
    "ExportResult": "checkpoints.writing.result",
    "Finding": "findings.finding",
    "ReshardResult": "api.reshard",
    "RollbackResult": "api.rollback",
    "RunListing": "api.ls",
    "SealResult": "api.seal",
    "ShardmendError": "findings.errors",
    "Weight": "api.open",
    "check": "api.check",
    "diff": "api.diff",
    "drift": "api.drift",
    "latest": "api.latest",
    "ls": "api.ls",
    "merge": "api.merge",
    "open": "api.open",
    "repair": "api.merge",
    "reshard": "api.reshard",
    "rollback": "api.rollback",
    "seal": "api.seal",
}


def __getattr__(name: str) -> object:
    if name == "training":
        return import_module("shardmend.training")
    if name not in _MODULES:
        raise AttributeError(f"module 'shardmend' has no attribute {name!r}")
    return getattr(import_module(f"shardmend.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
