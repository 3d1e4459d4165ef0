"""Errors of numbers, types, devices and data."""

import re
from dataclasses import replace

from shardmend.findings.causes import numerics, reading
from shardmend.logs import curves
from shardmend.logs.parse.events import Event, Kind, ParsedRun
from shardmend.logs.signs.sign import Sign
from shardmend.logs.verdict import Alternative, Verdict

_FLOAT_TYPE = re.compile(r"(?i)bfloat16|half|float16|double|float64|float32|float|\bbf16|\bfp16|\bfp32")
_SAME_TYPE = {"float16": "half", "fp16": "half", "bf16": "bfloat16", "float32": "float", "fp32": "float"}


def _with_history(verdict: Verdict, _: Event, run: ParsedRun) -> Verdict:
    """The loss scale also falls to its minimum after the loss has become NaN for a reason of its own."""
    history = curves.non_finite(run)
    if history is None or history.rule is reading.UNKNOWN:
        return verdict
    return replace(history, evidence=(*history.evidence, *verdict.evidence), event=verdict.event)


def _got_long(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    if any(not frame.is_in("torch/") for frame in event.stack) and not event.passes_through("deepspeed", "global_norm"):
        return None  # the norm of integers is an ordinary bug anywhere else
    resumes = [event.line for event in run.of_kind(Kind.RESUME)][-1:]
    if not resumes:
        return verdict
    fix = "The run had loaded weights, so test those first: `shardmend diff` compares an export with its checkpoint."
    return replace(verdict, evidence=(*verdict.evidence, *resumes), fix=f"{fix} Upgrading only removes the crash.")


def _cast_ids(verdict: Verdict, _: Event, run: ParsedRun) -> Verdict:
    if "deepspeed" not in run.versions:
        return verdict
    version = run.versions["deepspeed"].value
    is_mended = [int(part) for part in re.findall(r"\d{1,9}", version)[:3]] >= [0, 15, 3]
    fix = f"Set `fp16.auto_cast` to false, or upgrade DeepSpeed from {version} to 0.15.3 or later. You can keep fp16."
    if is_mended:
        fix = f"DeepSpeed {version} leaves integers alone, so look for a `.half()` or `.to(dtype)` on the whole batch."
    return replace(verdict, fix=fix)


def _two_float_types(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    """Labels of the wrong type read alike, and are an ordinary bug."""
    names = {_SAME_TYPE.get(name.lower(), name.lower()) for name in _FLOAT_TYPE.findall(verdict.evidence[0].text)}
    is_silent = not names and "same dtype" in event.text
    return verdict if len(names) > 1 or is_silent else None


def _two_devices(verdict: Verdict, _: Event, __: ParsedRun) -> Verdict | None:
    text = verdict.evidence[0].text
    return verdict if text.count("torch.cuda.") == 1 or "CPU" in text else None


def _ragged(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    return verdict if not event.frames or event.passes_through("collat", "dataloader", "tokeniz") else None


def _unseen_assertion(verdict: Verdict, _: Event, run: ParsedRun) -> Verdict | None:
    """An index is by far the most common kernel assertion, but not if the log shows another."""
    if any("Assertion" in event.text for event in run.of_kind(Kind.NATIVE) if not event.name):
        return None
    other = Alternative(reading.UNKNOWN, "The kernel's own line is not in this log. One batch on the CPU shows it.")
    return replace(verdict, alternatives=(other,))


SIGNS = (
    Sign(
        numerics.FP16_OVERFLOW_PERSISTENT,
        ("loss scale already at minimum", "Minimum loss scale reached"),
        refine=_with_history,
    ),
    Sign(numerics.NONFINITE_GRAD_NORM, ("vector_norm*Got Long", "linalg.norm*Got Long"), refine=_got_long),
    Sign(
        numerics.IDS_CAST_TO_HALF,
        tuple(f"'indices'*{kind}" for kind in ("HalfTensor", "BFloat16", "HalfType", "scalar type Half")),
        refine=_cast_ids,
    ),
    Sign(numerics.FP16_PARAMS_UNSCALE, ("Attempting to unscale FP16 gradients",)),
    Sign(
        numerics.BF16_UNSUPPORTED,
        (
            "setup doesn't support bf16",
            "does not support bfloat16",
            "Bfloat16 is only supported on GPUs",
            "bf16 mixed precision requires",
            "bf16 is not supported on",
            "bfloat16 is not supported on",
            "tf32 requires Ampere",
            "Feature '.bf16' requires",
            "bf16 is only supported on A100",
            "cutlassF: no kernel found to launch",
        ),
    ),
    Sign(
        numerics.NO_GRAD_PATH,
        (
            "does not require grad and does not have a grad_fn",
            "optimizer got an empty parameter list",
            "doesn't have any parameter that requires a gradient",
            "none of output has requires_grad=True",
            "No inf checks were recorded",
        ),
    ),
    Sign(
        numerics.DEVICE_MISMATCH,
        (
            "Expected all tensors to be on the same device",
            "found at least two devices",
            "indices should be either on cpu or on the same device",
            "must be on the same device",
            "Must flatten tensors on the same device",
            "is not on the expected device",
            "Expected object of device type",
            "Expected object of backend",
            "must have its parameters and buffers on device",
            "Tensors must be CUDA and dense",
            "No backend type associated with device type cpu",
            "Expected a 'cuda' device type for generator",
            "Input tensor is not an XLA tensor",
            "CPUAdam param is on cuda",
            "is on CPU, but expected*to be on GPU",
            "cannot be accessed from Triton",
            "must be on the same type of devices",
        ),
    ),
    Sign(numerics.DEVICE_MISMATCH, ("Input type*weight type*should be the same",), refine=_two_devices),
    Sign(
        numerics.DTYPE_MISMATCH,
        (
            "have the same dtype",
            "expected scalar type*but found",
            "Input type*should be the same",
            "Found dtype*but expected",
            "expected type*but got",
            "expected dtype*but got",
            "Expected object of scalar type",
            "source and destination dtypes match",
            "Expected query, key, and value to have the same dtype",
        ),
        refine=_two_float_types,
    ),
    Sign(
        numerics.DTYPE_MISMATCH,
        ("mixed dtype (CPU)", "FlashAttention only support*fp16 and bf16", "uniform dtype but got"),
    ),
    Sign(
        numerics.PAD_TOKEN_MISSING,
        ("tokenizer does not have a padding token", "if no padding token is defined", "pad_token_id has to be defined"),
    ),
    Sign(
        numerics.INDEX_OUT_OF_RANGE,
        (
            "srcIndex < srcSelectDimSize",
            "t >= 0 && t < n_classes",
            "cur_target >= 0 && cur_target < n_classes",
            "Assertion*index out of bounds",
            "gather kernel index out of bounds",
            "index out of range in self",
            "Target * is out of bounds",
            "Class values must be smaller than num_classes",
        ),
    ),
    Sign(numerics.INDEX_OUT_OF_RANGE, ("device-side assert triggered",), is_vague=True, refine=_unseen_assertion),
    Sign(
        numerics.RAGGED_BATCH,
        (
            "Unable to create tensor, you should probably activate truncation",
            "each element in list of batch should be of equal size",
            "expected sequence of length*at dim",
        ),
    ),
    Sign(
        numerics.RAGGED_BATCH,
        ("stack expects each tensor to be equal size", "Trying to resize storage that is not resizable"),
        refine=_ragged,
    ),
    Sign(
        numerics.RAGGED_BATCH,
        ("inhomogeneous shape", "Sizes of tensors must match", "all input arrays must have the same shape"),
        places=("collat",),
    ),
    Sign(numerics.PAD_TOKEN_MISSING, ("'padding_value'*not NoneType",)),
    Sign(numerics.LABELS_ALL_MASKED, ("All labels in your dataset are -100",)),
)
