"""Findings about reading a log, rather than about a known cause."""

from shardmend.findings.catalogue import rule

UNKNOWN = rule(
    "log-unknown",
    "error",
    "The run failed or stopped, but the log shows no known cause. It may be a bug in the training script.",
)
SURVIVED = rule(
    "log-survived",
    "note",
    "The log has errors that did not end the run: they were caught, or belong to an attempt before a restart.",
)
UNCHECKED = rule("log-unchecked", "note", "Part of the input was not read, or does not show how the run ended.")
