"""Causes in the machine, its libraries and its scheduler."""

from shardmend.findings.catalogue import rule

NO_GPU = rule(
    "no-gpu",
    "error",
    "The process sees no GPU: none was granted, the driver is absent or too old, or torch is a CPU build.",
    "Request a GPU from the scheduler or container. On every node, check `nvidia-smi`, `CUDA_VISIBLE_DEVICES` and "
    "`torch.version.cuda`.",
    follow_up="env",
)
CUDA_HOME_MISSING = rule(
    "cuda-home-missing",
    "error",
    "An op has to be compiled, and there is no CUDA compiler. This is about the toolkit, not the GPU or its driver.",
    "Install the CUDA toolkit of torch's major version, and point `CUDA_HOME` at it.",
    follow_up="env",
)
CUDA_VERSION_MISMATCH = rule(
    "cuda-version-mismatch",
    "error",
    "The CUDA toolkit that compiles ops is of another version than the one that torch was built with.",
    "Match the major versions of the toolkit and of torch. `DS_SKIP_CUDA_CHECK=1` is a last resort.",
    follow_up="env",
)
OP_BUILD_TOOLCHAIN = rule(
    "op-build-toolchain",
    "error",
    "An op failed to compile or link. The compiler's message, far above the Python error, says why.",
    "Supply what the compiler names, then delete the op's folder under `~/.cache/torch_extensions`.",
    follow_up="env",
)
LIBAIO_MISSING = rule(
    "libaio-missing",
    "error",
    "NVMe offload needs DeepSpeed's `async_io` op, which cannot be built without libaio.",
    "Install `libaio-dev` (Debian, Ubuntu), `libaio-devel` (Red Hat) or conda's `libaio` on every node.",
    follow_up="env",
)
BINARY_ABI_MISMATCH = rule(
    "binary-abi-mismatch",
    "error",
    "A compiled extension was built against another torch, CUDA or C++ library than the one that is loaded.",
    "Rebuild the extension in this environment, or install its wheel for this torch, CUDA and C++ ABI.",
    follow_up="env",
)
PACKAGE_VERSION_CONFLICT = rule(
    "package-version-conflict",
    "error",
    "One library asks another for a name or an argument that the installed release does not have.",
    "Upgrade the older of the two libraries, or pin a pair that was released together.",
    follow_up="env",
)
PACKAGE_MISSING = rule(
    "package-missing",
    "error",
    "A module is not installed for the Python that runs the job. On a cluster that may be so on one node only.",
    "Install it with that Python's `-m pip`, and check that every node activates the same environment.",
    follow_up="env",
)
GPU_ARCH_UNSUPPORTED = rule(
    "gpu-arch-unsupported",
    "error",
    "torch, an extension or the compiler has no code for this GPU's architecture.",
    "Install a torch and a toolkit that know this GPU, then delete the cached ops in `~/.cache/torch_extensions`.",
    follow_up="env",
)
STALE_BUILD_LOCK = rule(
    "stale-build-lock",
    "error",
    "A build that was killed left its `lock` file behind, and torch waits for it for ever.",
    "Delete that extension's folder in the cache. Give each job its own `TORCH_EXTENSIONS_DIR`.",
    follow_up="env",
)
GPU_HARDWARE_FAULT = rule(
    "gpu-hardware-fault",
    "error",
    "A GPU, its memory or one of its links failed. The code is not at fault.",
    "Exclude or reboot the node, give its administrator the Xid lines of `dmesg`, and resume.",
    follow_up="env",
    interrupts_save="A GPU failed",
)
EXTERNAL_KILL = rule(
    "external-kill",
    "error",
    "A hang-up, a pre-emption, a time limit or a person ended a run that showed no fault.",
    "Resume from the last checkpoint. Run under tmux or a scheduler (torchrun overrides nohup), and save on the "
    "signal.",
    interrupts_save="The job was stopped",
)
DISK_FULL = rule(
    "disk-full",
    "error",
    "A write failed, most often because the volume or the quota is full. torch's own message does not mention space.",
    "Free some space and keep fewer checkpoints. Do not trust the checkpoint that was being written.",
    interrupts_save="The disk filled",
)
TPU_UNAVAILABLE = rule(
    "tpu-unavailable",
    "error",
    "torch_xla cannot open the TPU: another process holds it, or the runtime does not find one.",
    "Stop the process that holds `/dev/accel*` or `/dev/vfio/*`, remove `/tmp/libtpu_lockfile`, and set "
    "`PJRT_DEVICE=TPU`. Do not touch an XLA device before `xmp.spawn`.",
    follow_up="env",
)
