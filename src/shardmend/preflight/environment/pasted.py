"""`env --from`: check the output of ds_report, pip list, pip freeze, conda list or torch's collect_env."""

import re
from collections.abc import Iterator

from shardmend.findings.catalogue import rule
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.findings.formatting import format_bytes, shorten
from shardmend.frameworks.releases import parse_version
from shardmend.preflight.environment.examine import UNCHECKED, EnvironmentReport
from shardmend.preflight.environment.facts import ABSENT, LIBRARIES, Host, Software
from shardmend.preflight.environment.gpus import NO_GPU
from shardmend.preflight.environment.host import check_shared_memory
from shardmend.preflight.environment.software import HARMLESS, check_software
from shardmend.storage.text import as_utf8

MAX_PASTED_BYTES = 1 << 20

_COLOUR = re.compile(r"[\x1b\ufffd]?\[[\d;]{1,12}m")
# The prefix of a line that was quoted, logged with a rank, or listed by collect_env or `conda env export`.
_LINE_PREFIX = re.compile(r"(?m)^(?:[ \t>|*`-]|\[(?:pip3?|conda|rank\d+)\]:?|\d+: )*")
_PACKAGE = re.compile(r"""(?m)^([A-Za-z][\w.-]{0,60})(?: *===? *|=|[ \t|]+|`? version: )(\d+\.[\w.+!-]{1,60})(.*)""")
_PACKAGE_ALIASES = {"pytorch": "torch"}
_UNITS = {"KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30, "TB": 1 << 40}
# For each pattern: what the warning is about, and the only feature that needs it.
_HARMLESS_WARNINGS = {
    "libaio|async_io": ("libaio", "NVMe offload"),
    r"sparse_attn|untested triton|triton==1\.0": ("sparse_attn and triton", "DeepSpeed's sparse attention"),
    "CUTLASS": ("CUTLASS", "the Evoformer attention of DeepSpeed4Science"),
    "FP Quantizer|fp_quantizer": ("the FP quantizer", "DeepSpeed's FP6 and FP8 quantisation"),
    r"\bgds\b|cufile": ("GDS", "NVMe offload through GPUDirect Storage"),
    "inference|Ampere and newer": ("the inference kernels", "DeepSpeed's inference engine"),
}
_NO_GPU_SEEN = re.compile(r"Setting (?:ds_)?accelerator to (?:CPU|cpu)|Is CUDA available: False")


def _field(text: str, label: str) -> str | None:
    """Return the value that follows a label and either ds_report's row of dots or a colon."""
    match = re.search(rf"(?m)^{label}(?: \.{{2,}}|:)[ \t]*(.*)", text)
    return match[1].strip() if match else None


def _parse_software(text: str) -> Software:
    software = Software()
    for name, version, rest in _PACKAGE.findall(text):
        name = name.lower().replace("_", "-")
        name = _PACKAGE_ALIASES.get(name, name)
        if name in LIBRARIES:
            software.packages.setdefault(name, version)
        if name == "python":
            software.python = version
        elif name == "torch" and (build := re.search(r"cuda(\d+\.\d)|cpu", rest)):
            software.torch_cuda = build[1] or ABSENT
    for name, label in (("torch", "torch version"), ("deepspeed", "deepspeed info")):
        if parse_version(value := _field(text, label) or ""):
            software.packages[name] = shorten(value.split(",")[0], 60)
    if build := re.search(r"\+(?:cu(\d+)(\d)|cpu)", software.packages.get("torch", "")):
        software.torch_cuda = f"{build[1]}.{build[2]}" if build[1] else ABSENT
    if parse_version(cuda := _field(text, "(?:torch cuda version|CUDA used to build PyTorch)") or ""):
        software.torch_cuda = shorten(cuda, 20)
    if (nvcc := _field(text, "nvcc version")) is not None:
        software.nvcc = shorten(nvcc, 20) if parse_version(nvcc) else ABSENT
    if "[FAIL]" in (_field(text, "ninja") or ""):
        software.ninja = ABSENT
    return software


def _check_warnings(text: str) -> Iterator[Finding]:
    for line in text.splitlines():
        if "[WARNING]" not in line or _NO_GPU_SEEN.search(line):
            continue
        for pattern, (topic, feature) in _HARMLESS_WARNINGS.items():
            if re.search(pattern, line, re.IGNORECASE):
                yield HARMLESS(f"The warning about {topic} matters only for {feature}.")
                break
        else:
            yield UNCHECKED(f"This warning is not recognised: {shorten(line.partition('[WARNING]')[2].strip())}")


OPS_MISMATCH = rule(
    "env-ops-mismatch",
    "error",
    "DeepSpeed's ops were prebuilt for a different version of torch, and it refuses to load them.",
    "Reinstall DeepSpeed with pip's --no-cache-dir, so that it builds for this torch.",
)


def _check_ops(text: str, software: Software) -> Iterator[Finding]:
    installed = re.findall(r"(?m)^\w+ [ .]*\[(YES|NO)\] \.+ \[", text)
    built_for = re.match(r"torch ([\d.]+)", _field(text, r"deepspeed wheel compiled w\.") or "")
    torch = software.packages.get("torch", "")
    if "YES" in installed and built_for and torch and parse_version(built_for[1])[:2] != parse_version(torch)[:2]:
        yield OPS_MISMATCH(f"DeepSpeed's ops were built for torch {built_for[1]}, but torch is {torch}.")
    if "NO" in installed:
        yield HARMLESS("[NO] under `installed` is normal: DeepSpeed compiles an op when it is first used.")


def check_pasted_report(data: bytes, name: str) -> EnvironmentReport:
    """Return the versions in a pasted report, and the findings about them. `name` is used in messages."""
    if len(data) > MAX_PASTED_BYTES:
        raise ShardmendError(f"{name} is more than {format_bytes(MAX_PASTED_BYTES)}, which is too long for a listing.")
    text = as_utf8(data).decode(errors="replace").replace("\xa0", " ").replace("\u2026", "...")
    text = _LINE_PREFIX.sub("", _COLOUR.sub("", "\n".join(line[:1000] for line in text.splitlines())))
    software, host = _parse_software(text), Host()
    if not software.packages and "op report" not in text:
        raise ShardmendError(
            f"{name} {'names no training library' if text.strip() else 'is empty'}.",
            "Give the output of ds_report, pip list or conda list.",
        )
    if shm := re.match(r"([\d,]{1,12}(?:\.\d+)?) ([KMGT]B)", _field(text, r"shared memory \(/dev/shm\) size") or ""):
        host.shm_bytes = int(float(shm[1].replace(",", "") or 0) * _UNITS[shm[2]])
    findings = [
        *check_software(software),
        *check_shared_memory(host),
        *_check_ops(text, software),
        *_check_warnings(text),
    ]
    if software.torch_cuda == ABSENT:
        fix = "To train on a GPU, install a CUDA build of torch."
        findings.append(NO_GPU("This torch is built for the CPU only.", fix=fix, severity="warning"))
    elif _NO_GPU_SEEN.search(text):
        findings.append(NO_GPU("No GPU was seen where this report was made.", severity="warning"))
    return EnvironmentReport(name, software, gpus=None, host=None, findings=sort_by_severity(findings))
