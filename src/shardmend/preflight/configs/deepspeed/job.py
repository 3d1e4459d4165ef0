"""A DeepSpeed config with all that decides its meaning: the route, the release and the number of ranks."""

import re
from dataclasses import dataclass
from importlib import metadata
from typing import Literal, NamedTuple

from shardmend.findings.errors import ShardmendError
from shardmend.preflight.configs.reading.tree import Node

Route = Literal["raw", "accelerate", "trainer"]
Version = tuple[int, ...]

NEWEST_DEEPSPEED: Version = (0, 20, 3)
OLDEST: Version = (0, 7, 0)
"""The releases between these two are the ones whose source the tables follow."""

_TRUE_WORDS = frozenset({"1", "on", "t", "true", "y", "yes"})
_FALSE_WORDS = frozenset({"0", "off", "f", "false", "n", "no"})


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


class Release(NamedTuple):
    version: Version
    origin: str

    @classmethod
    def parse(cls, text: str, origin: str) -> "Release":
        match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", text.strip())
        if not match:
            raise ShardmendError(f"{text!r} is not a DeepSpeed version.", "Give one such as 0.16.4.")
        return cls(tuple(int(part or 0) for part in match.groups()), origin)

    @classmethod
    def newest(cls) -> "Release":
        return cls(NEWEST_DEEPSPEED, "the newest known; none is installed")

    @classmethod
    def here(cls) -> "Release":
        try:
            return cls.parse(metadata.version("deepspeed"), "installed here")
        except metadata.PackageNotFoundError:
            return cls.newest()


def as_boolean(value: object) -> bool | None:
    """What pydantic and Accelerate's `str_to_bool` make of a value. None if they refuse it."""
    word = str(int(value) if isinstance(value, float) and value in (0, 1) else value).lower()
    return True if word in _TRUE_WORDS else False if word in _FALSE_WORDS else None


def as_whole(value: object) -> int | None:
    """The integer that pydantic makes of a value. None if it refuses it."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([+-]?\d{1,30}(?:_\d{3})*)(?:\.0+)?\s*", value)):
        return int(match[1])
    return int(value) if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None


@dataclass(frozen=True)
class Job:
    config: Node
    route: Route
    version: Version
    world_size: int | None = None

    @property
    def zero(self) -> Node:
        return self.config["zero_optimization"]

    @property
    def stage(self) -> int | None:
        """None where it is left to a flag, or invalid."""
        if isinstance(self.zero.value, bool):  # the form of 2020
            return int(self.zero.value)
        stage = 0 if self.zero["stage"].is_unset else as_whole(self.zero["stage"].value)
        return stage if stage in range(4) else None

    def zero_key(self, name: str) -> Node:
        """A stage-3 key, which may be written with or without its prefix."""
        return self.zero[f"stage3_{name}"] or self.zero[name]

    def precision_block(self, name: str) -> Node:
        alias = self.config["bfloat16"]
        return alias if name == "bf16" and alias and self.config[name].is_unset else self.config[name]

    def is_enabled(self, precision: str) -> bool:
        return bool(as_boolean(self.precision_block(precision)["enabled"].value))

    def offload(self, what: str) -> tuple[Node, str | None]:
        """The key that says where the `optimizer` or each `param` goes, and the device. None if it is not known."""
        legacy = self.zero["cpu_offload" if what == "optimizer" else "cpu_offload_param"]
        if as_boolean(legacy.value):
            return legacy, "cpu"
        device = self.zero[f"offload_{what}.device"]
        return device, None if device.is_deferred else str(device.value or "none")

    @property
    def data_parallel_size(self) -> int | None:
        """None where the ranks are not counted, or some of them share one batch."""
        sizes = (self.config[key] for key in ("tensor_parallel.autotp_size", "sequence_parallel_size"))
        shared = self.config["pipeline"].entries or any(size and size.value not in (0, 1) for size in sizes)
        return None if shared else self.world_size
