"""The `env` command."""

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
from shardmend.preflight.environment.collective import CollectiveReport, run_collective
from shardmend.preflight.environment.examine import (
    DEFAULT_TIMEOUT_SECONDS,
    TORCH_MISSING,
    EnvironmentReport,
    examine_machine,
)
from shardmend.preflight.environment.facts import ABSENT, Gpus, Host, Software, format_memory
from shardmend.preflight.environment.pasted import MAX_PASTED_BYTES, check_pasted_report
from shardmend.storage.urls import refuse_url


@click.command("env")
@click.option("--python", metavar="PATH", help="Examine this interpreter or environment (Python 3.8 or later).")
@click.option("--from", "pasted", metavar="FILE", help="Check saved ds_report, pip or conda output (- for stdin).")
@click.option("--collective", is_flag=True, help="Join all ranks and time an all-reduce. Run it with your launcher.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=DEFAULT_TIMEOUT_SECONDS,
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
        raise click.UsageError("--from cannot be combined with --python or --collective.")
    result: CollectiveReport | EnvironmentReport
    if collective:
        result = run_collective(python, timeout)
        if result.rank and not result.findings:
            return 0  # Only rank 0 reports success.
    else:
        result = examine_machine(python, timeout) if pasted is None else _check_pasted(pasted)
    if as_json:
        render.print_json(result.to_json())
    else:
        page = render.Page()
        if isinstance(result, CollectiveReport):
            _print_collective(page, result)
        else:
            _print_environment(page, result)
        page.findings(result.findings)
        if not python and any(finding.id == TORCH_MISSING.id for finding in result.findings):
            page.next(*_commands_for_active_environment())
    return 1 if only_errors(result.findings) else 0


def _commands_for_active_environment() -> list[str]:
    """Suggest the active environment if it is not shardmend's own, as happens with pipx."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    is_other = active and os.path.realpath(active) != os.path.realpath(sys.prefix)
    return [formatting.format_command("env", options=[f"--python={active}"])] if is_other else []


def _check_pasted(path: str) -> EnvironmentReport:
    refuse_url(path, "Download the text, or pipe it to `shardmend env --from -`.")
    try:
        with click.open_file(path, "rb") as file:
            data = file.read(MAX_PASTED_BYTES + 1)
    except OSError as error:
        raise ShardmendError(f"Cannot read {path}: {error.strerror}.") from None
    return check_pasted_report(data, "stdin" if path == "-" else path)


def _print_verdict(page: render.Page, subject: str, findings: Sequence[Finding], good: str = "ready") -> None:
    severities = {finding.severity for finding in findings}
    if "error" in severities:
        page.line(subject, "not ready: ", "red")
    elif "warning" in severities:
        page.line(subject, f"{good}, with warnings: ", "yellow")
    else:
        page.line(subject, f"{good}: ", "green")


def _print_collective(page: render.Page, report: CollectiveReport) -> None:
    if report.seconds is None or report.size_bytes is None:
        _print_verdict(page, f"reported by rank {report.rank} of {report.world_size}", report.findings)
        return
    _print_verdict(page, f"{formatting.format_count(report.world_size, 'rank')} joined over {report.backend}", ())
    size, rate = formatting.format_bytes(report.size_bytes), formatting.format_bytes(report.size_bytes / report.seconds)
    page.row("all-reduce", f"{size} in {1000 * report.seconds:,.1f} ms, {rate}/s")


def _print_row(page: render.Page, name: str, parts: Iterable[object]) -> None:
    """Print the parts that are not empty, if there are any."""
    if text := ", ".join(str(part) for part in parts if part):
        page.row(name, text)


def _print_environment(page: render.Page, result: EnvironmentReport) -> None:
    # A pasted report does not describe the machine, so it cannot show that the machine is ready.
    _print_verdict(page, result.subject, result.findings, "ready" if result.host else "no errors")
    _print_software(page, result.software)
    if result.gpus:
        _print_gpus(page, result.gpus)
    if result.host:
        _print_host(page, result.host)


def _print_software(page: render.Page, software: Software) -> None:
    build = "the CPU" if software.torch_cuda == ABSENT else software.torch_cuda
    if software.is_for_cuda:
        build = f"CUDA {build}"
    _print_row(page, "python", [software.python])
    _print_row(page, "torch", [software.packages.get("torch"), build and f"for {build}"])
    libraries = [f"{name} {version}" for name, version in software.packages.items() if name != "torch"]
    _print_row(page, "libraries", libraries)
    tools = {"nvcc": software.nvcc, "c++": software.compiler, "ninja": software.ninja}
    parts = [f"{name} {version}" if version else f"no {name}" for name, version in tools.items() if version is not None]
    if software.has_libaio is not None:
        parts.append("libaio" if software.has_libaio else "no libaio")
    _print_row(page, "toolchain", parts)


def _print_gpus(page: render.Page, gpus: Gpus) -> None:
    names = [f"{gpu.name} ({format_memory(gpu.total_bytes)})" if gpu.total_bytes else gpu.name for gpu in gpus.listed]
    counts = Counter(names or [name for name, _ in gpus.usable or ()])
    _print_row(page, "gpus", [f"{count} x {name}" for name, count in counts.items()] or ["none"])
    details = [f"driver {gpus.driver}"] if gpus.driver else []
    if counts and gpus.usable is not None:
        details.append(f"torch sees {len(gpus.usable)}")
    if gpus.visible_devices is not None:
        details.append(f"CUDA_VISIBLE_DEVICES={formatting.shorten(gpus.visible_devices, 60)}")
    _print_row(page, "", details)


def _print_host(page: render.Page, host: Host) -> None:
    ram = {"RAM": host.ram_bytes, "free": host.ram_free_bytes, "cgroup limit": host.ram_limit_bytes}
    others = {"in /dev/shm": host.shm_bytes, "swapped": host.swap_used_bytes, "memlock limit": host.memlock_bytes}
    for name, sizes in (("memory", ram), ("", others)):
        _print_row(page, name, (f"{format_memory(size)} {label}" for label, size in sizes.items() if size is not None))
    disks = [f"{formatting.format_bytes(free)} free in {folder}" for folder, free in host.free_disk_bytes.items()]
    _print_row(page, "disk", disks)
    network = [formatting.format_names(host.interfaces or (), 6), "InfiniBand" if host.has_infiniband else ""]
    if host.port_is_free is not None:
        network.append(f"port {host.port} is {'free' if host.port_is_free else 'in use'}")
    _print_row(page, "network", network)
