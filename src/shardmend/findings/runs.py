"""Defines the findings that `doctor` draws from several kinds of evidence together."""

from shardmend.findings.catalogue import rule

AFTER_FAULT = rule(
    "run-saved-after-fault",
    "warning",
    "A checkpoint was saved after the loss had gone wrong. Its files may be intact, so `latest` and "
    "`resume_from_checkpoint=True` choose it, but training from it continues the fault.",
    "Resume from a checkpoint that was saved before the first bad step, by giving its path.",
)
BAD_EXPORT = rule(
    "run-bad-export",
    "error",
    "A model that was exported from a checkpoint does not hold that checkpoint's weights. The `zero_to_fp32.py` of "
    "DeepSpeed 0.16.0 writes such models, and reports no error.",
    "Export the model again with `shardmend merge`, and load the new copy instead.",
)
OLD_LOG = rule(
    "run-old-log",
    "warning",
    "A log shows a failure, but a checkpoint of a later step was saved afterwards. So the log is from an earlier "
    "attempt, and its failure is not reported as the cause.",
    "Add the path of the last attempt's log to the command.",
)
UNCHECKED = rule("run-unchecked", "note", "Part of the run was not checked. The message says which part, and why.")
