"""Causes of a run that works, but slowly."""

from shardmend.findings.causes import cause

ZERO3_COMM_BOUND = cause(
    "zero3-comm-bound",
    "Most of each step is spent gathering ZeRO-3's parameters.",
    "Use a larger micro batch, stage 2, sharding within a node (`zero_hpz_partition_size`), or a faster network.",
)
OFFLOAD_BOUND = cause(
    "offload-bound",
    "Most of each step is spent in the optimizer, which is offloaded to the CPU.",
    "Raise `OMP_NUM_THREADS`, use `DeepSpeedCPUAdam` with AVX, raise gradient accumulation, or offload less.",
)
DATALOADER_BOUND = cause(
    "dataloader-bound",
    "The GPUs spend most of a step waiting for input.",
    "Set `num_workers` to the available CPU cores, preprocess ahead of time, or move the data to faster storage.",
)
