"""What `lint` finds in configs. With an error the launch fails; with a warning it runs, but not as meant."""

from shardmend.findings.catalogue import rule

UNCHECKED = rule("lint-unchecked", "note", "Something could not be checked. This says what, and why.")

JSON_SYNTAX = rule(
    "json-syntax",
    "error",
    "The file cannot be read even as Hjson, the lenient JSON that DeepSpeed accepts.",
    "Repair that line. The cause is often a bracket or a quote that was left open above it.",
)
JSON_NOT_STRICT = rule(
    "json-not-strict",
    "error",
    "The file has a comment, a stray or missing comma, or a byte order mark. DeepSpeed alone accepts those; the "
    "Trainer and Accelerate raise `JSONDecodeError`.",
    "Save it as plain JSON, in UTF-8 without a byte order mark.",
)
JSON_PYTHON_LITERAL = rule(
    "json-python-literal",
    "error",
    "A JSON file has Python's `True`, `False` or `None`. DeepSpeed reads the rest of that line as text.",
    "Write true, false or null.",
)
DUPLICATE_KEY = rule(
    "duplicate-key",
    "warning",
    "A key is given twice. The last one wins without a word, and a second block replaces the first whole.",
    "Keep one.",
)
DUPLICATE_KEY_REFUSED = rule(
    "duplicate-key-refused", "error", "A key is given twice in a file that DeepSpeed reads itself.", "Keep one."
)
YAML_SYNTAX = rule("yaml-syntax", "error", "The file is not valid YAML.", "Repair that line, and indent with spaces.")
YAML_LOST_INDENT = rule(
    "yaml-lost-indent",
    "error",
    "A section is empty and its keys stand at the top level, as after a paste. Accelerate's advice to upgrade does "
    "not help.",
    "Indent those keys by two spaces, under the section.",
)

BATCH_MISMATCH = rule(
    "batch-mismatch",
    "error",
    "`train_batch_size` is not the micro batch times the accumulation steps times the data-parallel ranks.",
    "Delete train_batch_size, and give train_micro_batch_size_per_gpu and gradient_accumulation_steps.",
)
BATCH_MISSING = rule(
    "batch-missing",
    "error",
    "The config has no batch size at all.",
    "Set train_micro_batch_size_per_gpu. Lightning does that itself: if you use it, lint its script with the config.",
)
AUTO_DROPPED = rule(
    "auto-dropped",
    "warning",
    'Without the Trainer or Accelerate, DeepSpeed drops an "auto" in its precision and ZeRO blocks and takes the '
    "default: fp32, or stage 0.",
    "Write the value.",
)
FP16_AND_BF16 = rule("fp16-and-bf16", "error", "Both fp16 and bf16 are enabled.", "Keep one: bf16, if the GPU has it.")
UNKNOWN_KEY_IGNORED = rule(
    "unknown-key-ignored",
    "warning",
    "DeepSpeed does not read this key, and says nothing. A misspelt ZeRO block gives stage 0.",
    "Delete it, unless your own code reads it.",
)
MISPLACED_KEY = rule(
    "misplaced-key", "warning", "A real key stands at a level where DeepSpeed does not look for it.", "Move it."
)
UNKNOWN_KEY_REFUSED = rule(
    "unknown-key-refused",
    "error",
    "A block that DeepSpeed validates has a key that it does not know: `Extra inputs are not permitted`.",
    "Delete it.",
)
REMOVED_KEY = rule(
    "removed-key",
    "error",
    "The feature was removed from DeepSpeed, which refuses its key even when it is switched off.",
    "Delete it.",
)
BAD_VALUE = rule("bad-value", "error", "A value has the wrong type, or is out of range.", "Correct the value.")
STRING_BOOLEAN = rule(
    "string-boolean",
    "warning",
    'A switch is text where nothing converts it, so it means the opposite: "false" counts as true.',
    "Write true or false, without quotes.",
)
STAGE_AS_STRING = rule(
    "stage-as-string",
    "warning",
    'With `"stage": "3"` DeepSpeed shards the weights while the Trainer and Accelerate believe that it does not. '
    "They save a model whose tensors are empty.",
    "Remove the quotes.",
)
BLOCK_NOT_ENABLED = rule(
    "block-not-enabled",
    "warning",
    "A precision block has no `enabled`, or an offload block no `device`, so the block does nothing.",
)
OFFLOAD_PARAM_NEEDS_STAGE3 = rule(
    "offload-param-needs-stage3",
    "warning",
    "Parameters are offloaded only at ZeRO stage 3. Below it the setting is ignored.",
    "Use stage 3, or delete the setting.",
)
OFFLOAD_WITHOUT_ZERO = rule(
    "offload-without-zero",
    "warning",
    "The optimizer is to be offloaded at stage 0, where DeepSpeed picks its CPU optimizer and offloads nothing.",
    "Use stage 1, 2 or 3, or delete the setting.",
)
NVME_NEEDS_STAGE3 = rule(
    "nvme-needs-stage3",
    "warning",
    "Below stage 3 an optimizer that is offloaded to NVMe lives in host RAM.",
    "Use stage 3, or the device cpu.",
)
NVME_PATH_MISSING = rule(
    "nvme-path-missing", "error", "NVMe offload has no `nvme_path`.", "Set nvme_path to a folder on a local NVMe disk."
)
STAGE3_NO_GATHER = rule(
    "stage3-no-gather",
    "warning",
    "At stage 3 the Trainer writes shards and no model file, unless it is told to gather the weights.",
    'Set "stage3_gather_16bit_weights_on_model_save": true, or run `shardmend merge` on the checkpoint afterwards.',
)
HPZ_NOT_DIVISOR = rule(
    "hpz-not-divisor",
    "error",
    "`zero_hpz_partition_size` does not divide the number of ranks.",
    "Set it to the number of GPUs in one node.",
)
OPTIMIZER_INVALID = rule(
    "optimizer-invalid",
    "error",
    "The optimizer block has no type, a type that neither DeepSpeed nor `torch.optim` has, or a parameter that the "
    "type does not take.",
    "Correct it, or delete the block and build the optimizer in code.",
)
OPTIMIZER_UNTESTED = rule(
    "optimizer-untested",
    "error",
    "ZeRO refuses optimizers other than Adam, AdamW, Adagrad and Lion unless it is told to allow them.",
    'Add "zero_allow_untested_optimizer": true at the top level.',
)
SCHEDULER_INVALID = rule(
    "scheduler-invalid",
    "error",
    "The scheduler block has an unknown type or parameter, lacks one that it needs, or has no warm-up steps.",
    "Correct it, or delete the block and build the scheduler in code.",
)
SCHEDULER_IGNORED = rule(
    "scheduler-ignored",
    "warning",
    "A scheduler block without a `type` is ignored, and the learning rate stays constant.",
    'Add a type, such as "type": "WarmupDecayLR".',
)
SCHEDULER_OVERRIDES_LR = rule(
    "scheduler-overrides-lr",
    "warning",
    "The warm-up schedulers rise to `warmup_max_lr`, 1e-3 by default, whatever the optimizer's learning rate.",
    "Set warmup_max_lr to the learning rate that you mean.",
)
WARMUP_EXCEEDS_TOTAL = rule(
    "warmup-exceeds-total",
    "warning",
    "The warm-up is longer than the run, so the learning rate never reaches its peak.",
    "Shorten warmup_num_steps.",
)
ZERO_BLOCK_MISSING = rule(
    "hf-zero-block-missing",
    "error",
    "The Trainer and Accelerate refuse a DeepSpeed config without a `zero_optimization` block.",
    'Add "zero_optimization": {"stage": 0}, or the stage that you want.',
)
CHECKPOINTING_INERT = rule(
    "activation-checkpointing-inert",
    "warning",
    "The `activation_checkpointing` block only tunes DeepSpeed's own function, which Transformers models never call.",
    "Delete the block, and set gradient_checkpointing=True in TrainingArguments.",
)
OFFLOAD_UNPINNED = rule(
    "offload-unpinned",
    "note",
    "Offload goes through memory that is not pinned. That spares locked host memory and makes each copy slower.",
    'Set "pin_memory": true, if the host has the RAM.',
)
BUCKET_OVERSIZED = rule(
    "bucket-oversized",
    "note",
    "A communication bucket is above a billion elements. Its size counts elements, not bytes, and is GPU memory.",
    "Try 5e8 or less.",
)

ACCEL_UNKNOWN_KEY = rule(
    "accel-unknown-key", "error", "Accelerate refuses a key that it does not know at the top level.", "Delete it."
)
ACCEL_MISSING_KEY = rule(
    "accel-missing-key",
    "error",
    "An Accelerate config has no `distributed_type`.",
    "Add distributed_type: MULTI_GPU, DEEPSPEED, FSDP or 'NO'.",
)
ACCEL_BAD_VALUE = rule(
    "accel-bad-value",
    "error",
    "A value in an Accelerate config has the wrong type or spelling. YAML reads a bare `no` as false and `1e8` as "
    "text, and the error that follows names neither the key nor the file.",
    "Correct the value.",
)
ACCEL_NESTED_KEY_IGNORED = rule(
    "accel-nested-key-ignored",
    "warning",
    "Accelerate ignores unknown keys in `deepspeed_config` and `fsdp_config`. A misnamed stage gives stage 2.",
    "Delete it.",
)
ACCEL_DS_CONFLICT = rule(
    "accel-ds-conflict",
    "error",
    "Beside `deepspeed_config_file`, Accelerate refuses its own precision and DeepSpeed settings. It says that they "
    '"will be ignored", and raises, even where the values agree.',
    "Delete them from the YAML, and set them in the JSON.",
)
ACCEL_DS_FILE_MISSING = rule(
    "accel-ds-file-missing",
    "error",
    "The `deepspeed_config_file` does not exist. Accelerate looks from the folder that it is launched in.",
    "Correct the path, or make it absolute.",
)
ACCEL_SECTION_UNUSED = rule(
    "accel-section-unused",
    "warning",
    "A `deepspeed_config` or `fsdp_config` is filled in under another `distributed_type`, so nothing is sharded.",
)
ACCEL_PROCESS_SPLIT = rule(
    "accel-process-split",
    "warning",
    "`num_processes` is no multiple of `num_machines`. Accelerate rounds down.",
    "Give num_processes as the total over all machines.",
)
ACCEL_SINGLE_PROCESS = rule(
    "accel-single-process",
    "warning",
    "With `distributed_type: NO` one process starts, whatever `num_processes` says.",
    "Set distributed_type: MULTI_GPU, or num_processes: 1.",
)
ACCEL_NVME_PATH_DROPPED = rule(
    "accel-nvme-path-dropped",
    "warning",
    "`accelerate launch` never passes an NVMe path on, so DeepSpeed swaps to a folder named `none`.",
    "Move all DeepSpeed settings and the precision to a JSON file, and name it in deepspeed_config_file.",
)
ZERO3_INIT_WITHOUT_STAGE3 = rule(
    "zero3-init-without-stage3",
    "warning",
    "`zero3_init_flag` is switched off below stage 3, so every rank builds the whole model.",
    "Delete it, or use stage 3.",
)
FSDP1_KEY_UNDER_FSDP2 = rule(
    "fsdp1-key-under-fsdp2",
    "warning",
    "FSDP2 drops the sharding strategy and the prefetch settings of FSDP1.",
    "Delete it.",
)
FSDP2_KEY_UNDER_FSDP1 = rule(
    "fsdp2-key-under-fsdp1",
    "warning",
    "FSDP1, the default, ignores `fsdp_reshard_after_forward` and follows `fsdp_sharding_strategy`.",
    "Set fsdp_version: 2, or ask for it in fsdp_sharding_strategy.",
)
FSDP_SYNC_REQUIRED = rule(
    "fsdp-sync-required",
    "error",
    "RAM-efficient loading, which is on by default, needs `fsdp_sync_module_states`.",
    "Set fsdp_sync_module_states and fsdp_cpu_ram_efficient_loading both to true, or both to false, without quotes.",
)
FSDP_NO_WRAP = rule(
    "fsdp-no-wrap",
    "warning",
    "A layer class is named and the wrap policy does not use it. With no policy the whole model is one unit, and is "
    "gathered whole on every GPU.",
    "Set fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP.",
)
