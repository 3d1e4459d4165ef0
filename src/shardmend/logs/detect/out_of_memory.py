"""Memory errors. Nine causes print the same out-of-memory error: its frames, numbers and history tell them apart."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from shardmend.findings.causes import memory
from shardmend.findings.finding import Rule
from shardmend.logs.parse.events import Event, Kind, Line, ParsedRun
from shardmend.logs.signs.sign import Sign
from shardmend.logs.verdict import Alternative, Verdict
from shardmend.logs.wording import says

_SIZE = r"(\d{1,15}(?:\.\d{1,9})?) ?(bytes|[KMGT]i?B)"
_GIB = {"b": 2**-30, "K": 2**-20, "M": 2**-10, "G": 1.0, "T": 2**10}
_LOADING = (
    "torch/serialization.py",
    "safetensors/torch.py in load",
    " in load_checkpoint:",
    "_load_zero_checkpoint",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    " in load_state:",
    "torch.load(",
)
_ZERO3_GATHER = (
    "fetch_sub_module",
    "all_gather_coalesced",
    "_allgather_params",
    "partitioned_param_coordinator",
    "partition_parameters.py in all_gather",
    "partition_parameters.py in _all_gather",
    "_zero3_consolidated_16bit",
)
_STATES = (
    *("torch/optim/", "deepspeed/ops/adam", "bitsandbytes/optim", "optimizer.step(", "_optimizer_step"),
    *(f"{file}.py in step:" for file in ("engine", "stage3", "stage_1_and_2", "stage2", "optimizer", "optimization")),
    *(" in _apply:", " in convert:", "from_pretrained", "from_config", " in __init__:", " in initialize:"),
    *("_configure_optimizer", "set_module_tensor_to_device", " in prepare:", "model.to(", "model.cuda("),
    "prepare_model_for_kbit_training",
)
_COMPUTING = (
    " in forward:",
    " in backward:",
    "compute_loss",
    "torch/autograd/",
    "torch/nn/functional.py",
    "_call_impl",
)
_BUCKETS = ("reduce_bucket_size", "ipg_buffer", "allgather_bucket_size", "ipg_bucket", "allreduce_bucket")
_SAVED_STATE = re.compile(r"(?i)checkpoint(?! shards)|ckpt|optimizer|state")
_LARGE_SHARE = 0.12
"""Of the card. On a full card, a gap of a few percent exceeds nearly any small request."""
_TELL_APART = {
    memory.OOM_ACTIVATIONS: "Run with a micro batch of 1 and short sequences: if that fits, it is the activations.",
    memory.OOM_MODEL_STATES: "Run with a micro batch of 1 and short sequences: if it still fails, it is the states.",
    memory.OOM_GPU_OCCUPIED: "Look at `nvidia-smi` before the job starts.",
    memory.OOM_FRAGMENTATION: "Run with `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
}


class GpuMemory(NamedTuple):
    """What the error says of the card, in GiB."""

    request_gib: float | None
    capacity_gib: float | None
    free_gib: float | None
    allocated_gib: float | None
    unused_gib: float | None
    """Reserved by torch, and not allocated."""
    processes: list[float]
    gpu_indices: list[int]
    """The GPUs that the error names."""

    @property
    def foreign_share(self) -> float:
        """The share of the card that torch's allocator in this process does not hold."""
        if not self.capacity_gib or self.free_gib is None or self.allocated_gib is None:
            return 0
        return 1 - (self.free_gib + self.allocated_gib + (self.unused_gib or 0)) / self.capacity_gib


def parse_gpu_memory(text: str) -> GpuMemory:
    def size(*patterns: str) -> float | None:
        match = next(filter(None, (re.search(pattern.format(_SIZE), text) for pattern in patterns)), None)
        return float(match[1]) * _GIB[match[2][0]] if match else None

    allocated = size("{} is allocated by PyTorch", "{} already allocated")
    unused, reserved = size("{} is reserved by PyTorch but", "{} cached"), size("{} reserved in total")
    if reserved is not None and allocated is not None:
        unused = reserved - allocated
    processes = [float(value) * _GIB[unit[0]] for value, unit in re.findall(rf"Process \d+ has {_SIZE}", text)]
    gpus = [int(index) for index in re.findall(r"\bGPU (\d{1,2})\b", text)]
    request, capacity = size("ried to allocate {}"), size("total capaci?ty of {}", "{} total capacity")
    return GpuMemory(request, capacity, size("{} is free", "{} free"), allocated, unused, processes, gpus)


def _growth(run: ParsedRun, event: Event) -> tuple[Line, Line] | None:
    """The first and last readings, if logged GPU memory rose steadily. The first step allocates the optimizer."""
    samples = list(run.samples("gpu_gib"))
    own = [sample for sample in samples if sample.line.rank == event.line.rank]
    samples = own or [sample for sample in samples if sample.line.rank == samples[0].line.rank]
    samples = samples[len(samples) > 4 :]
    values = [sample.values["gpu_gib"] for sample in samples]
    if len(values) < 4:
        return None
    size = -(-len(values) // 8)
    levels = [statistics.median(values[at : at + size]) for at in range(0, len(values), size)]
    rises = sum(later > earlier * 1.003 for earlier, later in pairwise(levels))
    is_steady = rises >= 0.8 * (len(levels) - 1) and levels[-1] > 1.12 * levels[0]
    return (samples[0].line, samples[-1].line) if is_steady else None


def _is_bucket(event: Event, usage: GpuMemory, run: ParsedRun) -> bool:
    if any(frame.is_in(*_BUCKETS) for frame in event.frames[-2:]):
        return True
    sizes = [size * width / 2**30 for size in [run.number("reduce_bucket_size") or 5e8] for width in (2, 4)]
    is_that_size = any(abs(size / (usage.request_gib or 1e9) - 1) < 0.005 for size in sizes)
    return is_that_size and any(frame.is_in("deepspeed/runtime/zero") for frame in event.frames[-1:])


def _phase(event: Event) -> Rule | None:
    """The innermost frame decides: Accelerate steps inside `backward`, and Lightning runs `forward` inside `step`."""
    for frame in reversed(event.stack):
        if frame.is_in(*_COMPUTING):
            return memory.OOM_ACTIVATIONS
        if frame.is_in(*_STATES):
            return memory.OOM_MODEL_STATES
    return None


def _has_no_context(event: Event, phase: Rule | None, run: ParsedRun) -> bool:
    """CUDA's own error, before any work: there was no room even for the process to start on the card."""
    is_raw = says(event.text, "CUDA error: out of memory", "CUDA_ERROR_OUT_OF_MEMORY")
    return is_raw and phase is not memory.OOM_ACTIVATIONS and not run.has_trained


def _joins_predictions(event: Event, phase: Rule | None) -> bool:
    is_joining = phase is None and any(frame.is_in("cat(", "stack(", "_gpu_gather") for frame in event.frames[-1:])
    return is_joining and event.passes_through(" in eval", " in valid", " in predict", " in test")


def _causes(event: Event, usage: GpuMemory, run: ParsedRun) -> Iterator[Rule]:
    """Every cause that fits, the likeliest first."""
    phase = _phase(event)
    is_reading = event.passes_through(*_LOADING) and phase is not memory.OOM_ACTIVATIONS
    if is_reading and not (usage.foreign_share > 0.5 and len(usage.processes) == 1):
        yield memory.OOM_CHECKPOINT_LOAD
    if usage.foreign_share > 0.35 or _has_no_context(event, phase, run):
        yield memory.OOM_GPU_OCCUPIED
    if event.passes_through("nested_concat", "pad_and_concatenate") or _joins_predictions(event, phase):
        yield memory.OOM_EVAL_ACCUMULATION
    if (
        usage.capacity_gib
        and usage.unused_gib
        and usage.unused_gib > max(_LARGE_SHARE * usage.capacity_gib, usage.request_gib or 0)
    ):
        yield memory.OOM_FRAGMENTATION
    if _growth(run, event):
        yield memory.OOM_LEAK
    if _is_bucket(event, usage, run):
        yield memory.OOM_COMM_BUFFERS
    if event.passes_through(*_ZERO3_GATHER):
        yield memory.OOM_ZERO3_GATHER
    if phase:
        yield phase
    elif is_reading:
        yield memory.OOM_CHECKPOINT_LOAD
    else:
        is_large = usage.request_gib and usage.capacity_gib and usage.request_gib > 0.05 * usage.capacity_gib
        pair = [memory.OOM_ACTIVATIONS, memory.OOM_MODEL_STATES]
        yield from pair if is_large or run.has_trained or usage.request_gib is None else reversed(pair)


def _numbers(usage: GpuMemory) -> str:
    if usage.request_gib is None or usage.capacity_gib is None or usage.allocated_gib is None:
        return ""
    others = (
        f", and other processes {usage.foreign_share * usage.capacity_gib:.1f}" if usage.foreign_share > 0.2 else ""
    )
    return (
        f" It asked for {usage.request_gib:.3g} GiB of a card of {usage.capacity_gib:.1f}; "
        f"tensors held {usage.allocated_gib:.1f}, "
        f"unused reserves {usage.unused_gib or 0:.1f}{others}."
    )


def _fix(rule: Rule, run: ParsedRun) -> str | None:
    micro, stage = int(run.number("micro_batch") or 0), run.number("zero_stage")
    if rule is memory.OOM_ACTIVATIONS and micro > 1:
        steps = int(run.number("accumulation") or 1)
        keep = f" and raise accumulation from {steps} to {2 * steps}" * (micro % 2 == 0)
        return f"Lower the micro batch from {micro} to {micro // 2}{keep}, or use gradient checkpointing."
    if rule is memory.OOM_ACTIVATIONS and micro == 1:
        return "The micro batch is already 1. Cap the length, or use gradient checkpointing or a chunked loss."
    if rule is memory.OOM_MODEL_STATES and stage in (0, 1, 2):
        return f"Go from ZeRO stage {stage:.0f} to {max(2, stage + 1):.0f}, or use offload, LoRA or more GPUs."
    if rule is memory.OOM_COMM_BUFFERS and (size := run.number("reduce_bucket_size")):
        return f"Lower `reduce_bucket_size` from {size:.0f} to {size / 5:.0f}, or turn `overlap_comm` off."
    if rule is memory.OOM_ZERO3_GATHER and (size := run.number("max_live_parameters")):
        return f"Lower `stage3_max_live_parameters` from {size:.0f} to {size / 5:.0f}, and the reuse distance with it."
    return None


def _out_of_memory(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict:
    usage = parse_gpu_memory(event.text)
    rule, *others = _causes(event, usage, run)
    is_open = rule in _TELL_APART and not (rule is memory.OOM_GPU_OCCUPIED and usage.capacity_gib)
    if rule is memory.OOM_ACTIVATIONS and _is_first_small_request(usage, run):
        others.append(memory.OOM_MODEL_STATES)
    rivals = [other for other in dict.fromkeys(others) if is_open and other in _TELL_APART]
    return replace(
        verdict,
        rule=rule,
        message=rule.explanation + _numbers(usage),
        evidence=(*verdict.evidence, *((rule is memory.OOM_LEAK and _growth(run, event)) or ())),
        fix=_fix(rule, run),
        alternatives=tuple(Alternative(other, _TELL_APART[other]) for other in rivals[:1]),
    )


def _is_first_small_request(usage: GpuMemory, run: ParsedRun) -> bool:
    return not run.has_trained and (usage.request_gib or 0) < 0.01 * (usage.capacity_gib or 0)


def _on_tpu(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict:
    """XLA runs a whole step at once, so the frames say nothing. Its message splits arguments from temporaries."""
    sizes = dict(re.findall(r"(program|arguments) (\d{1,6}(?:\.\d{1,9})?)G", event.text))
    rules = [memory.OOM_ACTIVATIONS, memory.OOM_MODEL_STATES]
    if float(sizes.get("arguments", 0)) > float(sizes.get("program", 0)):
        rules.reverse()
    return replace(verdict, rule=rules[0], alternatives=(Alternative(rules[1], _TELL_APART[rules[1]]),))


def _reading_checkpoint(run: ParsedRun) -> Line | None:
    """The line that began to read a checkpoint, if no step came after it."""
    loads = run.of_kind(Kind.RESUME, Kind.LOAD)
    # "Loading checkpoint shards" is what `from_pretrained` says at the start of any run.
    loads = [load for load in loads if Kind.RESUME in load.kinds or _SAVED_STATE.search(load.text)]
    steps = [sample.line for sample in run.samples("loss", "skipped")]
    if not loads:
        return None
    last = loads[-1].line
    return None if any(step.order > last.order or step.file != last.file for step in steps) else last


def host_memory(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict:
    readings = [sample.line for sample in run.samples("ram_percent") if sample.values["ram_percent"] > 85][-1:]
    verdict = replace(verdict, evidence=(*verdict.evidence, *readings))
    if load := _reading_checkpoint(run):
        return replace(verdict, rule=memory.HOST_OOM_ON_RESUME, evidence=(*verdict.evidence, load))
    return replace(verdict, rule=memory.HOST_OOM_ON_RESUME) if event.passes_through(*_LOADING) else verdict


def _not_a_gpu(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    is_gpu = says(event.text, "CUDA out of", "CUDA_ERROR", "ibv_", "RayTaskError(OutOfMemoryError")
    return None if is_gpu else host_memory(verdict, event, run)


SIGNS = (
    Sign(
        memory.SHM_TOO_SMALL,
        (
            "Error while creating shared memory segment",
            "failed to extend /dev/shm",
            "/dev/shm*No space left",
            "No space left*/dev/shm",
            "posix_fallocate*No space left",
            "insufficient shared memory",
            "out of shared memory",
            "killed by signal: Bus error",
            "unable to write to file </torch_",
            "unable to allocate shared memory",
            "unable to open shared memory object*No space",
        ),
    ),
    Sign(
        memory.OOM_ACTIVATIONS,
        (
            "Ran out of memory in memory space hbm",
            "RESOURCE_EXHAUSTED*allocat",
            "RESOURCE_EXHAUSTED*Attempting to reserve",
            "Resource exhausted*allocat",
        ),
        refine=_on_tpu,
    ),
    Sign(
        memory.OOM_ACTIVATIONS,
        (
            "CUDA out of memory",
            "HIP out of memory",
            "XPU out of memory",
            "NPU out of memory",
            "MPS backend out of memory",
            "CUDA error: out of memory",
            "CUDA_ERROR_OUT_OF_MEMORY",
            "Cuda failure*out of memory",
            "[CUDA]: out of memory",
            "CUBLAS_STATUS_ALLOC_FAILED",
            "torch.OutOfMemoryError",
        ),
        refine=_out_of_memory,
    ),
    Sign(
        memory.HOST_OOM_KILL,
        (
            "oom-kill",
            "oom_kill",
            "OOMKilled",
            "Out of memory: Kill",
            "Memory cgroup out of memory",
            "Exceeded job memory limit",
            "OUT_OF_MEMORY",
            "OUT_OF_ME+",
            "job killed: *mem*exceeded limit",
            "TERM_MEMLIMIT",
            "node running low on memory",
            "killed due to memory pressure",
            "RayOutOfMemoryError",
            "low on resource: memory",
            "DefaultCPUAllocator*allocate",
            "DefaultCPUAllocator: not enough memory",
            "[Errno 12] Cannot allocate memory",
            "unable to mmap*Cannot allocate memory",
            "std::bad_alloc",
            "MemoryError",
            "killed by signal: Killed",
        ),
        refine=_not_a_gpu,
    ),
)
