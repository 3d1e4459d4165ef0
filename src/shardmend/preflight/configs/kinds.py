"""Detect the kind of a file from its name or its content."""

import os
import re
from typing import Literal

from shardmend.preflight.configs.reading.source import BOM, SourceFile, UnrecognisedFileError

Kind = Literal["python", "shell", "accelerate", "deepspeed"]

_KIND_BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys((".py", ".ipynb"), "python"),
    **dict.fromkeys((".sh", ".bash", ".sbatch", ".slurm"), "shell"),
    **dict.fromkeys((".yaml", ".yml"), "accelerate"),
    **dict.fromkeys((".json", ".hjson", ".jsonc"), "deepspeed"),
}
_CONTENT_PATTERNS: dict[Kind, str] = {
    "python": r"(?m)^(?:import \w|from [\w.]+ import )",
    "shell": r"#SBATCH|torchrun\b|accelerate launch|torch\.distributed\.(?:run|launch)|\bdeepspeed +(?:--|\S+\.py)",
    "accelerate": r"""(?m)^[^\w\n]*(?:distributed_type|compute_environment)["']? *:""",
    "deepspeed": r"zero_optimization|train_micro_batch_size_per_gpu",
}


def unknown_kind_error(source: SourceFile) -> UnrecognisedFileError:
    """Return the error for a file that `lint` has no checks for."""
    message = f"{source.path} is not a DeepSpeed or Accelerate config, a Python script, a notebook or a launch script."
    return UnrecognisedFileError(message, "To skip such files, add --skip-unknown.")


def is_json(source: SourceFile) -> bool:
    """Return whether Accelerate reads this config as JSON, which it decides by the name alone."""
    return source.path.endswith(".json")


def detect_kind(source: SourceFile, *, require_content: bool) -> Kind:
    """Return the kind of a file. With `require_content`, a suffix alone is not enough to make it a config."""
    text = source.text.removeprefix(BOM)
    kind = _KIND_BY_SUFFIX.get(os.path.splitext(source.path)[1].lower())
    if kind is None:
        if text.lstrip().startswith("{"):
            return "deepspeed"
        for candidate, pattern in _CONTENT_PATTERNS.items():
            if re.search(pattern, text):
                return candidate
    elif kind == "deepspeed" and re.search(r'"distributed_type"\s*:', text):
        return "accelerate"
    elif not require_content or kind in ("python", "shell") or re.search(_CONTENT_PATTERNS[kind], text):
        return kind
    raise unknown_kind_error(source)
