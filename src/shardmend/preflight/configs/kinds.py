"""What kind of file this is, by its name and else by its text."""

import os
import re
from typing import Literal

from shardmend.preflight.configs.reading.source import BOM, SourceFile, UnrecognisedFileError

Kind = Literal["python", "shell", "accelerate", "deepspeed"]

_BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys((".py", ".ipynb"), "python"),
    **dict.fromkeys((".sh", ".bash", ".sbatch", ".slurm"), "shell"),
    **dict.fromkeys((".yaml", ".yml"), "accelerate"),
    **dict.fromkeys((".json", ".hjson", ".jsonc"), "deepspeed"),
}
_SIGNS: dict[Kind, str] = {
    "python": r"(?m)^(?:import \w|from [\w.]+ import )",
    "shell": r"#SBATCH|torchrun\b|accelerate launch|torch\.distributed\.(?:run|launch)|\bdeepspeed +(?:--|\S+\.py)",
    "accelerate": r"""(?m)^[^\w\n]*(?:distributed_type|compute_environment)["']? *:""",
    "deepspeed": r"zero_optimization|train_micro_batch_size_per_gpu",
}


def unrecognised(source: SourceFile) -> UnrecognisedFileError:
    return UnrecognisedFileError(
        f"{source.path} is no DeepSpeed or Accelerate config, Python script, notebook or launch script.",
        "To pass over such files, add --skip-unknown.",
    )


def is_json(source: SourceFile) -> bool:
    """Accelerate goes by the name alone."""
    return source.path.endswith(".json")


def detect_kind(source: SourceFile, *, require_content: bool) -> Kind:
    """With `require_content`, a name is not enough to make a file a config."""
    text = source.text.removeprefix(BOM)
    kind = _BY_SUFFIX.get(os.path.splitext(source.path)[1].lower())
    if kind == "deepspeed" and re.search(r'"distributed_type"\s*:', text):
        return "accelerate"
    if kind and (not require_content or kind in ("python", "shell") or re.search(_SIGNS[kind], text)):
        return kind
    if not kind and text.lstrip().startswith("{"):
        return "deepspeed"
    for each, sign in () if kind else _SIGNS.items():
        if re.search(sign, text):
            return each
    raise unrecognised(source)
