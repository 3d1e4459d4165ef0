"""Causes in the memory of a GPU or its host."""

from shardmend.findings.catalogue import rule

OOM_MODEL_STATES = rule(
    "oom-model-states",
    "error",
    "The weights, gradients and optimizer state do not fit on the device. A smaller batch does not help.",
    "Use a higher ZeRO stage or FSDP, offload, LoRA, or more GPUs.",
    follow_up="plan",
)
OOM_ACTIVATIONS = rule(
    "oom-activations",
    "error",
    "The activations of one batch do not fit on the device: the batch or its sequences are too large.",
    "Lower the micro batch (and raise accumulation) or cap the length. Use gradient checkpointing, fused attention "
    "or a chunked loss.",
    follow_up="plan",
)
OOM_FRAGMENTATION = rule(
    "oom-fragmentation",
    "error",
    "Enough GPU memory is reserved and unused, but in pieces that are each too small.",
    "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, and group samples of like length.",
)
OOM_LEAK = rule(
    "oom-leak",
    "error",
    "GPU memory grows from step to step, because tensors or their graphs are kept.",
    "Keep `loss.item()` or `.detach().cpu()` values in lists and running sums, never the tensors themselves.",
    same_fault_as=("script-loss-keeps-graph",),
)
OOM_COMM_BUFFERS = rule(
    "oom-comm-buffers",
    "error",
    "The buckets that gradients are reduced in take the GPU memory that was left.",
    "Lower `reduce_bucket_size` and `allgather_bucket_size`, or turn `overlap_comm` off.",
    same_fault_as=("bucket-oversized",),
    follow_up="plan",
)
OOM_ZERO3_GATHER = rule(
    "oom-zero3-gather",
    "error",
    "ZeRO-3 holds too many gathered parameters at once.",
    "Lower `stage3_max_live_parameters`, `stage3_max_reuse_distance` and `stage3_prefetch_bucket_size`.",
    follow_up="plan",
)
OOM_EVAL_ACCUMULATION = rule(
    "oom-eval-accumulation",
    "error",
    "Evaluation keeps the logits of every batch on the GPU.",
    "Reduce them with `preprocess_logits_for_metrics`. `eval_accumulation_steps` only moves them to host RAM.",
)
OOM_GPU_OCCUPIED = rule(
    "oom-gpu-occupied",
    "error",
    "Another process holds most of the GPU's memory.",
    "Find it with `nvidia-smi` and stop it, or choose another GPU with `CUDA_VISIBLE_DEVICES`.",
    follow_up="env",
)
OOM_CHECKPOINT_LOAD = rule(
    "oom-checkpoint-load",
    "error",
    "A checkpoint is loaded straight onto a GPU. Every rank then uses the GPU that saved it, usually GPU 0.",
    'Load with `map_location="cpu"`.',
    same_fault_as=("script-load-without-map-location",),
)
HOST_OOM_KILL = rule(
    "host-oom-kill",
    "error",
    "The host ran out of RAM. The kernel, the scheduler or Ray then kills a process, which leaves no Python error.",
    "Ask for more RAM, offload less to the CPU (or offload to NVMe), use fewer loader workers, and load weights on "
    "one rank only.",
    interrupts_save="A process was killed",
)
HOST_OOM_ON_RESUME = rule(
    "host-oom-on-resume",
    "error",
    "The host ran out of RAM while its ranks were all reading a checkpoint.",
    "Load in turns or with `mmap=True`, or add swap for the start. Failing that, restore the weights without the "
    "optimizer state.",
)
HOST_SWAPPING = rule(
    "host-swapping",
    "error",
    "The host's RAM is full and it swaps, so steps get ever slower.",
    "Offload less, add RAM, or offload to NVMe.",
)
SHM_TOO_SMALL = rule(
    "shm-too-small",
    "error",
    '`/dev/shm` is too small for NCCL or the data loader\'s workers. "No space left" does not mean the disk here.',
    "Start the container with `--shm-size=16g` or `--ipc=host`. On Kubernetes, mount an `emptyDir` of medium "
    "`Memory` there.",
    follow_up="env",
)
