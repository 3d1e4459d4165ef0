"""Parse release numbers, and keep the facts about releases that more than one package needs."""

import re
from functools import lru_cache

Version = tuple[int, ...]
"""The major, minor and patch numbers, as far as they are given. It is empty if the version is unknown."""

OLDEST_DEEPSPEED: Version = (0, 7, 0)
NEWEST_DEEPSPEED: Version = (0, 20, 3)
"""The tables of config keys follow the source of the DeepSpeed releases between these two."""

AUTO_CAST_FIXED: Version = (0, 15, 3)
"""Before this DeepSpeed release, `fp16.auto_cast` also casts token ids to half precision."""

BROKEN_CONVERTER: Version = (0, 16, 0)
"""The `zero_to_fp32.py` of this DeepSpeed release writes uninitialised memory and exits 0. Checkpoints are intact."""

BROKEN_FSDP_SAVE: Version = (0, 34)
"""These Accelerate releases save an FSDP model with a flat embedding and an empty output head."""

_MAX_VERSION_LENGTH = 64


@lru_cache(maxsize=64)
def parse_version(text: str) -> Version:
    """Return the release numbers that `text` starts with, such as (0, 16, 0) for "0.16.0+cu121", or () if it has none.

    Whatever follows the version is ignored, because vendors' builds and pasted reports do not keep to PEP 440.
    """
    from packaging import version

    match = re.match(version.VERSION_PATTERN, text.strip()[:_MAX_VERSION_LENGTH], re.VERBOSE | re.IGNORECASE | re.ASCII)
    return version.Version(match[0]).release[:3] if match else ()


def format_version(version: Version) -> str:
    """Return the version as text, such as "0.16.0"."""
    return ".".join(map(str, version))


def is_release(text: str, release: Version) -> bool:
    """Return whether the version in `text` belongs to `release`. For example, "0.34.2" belongs to (0, 34)."""
    return parse_version(text)[: len(release)] == release
