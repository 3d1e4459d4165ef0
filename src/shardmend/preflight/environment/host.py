"""Collect and check the facts about the machine's memory, disks, network and build locks."""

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

from shardmend.findings.catalogue import rule
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_bytes, format_names, shell_quote, shorten
from shardmend.preflight.environment.facts import Host, format_memory

_DEFAULT_PORT = 29500
_GIB = 1 << 30
_MIN_SHM_BYTES = _GIB
_MIN_RAM_BYTES_PER_GPU = 4 * _GIB
"""A process with torch and the CUDA libraries needs this much before it loads any model."""
_MIN_MEMLOCK_BYTES = _GIB
_MIN_DISK_BYTES = 10 * 10**9
_STALE_LOCK_SECONDS = 15 * 60
"""A running build writes files more often than this. Only its files can show that, as it may run on another node."""
_LOCAL_INTERFACE_PREFIXES = ("lo", "docker", "veth", "virbr", "br-")


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of those above it, for cgroups v1 and v2."""
    for line in _read_or_empty(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own_group = Path(group.lstrip("/"))
        for folder in (own_group, *own_group.parents):
            if (limit := _read_or_empty(root / "sys/fs/cgroup" / mount / folder / name).strip()).isdigit():
                yield int(limit)


def _add_memory_and_network(host: Host, root: Path) -> None:
    import psutil  # It is slow to import, and `explain` imports this module for its rules.

    with contextlib.suppress(OSError):  # A sandbox may have no /proc.
        memory = psutil.virtual_memory()
        host.ram_bytes, host.ram_free_bytes = memory.total, memory.available
        host.swap_used_bytes = psutil.swap_memory().used
        host.interfaces = sorted(name for name, status in psutil.net_if_stats().items() if status.isup)
    host.ram_limit_bytes = min((limit for limit in _cgroup_limits(root) if limit < (host.ram_bytes or 0)), default=None)
    if locked := re.search(r"Max locked memory +(\d+)", _read_or_empty(root / "proc/self/limits")):
        host.memlock_bytes = int(locked[1])
    with contextlib.suppress(OSError):
        host.shm_bytes, _, host.shm_free_bytes = shutil.disk_usage(root / "dev/shm")


def _cache_folder(variables: Mapping[str, str]) -> str:
    return variables.get("XDG_CACHE_HOME") or os.path.join(variables.get("HOME", "/"), ".cache")


def _free_disks(variables: Mapping[str, str]) -> dict[str, int]:
    """Return the free bytes of the working, temporary and model cache folders, with one folder for each disk."""
    models = variables.get("HF_HOME") or os.path.join(_cache_folder(variables), "huggingface")
    disks: dict[int, tuple[str, int]] = {}
    for folder in (".", variables.get("TMPDIR") or "/tmp", models):
        with contextlib.suppress(OSError):
            if (usage := shutil.disk_usage(folder)).total:  # Some FUSE mounts report no size at all.
                disks.setdefault(os.stat(folder).st_dev, (folder, usage.free))
    return dict(disks.values())


def _is_port_free(port: int) -> bool | None:
    """Bind to the port as torch's store does, without listening or connecting."""
    try:
        with socket.socket() as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(("", port))
    except OSError as error:
        return False if error.errno == errno.EADDRINUSE else None
    return True


def _lock_ages(variables: Mapping[str, str]) -> dict[str, int]:
    """Return the seconds since each locked extension build last wrote a file."""
    folder = variables.get("TORCH_EXTENSIONS_DIR") or os.path.join(_cache_folder(variables), "torch_extensions")
    ages = {}
    for pattern in ("*/lock", "*/*/lock"):
        for lock in sorted(glob.glob(os.path.join(glob.escape(folder), pattern))):
            with contextlib.suppress(OSError, ValueError):  # The build has just ended.
                ages[lock] = int(time.time() - max(each.stat().st_mtime for each in Path(lock).parent.iterdir()))
    return ages


def examine_host(variables: Mapping[str, str], root: Path) -> Host:
    """Return the facts about this machine. `root` is the folder that contains /proc, /sys and /dev."""
    host = Host(
        has_infiniband=any((root / "sys/class/infiniband").glob("*")),
        free_disk_bytes=_free_disks(variables),
        lock_ages_seconds=_lock_ages(variables),
    )
    _add_memory_and_network(host, root)
    has_slurm = shutil.which("sbatch", path=variables.get("PATH", "")) is not None
    host.is_outside_slurm_job = has_slurm and "SLURM_JOB_ID" not in variables
    port = variables.get("MASTER_PORT", str(_DEFAULT_PORT))
    # Under a launcher, the job itself is already using the port.
    if re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 1 << 16 and "RANK" not in variables:
        host.port, host.port_is_free = int(port), _is_port_free(int(port))
    return host


DISK_LOW = rule(
    "env-disk-low",
    "warning",
    "The working folder, the temporary folder or the model cache is on a disk that is nearly full.",
    "Free some space. `shardmend plan` says how large a checkpoint will be.",
)
PORT_IN_USE = rule(
    "env-port-in-use",
    "warning",
    "Another process listens on the master port, often a job that is still running.",
    "Choose another port, with MASTER_PORT or the launcher's --master_port.",
)
STALE_LOCK = rule(
    "env-stale-lock",
    "warning",
    "A build that was killed left its lock behind. The next job that needs that extension hangs without a message.",
)


def check_host(host: Host, variables: Mapping[str, str], gpu_count: int) -> Iterator[Finding]:
    """Yield the findings about memory, disks, the network and build locks."""
    yield from check_shared_memory(host)
    yield from _check_memory(host, max(gpu_count, 1))
    for folder, free in host.free_disk_bytes.items():
        if free < _MIN_DISK_BYTES:
            yield DISK_LOW(f"{'The working folder' if folder == '.' else folder} has {format_bytes(free)} free.")
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if variables.get(name) and host.interfaces is not None:
            yield from _check_interface(name, variables, host.interfaces)
    if host.port_is_free is False:
        yield PORT_IN_USE(f"Port {host.port} is in use on this machine.")
    for lock, age in host.lock_ages_seconds.items():
        is_stale = age > _STALE_LOCK_SECONDS
        state = "A build may be running"
        if is_stale:
            state = f"The build that holds this lock has written nothing for {age // 60:,} minutes"
        fix = f"If no job is building this extension: rm {shell_quote(lock)}"
        yield STALE_LOCK(f"{state}.", lock, fix=fix, severity=None if is_stale else "note")


SHM_SMALL = rule(
    "env-shm-small",
    "warning",
    "Data loader workers and NCCL pass data through `/dev/shm`. When it fills, they die with a bus error.",
    "In Docker, add --shm-size=16g or --ipc=host. In Kubernetes, mount an emptyDir with medium: Memory there.",
)


def check_shared_memory(host: Host) -> Iterator[Finding]:
    """Yield a finding if /dev/shm is too small or too full."""
    free = host.shm_bytes if host.shm_free_bytes is None else host.shm_free_bytes
    if host.shm_bytes is not None and free is not None and free < _MIN_SHM_BYTES:
        is_small = host.shm_bytes < _MIN_SHM_BYTES
        message = f"/dev/shm has a size of {format_memory(host.shm_bytes)}"
        if not is_small:
            message += f", of which {format_memory(free)} is free"
        yield SHM_SMALL(f"{message}.", fix=None if is_small else "Delete what dead jobs left in /dev/shm.")


RAM_LOW = rule(
    "env-ram-low",
    "warning",
    "Little RAM is free, or the job's cgroup allows little. Past the limit a process is killed without a message.",
    "Ask for more memory (in SLURM, --mem). `shardmend plan` says how much a model needs.",
)
SWAPPING = rule(
    "env-swapping",
    "warning",
    "The machine is short of RAM and has moved memory to swap, which makes offload and data loading very slow.",
    "Stop the processes that use the memory.",
)
MEMLOCK_LOW = rule(
    "env-memlock-low",
    "warning",
    "The limit on locked memory is low on a machine with InfiniBand, where NCCL must register its buffers.",
    "Run `ulimit -l unlimited` in the job. In Docker, add --ulimit memlock=-1.",
)


def _check_memory(host: Host, processes: int) -> Iterator[Finding]:
    needed, free, limit = _MIN_RAM_BYTES_PER_GPU * processes, host.ram_free_bytes, host.ram_limit_bytes
    if limit is not None and limit < needed:
        yield RAM_LOW(f"The cgroup allows {format_memory(limit)} of RAM, but training needs {format_memory(needed)}.")
    elif free is not None and free < needed:
        yield RAM_LOW(f"{format_memory(free)} of RAM is free, but training needs {format_memory(needed)}.")
    # Old pages stay in swap long after a shortage, so swap alone shows nothing.
    swapped = host.swap_used_bytes or 0
    if swapped > _GIB and free is not None and free < (host.ram_bytes or 0) / 10:
        yield SWAPPING(f"{format_memory(swapped)} is in swap, and less than a tenth of the RAM is free.")
    if host.has_infiniband and host.memlock_bytes is not None and host.memlock_bytes < _MIN_MEMLOCK_BYTES:
        lockable = format_memory(host.memlock_bytes)
        yield MEMLOCK_LOW(f"A process may lock {lockable} of memory, which is too little for InfiniBand.")


INTERFACE = rule(
    "env-interface",
    "error",
    "`NCCL_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME` selects no active interface, or only one that other nodes cannot "
    "reach.",
)


def _select_interfaces(name: str, setting: str, interfaces: list[str]) -> list[str]:
    """Gloo needs exact names. NCCL takes prefixes, or exact names after `=`, and a leading `^` excludes them."""
    if name.startswith("GLOO"):
        return setting.split(",") if set(setting.split(",")) <= set(interfaces) else []
    excludes, listed = setting.startswith("^"), setting.removeprefix("^")
    names = tuple(filter(None, listed.removeprefix("=").split(",")))
    if listed.startswith("="):
        return [interface for interface in interfaces if (interface in names) != excludes]
    return [interface for interface in interfaces if interface.startswith(names) != excludes]


def _check_interface(name: str, variables: Mapping[str, str], interfaces: list[str]) -> Iterator[Finding]:
    selected, setting = _select_interfaces(name, variables[name], interfaces), f"{name}={shorten(variables[name], 60)}"
    reachable = [each for each in interfaces if not each.startswith(_LOCAL_INTERFACE_PREFIXES)]
    available = format_names(reachable or interfaces, 6)
    fix = f"Unset {name}, or name an interface that every node has. This node has {available}."
    if not selected:
        yield INTERFACE(f"{setting} selects no interface that is up.", fix=fix)
    elif not set(selected) & set(reachable):
        is_multi_node = variables.get("SLURM_NNODES", "1") != "1"
        message = f"{setting} selects only {format_names(selected)}, which other nodes cannot reach."
        yield INTERFACE(message, fix=fix, severity=None if is_multi_node else "note")
