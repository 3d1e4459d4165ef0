import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence

import click

from shardmend.cli import render
from shardmend.cli.options import json_option
from shardmend.findings import formatting
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.machines import TORCH_MISSING
from shardmend.preflight.environment.collective import Meeting, meet
from shardmend.preflight.environment.examine import DEFAULT_SECONDS, Survey, survey
from shardmend.preflight.environment.facts import ABSENT, Gpus, Host, Software, gib
from shardmend.preflight.environment.pasted import MAX_PASTED_BYTES, check_pasted_report
from shardmend.storage.urls import refuse_url


@click.command("env")
@click.option("--python", metavar="PATH", help="Examine this interpreter or environment, of Python 3.8 or later.")
@click.option("--from", "pasted", metavar="FILE", help="Judge a saved ds_report, pip list or conda list. - is stdin.")
@click.option("--collective", is_flag=True, help="Under your launcher: join the ranks and time an all-reduce.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=DEFAULT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for torch, for the driver, and for the other ranks.",
)
@json_option
def command(python: str | None, pasted: str | None, collective: bool, timeout: int, as_json: bool) -> int:
    """Check this machine: versions, GPUs, memory, disks and the network. torch is imported only in a child process.

    \b
    Exit codes:
      0  ready (warnings are allowed)
      1  not ready
      2  the input is unreadable or not understood
    """
    if pasted is not None and (python or collective):
        raise click.UsageError("--from judges a text, and goes with neither --python nor --collective.")
    result: Meeting | Survey
    if collective:
        result = meet(python, timeout)
        if result.rank and not result.findings:
            return 0  # rank 0 speaks for all
    else:
        result = survey(python, timeout) if pasted is None else _from(pasted)
    if as_json:
        render.print_json(result.to_json())
    else:
        page = render.Page()
        _meeting(page, result) if isinstance(result, Meeting) else _survey(page, result)
        page.findings(result.findings)
        if not python and any(finding.id == TORCH_MISSING.id for finding in result.findings):
            page.next(*_in_active_environment())
    return 1 if only_errors(result.findings) else 0


def _in_active_environment() -> list[str]:
    """Under pipx, shardmend's own Python is not the one that trains."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    is_other = active and os.path.realpath(active) != os.path.realpath(sys.prefix)
    return [formatting.format_command("env", options=[f"--python={active}"])] if is_other else []


def _from(path: str) -> Survey:
    refuse_url(path, "Download the text, or pipe it to `shardmend env --from -`.")
    try:
        with click.open_file(path, "rb") as file:
            data = file.read(MAX_PASTED_BYTES + 1)
    except OSError as error:
        raise ShardmendError(f"Cannot read {path}: {error.strerror}.") from None
    return check_pasted_report(data, "stdin" if path == "-" else path)


def _verdict(page: render.Page, subject: str, findings: Sequence[Finding], good: str = "ready") -> None:
    severities = {finding.severity for finding in findings}
    if "error" in severities:
        page.line(subject, "not ready: ", "red")
    else:
        page.line(
            subject, *((f"{good}, with warnings: ", "yellow") if "warning" in severities else (f"{good}: ", "green"))
        )


def _meeting(page: render.Page, meeting: Meeting) -> None:
    if meeting.seconds is None or meeting.size_bytes is None:
        _verdict(page, f"as rank {meeting.rank} of {meeting.world_size} saw it", meeting.findings)
        return
    _verdict(page, f"{formatting.format_count(meeting.world_size, 'rank')} joined over {meeting.backend}", ())
    size, rate = (
        formatting.format_bytes(meeting.size_bytes),
        formatting.format_bytes(meeting.size_bytes / meeting.seconds),
    )
    page.row("all-reduce", f"{size} in {1000 * meeting.seconds:,.1f} ms, {rate}/s")


def _row(page: render.Page, name: str, parts: Iterable[object]) -> None:
    if text := ", ".join(str(part) for part in parts if part):
        page.row(name, text)


def _survey(page: render.Page, result: Survey) -> None:
    # A listing says nothing of the machine, so it cannot show that one is ready.
    _verdict(page, result.subject, result.findings, "ready" if result.host else "sound")
    _software(page, result.software)
    if result.gpus:
        _gpus(page, result.gpus)
    if result.host:
        _host(page, result.host)


def _software(page: render.Page, software: Software) -> None:
    cuda = software.torch_cuda
    build = "for the CPU" if cuda == ABSENT else cuda and f"for {'CUDA ' * software.is_for_cuda}{cuda}"
    _row(page, "python", [software.python])
    _row(page, "torch", [software.packages.get("torch"), build])
    _row(page, "libraries", (f"{name} {version}" for name, version in software.packages.items() if name != "torch"))
    tools = {"nvcc": software.nvcc, "c++": software.compiler, "ninja": software.ninja}
    found = [f"{name} {version}" if version else f"no {name}" for name, version in tools.items() if version is not None]
    _row(page, "building", [*found, {True: "libaio", False: "no libaio", None: ""}[software.has_libaio]])


def _gpus(page: render.Page, gpus: Gpus) -> None:
    names = [f"{gpu.name} ({gib(gpu.total_bytes)})" if gpu.total_bytes else gpu.name for gpu in gpus.listed]
    kinds = Counter(names or [name for name, _ in gpus.usable or ()])
    _row(page, "gpus", [*(f"{count} x {name}" for name, count in kinds.items()), not kinds and "none"])
    seen = kinds and gpus.usable is not None and f"torch sees {len(gpus.usable)}"
    visible = (
        gpus.visible_devices is not None and f"CUDA_VISIBLE_DEVICES={formatting.shorten(gpus.visible_devices, 60)}"
    )
    _row(page, "", [gpus.driver and f"driver {gpus.driver}", seen, visible])


def _host(page: render.Page, host: Host) -> None:
    ram = {"RAM": host.ram_bytes, "free": host.ram_free_bytes, "cgroup limit": host.ram_limit_bytes}
    others = {"in /dev/shm": host.shm_bytes, "swapped": host.swap_used_bytes, "lockable": host.memlock_bytes}
    for name, sizes in (("memory", ram), ("", others)):
        _row(page, name, (f"{gib(size)} {label}" for label, size in sizes.items() if size is not None))
    _row(
        page,
        "disk",
        (f"{formatting.format_bytes(free)} free in {folder}" for folder, free in host.free_disk_bytes.items()),
    )
    port = host.port_is_free is not None and f"port {host.port} is {'free' if host.port_is_free else 'in use'}"
    _row(
        page, "network", [formatting.format_names(host.interfaces or (), 6), host.has_infiniband and "InfiniBand", port]
    )
