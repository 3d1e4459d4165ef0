"""What is known of an environment. None always means "not known", which no rule takes for "absent"."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

LIBRARIES = (
    *("torch", "deepspeed", "transformers", "accelerate", "peft", "trl", "datasets", "lightning", "pytorch-lightning"),
    *("flash-attn", "bitsandbytes", "triton", "safetensors", "numpy"),
)
ABSENT = ""
"""The version of a tool that was looked for and not found."""


def numbers(version: str) -> tuple[int, ...]:
    match = re.match(r"\d{1,9}(?:\.\d{1,9})*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def gib(size_bytes: int) -> str:
    """Memory is sold and limited in binary units."""
    return f"{size_bytes / (1 << 30):,.1f} GiB" if size_bytes >= 1 << 30 else f"{size_bytes / (1 << 20):,.4g} MiB"


@dataclass
class Software:
    python: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    torch_cuda: str | None = None
    """The CUDA that torch was built for. ABSENT for a build for the CPU, and "ROCm ..." for AMD's."""
    nvcc: str | None = None
    compiler: str | None = None
    ninja: str | None = None
    has_headers: bool | None = None
    has_libaio: bool | None = None

    @property
    def is_for_cuda(self) -> bool:
        return bool(self.torch_cuda and numbers(self.torch_cuda))


class Gpu(NamedTuple):
    number: str
    uuid: str
    name: str
    total_bytes: int | None
    used_bytes: int | None


@dataclass
class Gpus:
    driver: str | None = None
    listed: list[Gpu] = field(default_factory=list)
    """By nvidia-smi."""
    driver_failure: str | None = None
    visible_devices: str | None = None
    usable: list[tuple[str, tuple[int, ...]]] | None = None
    """By torch: the name and compute capability of each."""
    architectures: list[str] = field(default_factory=list)
    complaint: str | None = None
    """What torch warned of while it looked for them."""


@dataclass
class Host:
    ram_bytes: int | None = None
    ram_free_bytes: int | None = None
    ram_limit_bytes: int | None = None
    swap_used_bytes: int | None = None
    shm_bytes: int | None = None
    shm_free_bytes: int | None = None
    memlock_bytes: int | None = None
    """None also where there is no limit."""
    has_infiniband: bool = False
    free_disk_bytes: dict[str, int] = field(default_factory=dict)
    interfaces: list[str] | None = None
    """Those that are up."""
    port: int | None = None
    port_is_free: bool | None = None
    is_outside_slurm_job: bool = False
    lock_ages_seconds: dict[str, int] = field(default_factory=dict)
