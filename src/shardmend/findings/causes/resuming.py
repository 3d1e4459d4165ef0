"""Causes in loading a checkpoint, beyond those that `check` can see in its files."""

from shardmend.findings.catalogue import rule

WORLD_SIZE_CHANGED = rule(
    "ckpt-world-size-changed",
    "error",
    "The checkpoint is partitioned for another number of ranks than this run has.",
    "Resume with the old number of ranks, or merge the checkpoint and start from its weights.",
)
WEIGHTS_ONLY = rule(
    "ckpt-weights-only",
    "error",
    "From 2.6, `torch.load` refuses pickled objects by default. The file is not damaged.",
    "Upgrade the library that loads it. For a file that you trust, allow the named class with "
    "`torch.serialization.add_safe_globals`.",
)
KEY_PREFIX = rule(
    "ckpt-key-prefix",
    "error",
    "The checkpoint's names differ from the model's by a wrapper's prefix. A load that is not strict then restores "
    "nothing.",
    "Strip the prefix when loading, and save the unwrapped model in future. Do not use `strict=False`.",
)
OPTIMIZER_STATE_MISMATCH = rule(
    "optimizer-state-mismatch",
    "error",
    "The saved optimizer state does not fit the live parameters or their groups.",
    "Train the same parameters in the same groups as the run that saved it, and restore the state on every rank.",
    same_fault_as=("script-optimizer-on-one-rank",),
)
WEIGHTS_NOT_RESTORED = rule(
    "ckpt-weights-not-restored",
    "error",
    "The resume ran, but the loss is back at its starting level or above: the weights are not the checkpoint's.",
    "Load with `strict=True`, and compare what was loaded with the checkpoint, for instance with `shardmend diff`.",
    same_fault_as=("script-mismatch-ignored",),
    corrupts_weights=True,
)
