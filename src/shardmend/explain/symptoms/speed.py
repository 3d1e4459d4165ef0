"""Symptoms of a slow run."""

from shardmend.explain.symptoms.symptom import COLLECTIVE, LOGS, Cause, Symptom

SYMPTOMS = (
    Symptom(
        "slow-steps",
        "Steps are slow, or the GPUs are idle",
        examples=(
            "training is slow",
            "each step or iteration is slow",
            "GPU utilization is low",
            "the GPU is underutilized",
            "the GPU is not fully utilized",
            "ZeRO-3, FSDP or offload is slow",
            "training speed is low",
            "how to speed up training",
            "it gets slower over time",
        ),
        causes=(
            Cause(
                "dataloader-bound",
                "Utilisation keeps dropping to 0, and repeating one batch is much faster.",
                "utilization, dataloader, workers, data, dataset",
            ),
            Cause(
                "zero3-comm-bound",
                "The run uses ZeRO-3 or FSDP, and a micro batch of twice the size takes hardly longer.",
                "ZeRO-3, FSDP",
            ),
            Cause(
                "offload-bound",
                "With `wall_clock_breakdown`, the optimizer step takes longer than forward and backward together.",
                "offload, optimizer",
            ),
            Cause("gpu-underused", "Most of the GPU's memory is free, or training is in fp32."),
            Cause(
                "host-swapping",
                "Steps keep getting slower, and `vmstat 1` shows swapping.",
                "slow over time, swap, RAM",
            ),
            Cause(
                "cudnn-benchmark",
                "The model is convolutional. With `cudnn.benchmark` on, each new shape stalls.",
                "convolution, benchmark",
            ),
        ),
        commands=(LOGS,),
    ),
    Symptom(
        "poor-scaling",
        "More GPUs or nodes are no faster",
        examples=(
            "multiple GPUs are slower than a single GPU",
            "multi-node training is slow",
            "no speedup with multiple GPUs",
            "throughput does not scale with multiple nodes",
            "throughput is worse with multiple GPUs",
            "training time is the same with multiple GPUs",
            "the time per step does not decrease with multiple nodes",
            "communication is slow",
        ),
        causes=(
            Cause("slow-interconnect", "One node is fast, and `NCCL_DEBUG=INFO` shows `NET/Socket` between nodes."),
            Cause("zero3-comm-bound", "The run uses ZeRO-3 or FSDP, and stage 2 is much faster.", "ZeRO-3, FSDP"),
            Cause("sampler-missing", "An epoch has as many steps as on one GPU.", "epoch same"),
            Cause(
                "dataloader-bound", "The ranks of a node share too few cores, or one slow disk.", "dataloader, workers"
            ),
            Cause("nccl-infiniband", "The cluster has InfiniBand, and NCCL does not use it.", "InfiniBand, RoCE"),
        ),
        commands=(COLLECTIVE, LOGS),
    ),
)
