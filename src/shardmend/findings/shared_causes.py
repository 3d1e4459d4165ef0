"""The rules that `lint` shares with `logs` or `doctor`."""

from shardmend.findings.catalogue import rule

AUTO_UNRESOLVED = rule(
    "auto-unresolved",
    "error",
    'A setting is "auto", and nothing fills it in. DeepSpeed treats it as a string and raises a '
    "`TypeError`, sometimes only at the first step. The Trainer and Accelerate say `not found in kwargs`.",
    "Replace `auto` with a value. With the Trainer, build `TrainingArguments` before you load the model.",
)
AUTO_CAST = rule(
    "auto-cast-halves-ids",
    "warning",
    "In DeepSpeed 0.7.0 to 0.15.2, `fp16.auto_cast` turns every positional tensor argument into half floats, token "
    "ids too. Accelerate switches it on in the fp16 block that it generates, and ignores `auto_cast` in its YAML.",
    "Pass the ids by keyword, as model(input_ids=ids), or use DeepSpeed 0.15.3 or later.",
)
OPTIMIZER_ON_ONE_RANK = rule(
    "script-optimizer-on-one-rank",
    "warning",
    "Only the main rank restores the optimizer. There is no error, but the ranks' weights then drift apart.",
    "Load the optimizer's state on every rank.",
)
OFFLOAD_CLIENT_OPTIMIZER = rule(
    "offload-client-optimizer",
    "error",
    "The optimizer is offloaded, but it is not one of DeepSpeed's CPU optimizers, which raises `ZeRORuntimeException`.",
    "Use `DeepSpeedCPUAdam`, or set `zero_force_ds_cpu_optimizer` to false.",
)
