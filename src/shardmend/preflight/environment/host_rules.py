"""The rules about memory, disks, the network and build locks."""

from collections.abc import Iterator, Mapping

from shardmend.findings import machines as rules
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_bytes, format_names, shell_quote, shorten
from shardmend.preflight.environment.facts import Host, gib

_GIB = 1 << 30
_LEAST_SHM_BYTES = _GIB
_LEAST_RAM_BYTES = 4 * _GIB
"""For each GPU: a process with torch and the CUDA libraries, before any model."""
_LEAST_MEMLOCK_BYTES = _GIB
_LEAST_DISK_BYTES = 10 * 10**9
_STALE_SECONDS = 15 * 60
"""A live build writes a file more often. Its holder may be on another node, so no process can be looked for."""
_LOCAL_ONLY = ("lo", "docker", "veth", "virbr", "br-")


def judge_host(host: Host, variables: Mapping[str, str], gpu_count: int) -> Iterator[Finding]:
    yield from judge_shared_memory(host)
    yield from _memory(host, max(gpu_count, 1))
    for folder, free in host.free_disk_bytes.items():
        if free < _LEAST_DISK_BYTES:
            yield rules.DISK_LOW(f"{'The working folder' if folder == '.' else folder} has {format_bytes(free)} free.")
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if variables.get(name) and host.interfaces is not None:
            yield from _interface(name, variables, host.interfaces)
    if host.port_is_free is False:
        yield rules.PORT_IN_USE(f"Port {host.port} is in use on this machine.")
    for lock, age in host.lock_ages_seconds.items():
        is_stale = age > _STALE_SECONDS
        state = f"Its build has written nothing for {age // 60:,} minutes" if is_stale else "A build may be running"
        fix = f"If no job is building it: rm {shell_quote(lock)}"
        yield rules.STALE_LOCK(f"{state}.", lock, fix=fix, severity=None if is_stale else "note")


def judge_shared_memory(host: Host) -> Iterator[Finding]:
    free = host.shm_bytes if host.shm_free_bytes is None else host.shm_free_bytes
    if host.shm_bytes is not None and free is not None and free < _LEAST_SHM_BYTES:
        is_small = host.shm_bytes < _LEAST_SHM_BYTES
        message = f"/dev/shm holds {gib(host.shm_bytes)}" + f", of which {gib(free)} is free" * (not is_small)
        yield rules.SHM_SMALL(f"{message}.", fix=None if is_small else "Delete what dead jobs left in /dev/shm.")


def _memory(host: Host, processes: int) -> Iterator[Finding]:
    least, free, limit = _LEAST_RAM_BYTES * processes, host.ram_free_bytes, host.ram_limit_bytes
    if limit is not None and limit < least:
        yield rules.RAM_LOW(f"The cgroup allows {gib(limit)} of RAM, and training needs {gib(least)} to start.")
    elif free is not None and free < least:
        yield rules.RAM_LOW(f"{gib(free)} of RAM is free, and training needs {gib(least)} to start.")
    # Old pages stay in swap long after a shortage, so swap alone shows nothing.
    if (host.swap_used_bytes or 0) > _GIB and free is not None and free < (host.ram_bytes or 0) / 10:
        yield rules.SWAPPING(f"{gib(host.swap_used_bytes or 0)} is in swap, and less than a tenth of the RAM is free.")
    if host.has_infiniband and host.memlock_bytes is not None and host.memlock_bytes < _LEAST_MEMLOCK_BYTES:
        yield rules.MEMLOCK_LOW(f"A process may lock {gib(host.memlock_bytes)}, which is too little for InfiniBand.")


def _picked(name: str, setting: str, interfaces: list[str]) -> list[str]:
    """NCCL takes prefixes, or exact names after `=`, and leaves them out after `^`. Gloo needs each exact name."""
    if name.startswith("GLOO"):
        return setting.split(",") if set(setting.split(",")) <= set(interfaces) else []
    excludes, listed = setting.startswith("^"), setting.removeprefix("^")
    names = tuple(filter(None, listed.removeprefix("=").split(",")))
    return [each for each in interfaces if (each in names if listed[:1] == "=" else each.startswith(names)) != excludes]


def _interface(name: str, variables: Mapping[str, str], interfaces: list[str]) -> Iterator[Finding]:
    picked, setting = _picked(name, variables[name], interfaces), f"{name}={shorten(variables[name], 60)}"
    reachable = [each for each in interfaces if not each.startswith(_LOCAL_ONLY)]
    fix = f"Unset it, or name one that all nodes have. This one has {format_names(reachable or interfaces, 6)}."
    if not picked:
        yield rules.INTERFACE(f"{setting} picks no interface that is up.", fix=fix)
    elif not set(picked) & set(reachable):
        has_nodes = variables.get("SLURM_NNODES", "1") != "1"
        message = f"{setting} picks only {format_names(picked)}, which other nodes cannot reach."
        yield rules.INTERFACE(message, fix=fix, severity=None if has_nodes else "note")
