"""Errors of the machine, its compilers and its libraries."""

import re
from dataclasses import replace

from shardmend.findings.action import Action
from shardmend.findings.causes import environment
from shardmend.logs.parse.events import Event, Kind, ParsedRun
from shardmend.logs.signs.sign import Sign
from shardmend.logs.verdict import Verdict
from shardmend.logs.wording import says

_BUILD_FAILED = (
    "Error building extension",
    "Error compiling objects for extension",
    "'ninja'*returned non-zero",
    "Unable to JIT load the",
    "torch_extensions*cannot open shared object file",
)
_UNSEEN = (" found", " detected", " available", " visible", " is ", " are ", " was ", " were ")
_FATAL_XIDS = (48, 62, 64, 74, 79, 94, 95, 119, 120, 140)
"""Others, such as 13 and 31, are usually a program's own doing."""
_LIBRARIES = (
    *("torch", "deepspeed", "transformers", "accelerate", "peft", "trl", "huggingface_hub", "datasets", "numpy"),
    *("pydantic", "lightning", "triton", "diffusers", "bitsandbytes", "tokenizers", "flash_attn", "apex"),
)


_GO_BETWEENS = ("hydra", "fire", "click", "typer", "jsonargparse", "omegaconf", "mmengine", "gin")
"""These call the script's own code with the script's own arguments."""
_CHANGING_CLASSES = ("Cache", "Accelerator", "AcceleratorState", "TrainingArguments", "GenerationConfig", "Attention")


def _cuda_versions(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    if says(event.text, "accepting this combination", "minor version mismatch", "skipping", "DS_SKIP_CUDA_CHECK=1"):
        return verdict if event.name and not says(event.line.text, "accepting this combination") else None
    versions = re.findall(r"\b(\d\d?\.\d)\b", verdict.evidence[0].text)
    if len(versions) != 2:
        return verdict
    toolkit, built = versions
    if not event.name and toolkit.split(".")[0] == built.split(".")[0]:
        return None  # DeepSpeed mentions a minor difference, and accepts it
    return replace(
        verdict,
        message=f"The CUDA toolkit is {toolkit}, and torch was built with {built}.",
        fix=f"Point CUDA_HOME at a CUDA {built} toolkit, or install a torch that was built for CUDA {toolkit}.",
    )


def _between_libraries(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    """A script that misspells a name gets the same error, so the caller has to be a library too."""
    error = next((link for link in event.chain if link.line in verdict.evidence), event)
    frames = [frame for frame in error.frames if not frame.file.startswith("<")]
    caller = frames[-1].package if frames else None
    owner = re.search(r"(?:from|module|named) '(\w{1,60})", error.line.text)
    is_known = bool(owner and owner[1] in _LIBRARIES)
    if caller is None and not (is_known and "Attribute" not in error.name) and "Failed to import" not in event.text:
        return None
    if "keyword" in error.line.text and frames and not _is_own_keyword(error):
        return None
    names = dict.fromkeys(filter(None, [caller, owner and owner[1]]))
    named = " and ".join(f"{name} {run.versions[name].value}" if name in run.versions else name for name in names)
    return replace(verdict, message=f"The installed releases of {named} do not fit together." if len(names) > 1 else "")


def _is_own_keyword(error: Event) -> bool:
    """A library that only passes on `**kwargs` is not the one that chose the keyword."""
    keyword = re.search(r"keyword argument '(\w{1,60})'", error.line.text)
    if keyword and keyword[1] in error.frames[-1].code:
        return True
    return not says(error.line.text, "forward() got") and error.frames[-1].package not in _GO_BETWEENS


def _changed_interface(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    """One library uses an object or a function of another, as that was in some other release."""
    inner = event.frames[-1] if event.frames else None
    is_library = inner and (inner.package not in (None, "torch", *_GO_BETWEENS) or inner.is_in("transformers_modules/"))
    return verdict if is_library else None


def _missing_module(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    """A module of the script's own that is not found is an ordinary bug."""
    name = re.search(r"No module named '(\w{1,60})'", event.text)
    if not name or name[1] not in (*_LIBRARIES, "mpi4py", "torch_xla"):
        return None
    return replace(verdict, message=f"{name[1]} is not installed for this Python.")


def _full_disk(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict:
    saves = [found.line for found in run.of_kind(Kind.BUSY) if says(found.text, "saving*checkpoint")][-1:]
    path = saves and re.search(r"(?<!\S)(\S{1,300}?)/(?:(?:tmp-)?checkpoint-|global_step|step[-_]?)\d", saves[0].text)
    actions = (Action("latest", (path[1],)),) if path else ()
    is_certain = says(event.text, "no space", "quota", "not enough")
    return replace(
        verdict,
        evidence=(*verdict.evidence, *saves),
        actions=actions,
        message="" if is_certain else f"{verdict.rule.explanation} `df` and `quota` tell it from a lost mount.",
    )


HARDWARE = (
    Sign(
        environment.GPU_HARDWARE_FAULT,
        (
            "uncorrectable ECC error",
            "uncorrectable NVLink error",
            "cudaErrorECCUncorrectable",
            "CUDA_ERROR_ECC_UNCORRECTABLE",
            "fallen off the bus",
            "GPU is lost",
            "GPU requires reset",
            "double bit ECC",
            "Unable to determine the device handle for GPU",
            "over nvlink or a hardware error",
            *(wording for number in _FATAL_XIDS for wording in (f"Xid*: {number}, ", f"Xid {number}")),
        ),
    ),
)
SIGNS = (
    Sign(
        environment.DISK_FULL,
        (
            "No space left on device",
            "Disk quota exceeded",
            "Not enough disk space",
            "not enough space on the disk",
            "PytorchStreamWriter failed writing file",
            "inline_container.cc*unexpected pos",
            "StorageFull",
            "Error while serializing*QuotaExceeded",
        ),
        refine=_full_disk,
    ),
    Sign(environment.DISK_FULL, ("iostream error",), places=("serialization.py in _save",), refine=_full_disk),
    Sign(
        environment.TPU_UNAVAILABLE,
        (
            "TPU is already in use",
            "libtpu.so*already in use",
            "TPU initialization failed",
            "open(/dev/accel",
            "open(/dev/vfio*busy",
            "Missing XLA configuration",
            "libtpu_lockfile",
            "Runtime is already initialized. Do not use the XLA device",
            "No TPU devices found",
        ),
    ),
    Sign(
        environment.GPU_ARCH_UNSUPPORTED,
        (
            "no kernel image is available",
            "Unsupported gpu architecture",
            "Unknown CUDA arch",
            "is not defined for option 'gpu-",
            "FlashAttention only supports Ampere",
            "CUDA error: invalid device function",
            "CUBLAS_STATUS_ARCH_MISMATCH",
            "Triton only supports devices of CUDA Capability",
        ),
    ),
    Sign(
        environment.GPU_ARCH_UNSUPPORTED,
        ("is not compatible with the current PyTorch installation", "no longer supports this GPU"),
        explains=("CUDA error", "CUBLAS", "cuDNN", "Cuda failure", "unhandled cuda error"),
    ),
    Sign(
        environment.CUDA_VERSION_MISMATCH,
        (
            "Installed CUDA version*does not match the version torch was compiled with",
            "detected CUDA version*mismatches the version",
            "version of Cuda that does not match the version used to compile",
            "compiled with different CUDA*versions",
            "CUDAMismatchException",
            "PTX was compiled with an unsupported toolchain",
        ),
        refine=_cuda_versions,
    ),
    Sign(
        environment.CUDA_HOME_MISSING,
        (
            "CUDA_HOME does not exist",
            "CUDA_HOME environment variable is not set",
            "MissingCUDAException",
            "No such file or directory: '*nvcc'",
            "nvcc: not found",
            "nvcc: No such file",
            "nvcc: command not found",
        ),
    ),
    Sign(
        environment.LIBAIO_MISSING,
        (
            "Unable to JIT load the async_io op",
            "Unable to pre-compile async_io",
            "libaio.h: No such file",
            "libaio.so*cannot open shared object",
            "Error building extension 'async_io'*laio",
        ),
    ),
    Sign(
        environment.LIBAIO_MISSING,
        ("async_io requires the dev libaio", "cannot find -laio"),
        explains=("async_io", "aio_handle"),
    ),
    Sign(
        environment.BINARY_ABI_MISMATCH,
        (
            "undefined symbol",
            "GLIBCXX_*not found",
            "GLIBC_*not found",
            "CXXABI_*not found",
            "operator torchvision::nms does not exist",
            "numpy.dtype size changed",
            "PyTorch version mismatch! DeepSpeed ops were compiled",
            "CUDA version mismatch! DeepSpeed ops were compiled",
            "ImportError: libcudart.so*cannot open",
            "ImportError: libtorch_cuda*cannot open",
        ),
    ),
    Sign(
        environment.OP_BUILD_TOOLCHAIN,
        (
            "Ninja is required to load",
            "'which', 'c++'*returned non-zero",
            "Failed to find C compiler",
            "No working C++ compiler found",
        ),
    ),
    Sign(
        environment.OP_BUILD_TOOLCHAIN,
        (
            "fatal error: *No such file",
            "unsupported GNU version",
            "cannot find -l",
            "error: #error",
            "unrecognized command*line option",
            "error trying to exec 'cc1plus'",
            "cannot execute 'cc1plus'",
            "nvcc fatal",
            "c++: not found",
            "g++: command not found",
            *(f".{suffix}:*: error: " for suffix in ("cpp", "h", "cu", "hpp")),
        ),
        explains=(*_BUILD_FAILED, "gcc*returned non-zero", "CppCompileError"),
    ),
    Sign(
        environment.OP_BUILD_TOOLCHAIN,
        (*_BUILD_FAILED, "/gcc'*returned non-zero", "CppCompileError", "ninja: build stopped", "FAILED: *_adam"),
        is_vague=True,
    ),
    Sign(environment.STALE_BUILD_LOCK, ("KeyboardInterrupt", "SignalException", "Timeout"), places=("file_baton.py",)),
    Sign(
        environment.NO_GPU,
        (
            "no GPU resources available",
            "no GPUs found",
            "No CUDA GPUs are available",
            "Found no NVIDIA driver",
            "no CUDA-capable device is detected",
            "Torch not compiled with CUDA enabled",
            "NVIDIA driver on your system is too old",
            "CUDA driver version is insufficient",
            "CUDA driver initialization failed",
            "No supported gpu backend found",
            *(
                f"no {what}{how}"
                for what in ("GPU", "GPUs", "CUDA device", "CUDA devices", "CUDA GPU", "NVIDIA GPU")
                for how in _UNSEEN
            ),
            "CUDA is not available",
            "CUDA not available",
            "GPU not available",
            "GPU not found",
            "GPU not detected",
            "torch.cuda.is_available() is False",
            "torch.cuda.is_available() returned False",
            "has no attribute '_cuda_setDevice'",
            "can only be used on CUDA",
            "Distributed package doesn't have NCCL built in",
            "Unexpected error from cudaGetDeviceCount",
            "couldn't communicate with the NVIDIA driver",
            "could not select device driver*gpu",
        ),
    ),
    Sign(
        environment.NO_GPU,
        (
            "Can't initialize NVML",
            "Failed to initialize NVML",
            "Setting accelerator to CPU",
            "CUDA initialization:",
            "CUDA available: False",
            "cuda.is_available()*False",
        ),
        explains=("CUDA", "GPU", "NCCL", "fp16 is not supported", "ZeroDivisionError: integer"),
    ),
    Sign(
        environment.PACKAGE_VERSION_CONFLICT,
        (
            "cannot import name",
            "got an unexpected keyword argument",
            "AttributeError: module '*has no attribute",
            *(f"No module named '{name}." for name in _LIBRARIES),
        ),
        refine=_between_libraries,
    ),
    Sign(
        environment.PACKAGE_VERSION_CONFLICT,
        (
            "is required for a normal functioning of this module, but found",
            "ImportError*requires `accelerate>=",
            "ImportError*requires*version*or higher",
            "Error*upgrade torch to at least",
            "'FieldInfo' object has no attribute",
            "'AdamW' object has no attribute 'train'",
            "Error*but Transformers does not recognize this architecture",
            "`rope_scaling` must be a dictionary with",
            "was removed in the NumPy 2",
            "-mixed' is invalid. Allowed precision values: ('64', '32', '16'",
        ),
    ),
    Sign(
        environment.PACKAGE_VERSION_CONFLICT,
        tuple(f"{name}' object has no attribute" for name in _CHANGING_CLASSES),
        refine=_changed_interface,
    ),
    Sign(environment.PACKAGE_MISSING, ("No module named",), refine=_missing_module),
)
