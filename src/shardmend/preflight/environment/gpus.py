"""The GPUs as the driver and torch see them, and the rules about them."""

import re
import shutil
from collections.abc import Iterator, Mapping

from shardmend.findings import machines as rules
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count, shorten
from shardmend.preflight.environment.child import run
from shardmend.preflight.environment.facts import ABSENT, Gpu, Gpus, Software, gib, numbers

_QUERY = ["--query-gpu=index,uuid,memory.total,memory.used,driver_version,name", "--format=csv,noheader,nounits"]
_NO_DEVICES = 6
"""The exit code of nvidia-smi on a machine that has the driver and no GPU."""
_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}
"""By CUDA's major version. Within one, a driver also runs the later minor versions."""
_IDLE_BYTES = 1 << 30
"""A display and the driver itself hold less than this."""


def list_gpus(variables: Mapping[str, str], seconds: float) -> Gpus:
    gpus = Gpus(visible_devices=variables.get("CUDA_VISIBLE_DEVICES"))
    tool = shutil.which("nvidia-smi", path=variables.get("PATH", ""))
    outcome = run([tool, *_QUERY], variables, seconds) if tool else None
    if outcome and outcome.code not in (0, _NO_DEVICES):
        gpus.driver_failure = outcome.failure
    for line in outcome.out.splitlines() if outcome and outcome.code == 0 else ():
        if len(cells := [cell.strip() for cell in line.split(",", 5)]) == 6:
            total, used = (int(cell) << 20 if cell.isdigit() else None for cell in cells[2:4])
            gpus.listed.append(Gpu(cells[0], cells[1], cells[5], total, used))
            gpus.driver = cells[4]
    return gpus


def _visible(gpus: Gpus) -> tuple[list[Gpu], str | None]:
    """The GPUs that CUDA will show, and the first entry of CUDA_VISIBLE_DEVICES that names none."""
    if gpus.visible_devices is None:
        return gpus.listed, None
    shown: list[Gpu] = []
    for entry in (part.strip() for part in gpus.visible_devices.rstrip(",").split(",")):
        named = [gpu for gpu in gpus.listed if entry == gpu.number or (len(entry) > 4 and gpu.uuid.startswith(entry))]
        if not entry.startswith("MIG-") and (not named or named[0] in shown):
            return shown, entry
        shown += named
    return shown, None


def judge_gpus(gpus: Gpus, software: Software, *, is_outside_slurm_job: bool) -> Iterator[Finding]:
    shown, stray = _visible(gpus)
    if not gpus.listed and not gpus.usable and is_outside_slurm_job:
        yield rules.LOGIN_NODE("This looks like a SLURM login node: it is in no job, and has no GPU.")
    elif gpus.driver_failure:
        yield rules.DRIVER_BROKEN(f"nvidia-smi {gpus.driver_failure}.", severity="warning" if gpus.usable else None)
    elif gpus.listed and stray is not None and len(gpus.usable or ()) <= len(shown):
        setting = f"CUDA_VISIBLE_DEVICES={shorten(gpus.visible_devices or '', 60)!r}"
        message = f"{setting} shows {len(shown)} of {format_count(len(gpus.listed), 'GPU')}: {stray[:40]!r} names none."
        yield rules.VISIBLE_DEVICES(message, severity="warning" if shown else None)
    elif not gpus.usable:
        yield from _why_none(gpus, software)
    for gpu in shown:
        if gpu.used_bytes and gpu.total_bytes and gpu.used_bytes > _IDLE_BYTES:
            yield rules.GPU_OCCUPIED(f"GPU {gpu.number} has {gib(gpu.used_bytes)} of {gib(gpu.total_bytes)} in use.")
    for name, capability in dict.fromkeys(gpus.usable or ()) if software.is_for_cuda else ():
        if gpus.architectures and not any(_runs_on(built, capability) for built in gpus.architectures):
            built, its_own = " ".join(gpus.architectures), "".join(map(str, capability))
            yield rules.GPU_UNSUPPORTED(f"The {name} is sm_{its_own}, and this torch was built for {built}.")


def _why_none(gpus: Gpus, software: Software) -> Iterator[Finding]:
    if not gpus.listed:
        if gpus.usable is not None:
            yield rules.NO_GPU("Neither nvidia-smi nor torch.cuda finds a GPU.", severity="warning")
        return
    there = f"The machine has {format_count(len(gpus.listed), 'GPU')}"
    least = _LEAST_DRIVER.get(numbers(software.torch_cuda or "")[0], 0) if software.is_for_cuda else 0
    if software.torch_cuda == ABSENT:
        yield rules.NO_GPU(f"{there}, and this torch is built for the CPU only.", fix="Install a CUDA build of torch.")
    elif () < numbers(gpus.driver or "") < (least,):
        yield rules.DRIVER_TOO_OLD(f"CUDA {software.torch_cuda} needs driver {least} or later, not {gpus.driver}.")
    elif gpus.usable is not None:
        said = f" It says: {shorten(gpus.complaint, 200)}" if gpus.complaint else ""
        yield rules.NO_GPU(f"{there}, and torch can use none.{said}", fix="Reload the driver, or reboot the node.")


def _runs_on(built: str, capability: tuple[int, ...]) -> bool:
    """Machine code runs on later GPUs of its own generation, and PTX on all later ones."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", built)
    if not match:
        return True
    target = (int(match[2]), int(match[3]))
    return target <= capability and (match[1] == "compute" or target[0] == capability[0])
