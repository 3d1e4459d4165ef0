"""Facts about the machine, from /proc, /sys and the environment's variables. `root` is where those folders are."""

import contextlib
import errno
import glob
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardmend.preflight.environment.facts import Host

_DEFAULT_PORT = 29500


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Of this process's group and of each above it, under either version of cgroups."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if (limit := _text(root / "sys/fs/cgroup" / mount / folder / name).strip()).isdigit():
                yield int(limit)


def _add_memory_and_network(host: Host, root: Path) -> None:
    import psutil  # It is slow to import, and `explain` imports this module for its rules.

    with contextlib.suppress(OSError):  # A sandbox may have no /proc.
        memory = psutil.virtual_memory()
        host.ram_bytes, host.ram_free_bytes = memory.total, memory.available
        host.swap_used_bytes = psutil.swap_memory().used
        host.interfaces = sorted(name for name, status in psutil.net_if_stats().items() if status.isup)
    host.ram_limit_bytes = min((limit for limit in _cgroup_limits(root) if limit < (host.ram_bytes or 0)), default=None)
    if locked := re.search(r"Max locked memory +(\d+)", _text(root / "proc/self/limits")):
        host.memlock_bytes = int(locked[1])
    with contextlib.suppress(OSError):
        host.shm_bytes, _, host.shm_free_bytes = shutil.disk_usage(root / "dev/shm")


def _cache(variables: Mapping[str, str]) -> str:
    return variables.get("XDG_CACHE_HOME") or os.path.join(variables.get("HOME", "/"), ".cache")


def _free_disks(variables: Mapping[str, str]) -> dict[str, int]:
    """One folder for each disk."""
    models = variables.get("HF_HOME") or os.path.join(_cache(variables), "huggingface")
    disks: dict[int, tuple[str, int]] = {}
    for folder in (".", variables.get("TMPDIR") or "/tmp", models):
        with contextlib.suppress(OSError):
            if (usage := shutil.disk_usage(folder)).total:  # some FUSE mounts report no size at all
                disks.setdefault(os.stat(folder).st_dev, (folder, usage.free))
    return dict(disks.values())


def _is_free(port: int) -> bool | None:
    """Binds as torch's store does, and never listens or connects."""
    try:
        with socket.socket() as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(("", port))
    except OSError as error:
        return False if error.errno == errno.EADDRINUSE else None
    return True


def _lock_ages(variables: Mapping[str, str]) -> dict[str, int]:
    """For each lock, how long ago its build last wrote anything."""
    folder = variables.get("TORCH_EXTENSIONS_DIR") or os.path.join(_cache(variables), "torch_extensions")
    ages = {}
    for pattern in ("*/lock", "*/*/lock"):
        for lock in sorted(glob.glob(os.path.join(glob.escape(folder), pattern))):
            with contextlib.suppress(OSError, ValueError):  # the build has just ended
                ages[lock] = int(time.time() - max(each.stat().st_mtime for each in Path(lock).parent.iterdir()))
    return ages


def examine_host(variables: Mapping[str, str], root: Path) -> Host:
    host = Host(
        has_infiniband=any((root / "sys/class/infiniband").glob("*")),
        free_disk_bytes=_free_disks(variables),
        lock_ages_seconds=_lock_ages(variables),
    )
    _add_memory_and_network(host, root)
    has_slurm = shutil.which("sbatch", path=variables.get("PATH", "")) is not None
    host.is_outside_slurm_job = has_slurm and "SLURM_JOB_ID" not in variables
    port = variables.get("MASTER_PORT", str(_DEFAULT_PORT))
    # Under a launcher, the port is the job's own.
    if re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 1 << 16 and "RANK" not in variables:
        host.port, host.port_is_free = int(port), _is_free(int(port))
    return host
