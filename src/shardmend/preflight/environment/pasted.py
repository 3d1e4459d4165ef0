"""`env --from`: judge the text of ds_report, pip list, pip freeze, conda list or torch's collect_env."""

import re
from collections.abc import Iterator

from shardmend.findings import machines as rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.findings.formatting import format_bytes, shorten
from shardmend.preflight.environment.examine import Survey
from shardmend.preflight.environment.facts import ABSENT, LIBRARIES, Host, Software, numbers
from shardmend.preflight.environment.host_rules import judge_shared_memory
from shardmend.preflight.environment.software import check_software
from shardmend.storage.text import as_utf8

MAX_PASTED_BYTES = 1 << 20

_COLOUR = re.compile(r"[\x1b\ufffd]?\[[\d;]{1,12}m")
# What stands before a line that was quoted, logged with a rank, or listed by collect_env or `conda env export`.
_LEAD = re.compile(r"(?m)^(?:[ \t>|*`-]|\[(?:pip3?|conda|rank\d+)\]:?|\d+: )*")
_PACKAGE = re.compile(r"""(?m)^([A-Za-z][\w.-]{0,60})(?: *===? *|=|[ \t|]+|`? version: )(\d+\.[\w.+!-]{1,60})(.*)""")
_OTHER_NAMES = {"pytorch": "torch"}
_UNITS = {"KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30, "TB": 1 << 40}
_NEEDED_ONLY_FOR = {
    "libaio|async_io": ("libaio", "NVMe offload"),
    r"sparse_attn|untested triton|triton==1\.0": ("sparse_attn and triton", "DeepSpeed's sparse attention"),
    "CUTLASS": ("CUTLASS", "the Evoformer attention of DeepSpeed4Science"),
    "FP Quantizer|fp_quantizer": ("the FP quantizer", "DeepSpeed's FP6 and FP8 quantisation"),
    r"\bgds\b|cufile": ("GDS", "NVMe offload through GPUDirect Storage"),
    "inference|Ampere and newer": ("the inference kernels", "DeepSpeed's inference engine"),
}
_ON_THE_CPU = re.compile(r"Setting (?:ds_)?accelerator to (?:CPU|cpu)|Is CUDA available: False")


def _field(text: str, label: str) -> str | None:
    """The value after ds_report's row of dots, or after a colon."""
    match = re.search(rf"(?m)^{label}(?: \.{{2,}}|:)[ \t]*(.*)", text)
    return match[1].strip() if match else None


def _software(text: str) -> Software:
    software = Software()
    for name, version, rest in _PACKAGE.findall(text):
        name = name.lower().replace("_", "-")
        name = _OTHER_NAMES.get(name, name)
        if name in LIBRARIES:
            software.packages.setdefault(name, version)
        if name == "python":
            software.python = version
        elif name == "torch" and (build := re.search(r"cuda(\d+\.\d)|cpu", rest)):
            software.torch_cuda = build[1] or ABSENT
    for name, label in (("torch", "torch version"), ("deepspeed", "deepspeed info")):
        if numbers(value := _field(text, label) or ""):
            software.packages[name] = shorten(value.split(",")[0], 60)
    if build := re.search(r"\+(?:cu(\d+)(\d)|cpu)", software.packages.get("torch", "")):
        software.torch_cuda = f"{build[1]}.{build[2]}" if build[1] else ABSENT
    if numbers(cuda := _field(text, "(?:torch cuda version|CUDA used to build PyTorch)") or ""):
        software.torch_cuda = shorten(cuda, 20)
    if (nvcc := _field(text, "nvcc version")) is not None:
        software.nvcc = shorten(nvcc, 20) if numbers(nvcc) else ABSENT
    if "[FAIL]" in (_field(text, "ninja") or ""):
        software.ninja = ABSENT
    return software


def _warnings(text: str) -> Iterator[Finding]:
    for line in text.splitlines():
        if "[WARNING]" not in line or _ON_THE_CPU.search(line):
            continue
        known = next((about for pattern, about in _NEEDED_ONLY_FOR.items() if re.search(pattern, line, re.I)), None)
        if known:
            yield rules.HARMLESS(f"The warning about {known[0]} matters only for {known[1]}.")
        else:
            yield rules.UNCHECKED(f"This warning is not known: {shorten(line.partition('[WARNING]')[2].strip())}")


def _operations(text: str, software: Software) -> Iterator[Finding]:
    installed = re.findall(r"(?m)^\w+ [ .]*\[(YES|NO)\] \.+ \[", text)
    built_for = re.match(r"torch ([\d.]+)", _field(text, r"deepspeed wheel compiled w\.") or "")
    torch = software.packages.get("torch", "")
    if "YES" in installed and built_for and torch and numbers(built_for[1])[:2] != numbers(torch)[:2]:
        yield rules.OPS_MISMATCH(f"DeepSpeed's operations were built for torch {built_for[1]}, and this is {torch}.")
    if "NO" in installed:
        yield rules.HARMLESS("[NO] under `installed` is normal: DeepSpeed builds an operation when it is first used.")


def check_pasted_report(data: bytes, name: str) -> Survey:
    if len(data) > MAX_PASTED_BYTES:
        raise ShardmendError(f"{name} is more than {format_bytes(MAX_PASTED_BYTES)}, which is too long for a listing.")
    text = as_utf8(data).decode(errors="replace").replace("\xa0", " ").replace("\u2026", "...")
    text = _LEAD.sub("", _COLOUR.sub("", "\n".join(line[:1000] for line in text.splitlines())))
    software, host = _software(text), Host()
    if not software.packages and "op report" not in text:
        raise ShardmendError(
            f"{name} {'names no training library' if text.strip() else 'is empty'}.",
            "Give the output of ds_report, pip list or conda list.",
        )
    if shm := re.match(r"([\d,]{1,12}(?:\.\d+)?) ([KMGT]B)", _field(text, r"shared memory \(/dev/shm\) size") or ""):
        host.shm_bytes = int(float(shm[1].replace(",", "") or 0) * _UNITS[shm[2]])
    findings = [*check_software(software), *judge_shared_memory(host), *_operations(text, software), *_warnings(text)]
    if software.torch_cuda == ABSENT:
        fix = "To train on a GPU, install a CUDA build of torch."
        findings.append(rules.NO_GPU("This torch is built for the CPU only.", fix=fix, severity="warning"))
    elif _ON_THE_CPU.search(text):
        findings.append(rules.NO_GPU("No GPU was seen where this report was made.", severity="warning"))
    return Survey(name, software, None, None, sort_by_severity(findings))
