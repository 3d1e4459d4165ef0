"""Causes in a run's configuration and launch."""

from shardmend.findings.catalogue import rule

BATCH_SIZE_MISMATCH = rule(
    "batch-size-mismatch",
    "error",
    "DeepSpeed's `train_batch_size` is not the micro batch times the accumulation steps times the number of ranks.",
    "Remove `train_batch_size`, and give only the micro batch and the accumulation steps.",
    same_fault_as=("batch-mismatch", "batch-missing"),
)
FP16_BF16_BOTH = rule(
    "fp16-bf16-both",
    "error",
    "fp16 and bf16 are both switched on, often in two different places.",
    "Turn one off. Look in the DeepSpeed JSON, on the command line and in the launcher's config.",
    same_fault_as=("fp16-and-bf16",),
)
OPTIMIZER_MISSING = rule(
    "optimizer-missing",
    "error",
    "The DeepSpeed engine was built without an optimizer. At some stages that shows only at the first `backward`.",
    "Add an `optimizer` block to the config, or pass an optimizer to `deepspeed.initialize` or `accelerator.prepare`.",
)
TRAINER_CONFIG_MISMATCH = rule(
    "trainer-config-mismatch",
    "error",
    "The DeepSpeed JSON and the `TrainingArguments` give different values for the same setting.",
    'Set those keys to "auto" in the JSON, or make both sides equal in value and type.',
)
CONFIG_INVALID_FIELD = rule(
    "config-invalid-field",
    "error",
    "A key of the DeepSpeed config is unknown to this release, or its value has the wrong type or range.",
    "Correct or remove the key that the error names.",
    same_fault_as=("unknown-key-refused", "bad-value", "removed-key"),
)
CONFIG_UNREADABLE = rule(
    "config-unreadable",
    "error",
    "The DeepSpeed config was not found at the path given, or is not valid JSON. The Trainer and Accelerate allow "
    "no comments and no trailing commas.",
    "Give the path from the folder that the job starts in, and save the file as plain JSON.",
)
DEVICE_MAP_CONFLICT = rule(
    "device-map-conflict",
    "error",
    "The model was loaded with `device_map`, which places it on devices. ZeRO-3 and DDP have to do that themselves.",
    'Remove `device_map` from `from_pretrained`. A quantized model under DDP takes `device_map={"": local_rank}`.',
)
LOCAL_RANK_ARG = rule(
    "local-rank-arg",
    "error",
    "The launcher passes `--local_rank` or `--local-rank`, and the script's argument parser does not accept it.",
    'Use `parser.add_argument("--local-rank", "--local_rank", type=int)`, or launch with torchrun and read '
    "`LOCAL_RANK`.",
)
LAUNCHER_MISSING = rule(
    "launcher-missing",
    "error",
    "The script uses `torch.distributed`, and was started without a launcher or never set up its process group.",
    "Start it with torchrun, deepspeed or `accelerate launch`, and call `init_process_group` before any collective.",
)
