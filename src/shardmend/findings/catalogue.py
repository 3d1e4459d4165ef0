"""The register of all kinds of finding, and those about checkpoints. Ids are stable: scripts match on them.

Other subjects keep their rules in sibling modules, which only their commands import.
"""

import pkgutil
from collections.abc import Collection
from importlib import import_module
from typing import Any

from shardmend.findings.finding import Finding, Rule, Severity
from shardmend.findings.formatting import format_names

RULES: dict[str, Rule] = {}
_RULE_PACKAGES = ("shardmend.findings", "shardmend.preflight.configs", "shardmend.preflight.environment")
"""The packages whose modules register rules. `lint` and `env` keep each rule beside its check."""


def rule(rule_id: str, severity: Severity, explanation: str, fix: str | None = None, **fields: Any) -> Rule:
    """Register a rule and return it. Other keywords set the fields of `Rule` that have the same names."""
    if rule_id in RULES:
        raise ValueError(f"two rules have the id {rule_id}")
    RULES[rule_id] = Rule(rule_id, severity, explanation, fix, **fields)
    return RULES[rule_id]


def all_rules() -> dict[str, Rule]:
    """The rules of every subject, by id."""
    for package in _RULE_PACKAGES:
        for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
            import_module(module.name)
    return RULES


_COPY_AGAIN = "Copy the file again from where it was saved, or fall back to the checkpoint before this one."

MISSING = rule(
    "ckpt-missing-shards",
    "error",
    "A file that the checkpoint needs is absent. On a cluster without shared storage, each node keeps the files "
    "of its own ranks.",
    "Collect the files from every node that trained, or fall back to the checkpoint before this one.",
)
TRUNCATED = rule(
    "ckpt-truncated",
    "error",
    "A file is empty or ends early: the job was killed while saving, the disk filled, or a copy was interrupted.",
    _COPY_AGAIN,
)
LFS_POINTER = rule(
    "ckpt-lfs-pointer",
    "error",
    "The file is the small text that Git LFS leaves in place of data that was not downloaded.",
    "Run `git lfs pull` in that repository.",
)
MALFORMED = rule(
    "ckpt-malformed",
    "error",
    "A file's structure is broken, or is not what its name and the other files say that it should be.",
    _COPY_AGAIN,
)
BAD_CHECKSUM = rule(
    "ckpt-bad-checksum",
    "error",
    "Bytes have changed since they were written. torch stores a CRC-32 of every record and never checks it, so "
    "`torch.load` gives wrong values without a word.",
    _COPY_AGAIN,
)
FLIPPED_BIT = rule(
    "ckpt-flipped-bit",
    "error",
    "One flipped bit explains a wrong checksum, and `repair` puts it back. With only torch's CRC-32 to go by, that "
    "is done where other damage would look the same less than 1 time in 10,000, and the weights count as unchecked.",
    "Suspect the disk, the memory or the link that this file went through.",
)
ZERO_FILLED_RANGE = rule(
    "ckpt-zeroed-hole",
    "error",
    "4 KiB or more of zeros interrupt a dense matrix, as they do when a write never reached the disk. Padding, "
    "unused tokens, pruned columns, and rows that are pruned in several matrices are healthy. This is a heuristic.",
    _COPY_AGAIN,
)
ZERO_WEIGHTS = rule(
    "ckpt-zero-weights",
    "error",
    "A weight that should hold trained values is all zeros, or holds only one rank's rows. That happens when a "
    "sharded model is saved without being gathered. Padding rows, unused tokens and an untrained `lora_B` are "
    "healthy. This is a heuristic.",
    "Use the sharded checkpoint that these weights were exported from, or the checkpoint before this one.",
)
HUGE_VALUES = rule(
    "ckpt-huge-values",
    "error",
    "A weight holds finite values of 1e8 or more, which no working model has. They come from "
    "uninitialised memory, changed bytes or a diverged run. Masks and other buffers are not tested. This is a "
    "heuristic.",
    "Use the sharded checkpoint that these weights were exported from, or the checkpoint before this one.",
)
CHANGED = rule(
    "ckpt-changed-since-seal",
    "error",
    "A file's bytes are not those that were sealed: it is damaged, or from another step or rank.",
    "If you changed it on purpose, seal the checkpoint again with --overwrite.",
)
BAD_SEAL = rule(
    "ckpt-bad-seal",
    "warning",
    "One of the seal's own files is missing or damaged, so the checkpoint is less protected than it was.",
    "While the checkpoint is healthy, seal it again.",
)
UNFINISHED = rule(
    "ckpt-unfinished",
    "error",
    "The files that a save writes last are absent: it is still going on, or the job was killed during it.",
    "If the job is still running, wait. Otherwise resume from the checkpoint before this one.",
)
BAD_CONVERTER = rule(
    "ckpt-bad-converter",
    "warning",
    "DeepSpeed copies `zero_to_fp32.py` into each checkpoint. That of release 0.16.0 writes uninitialised memory "
    "and exits 0, and upgrading DeepSpeed does not replace it. The checkpoint itself is sound. "
    "`ds_to_universal` mixes up the parameters of a run with `round_robin_gradients`.",
    "Do not run it, and distrust what it has written: `shardmend diff` compares an export with its checkpoint.",
)
NON_FINITE = rule(
    "ckpt-non-finite",
    "error",
    "A tensor holds NaN, or a parameter or optimizer moment is infinite. Infinities in masks and other buffers "
    "are healthy. For NaN in a buffer, and for a tensor that may be a mask, this is a heuristic.",
    "If training diverged, go back to a checkpoint from before the loss rose.",
)
MIXED_STEPS = rule(
    "ckpt-mixed-steps",
    "error",
    "A file comes from another step or another run than the rest. The frameworks load such a mix without a word. "
    "Where the only evidence is a step count, this is a heuristic: an optimizer that was restarted also counts fewer.",
    "Copy the right file from the node that wrote it, or fall back to the checkpoint before this one.",
)
MISPLACED = rule(
    "ckpt-swapped-files",
    "error",
    "A file holds what belongs under another file's name, so loading by name puts weights in the wrong place.",
    "Give each file its own name back.",
)
COPIES_DISAGREE = rule(
    "ckpt-copies-disagree",
    "error",
    "Two stored copies of a weight differ by more than rounding, so at least one is stale or damaged.",
)
NO_INDEX = rule(
    "ckpt-missing-index",
    "error",
    "The file that says where each tensor lies is absent. It is written last, so the save may not have finished.",
    "Look for it on the node of rank 0. A copy made with `*` leaves out names that start with a dot.",
)
BAD_LATEST = rule(
    "ckpt-bad-latest",
    "error",
    "DeepSpeed's `latest` file names no tag folder. DeepSpeed then logs a warning and may train from scratch.",
    "Write the name of the tag folder into `latest`.",
)
PLACEHOLDERS = rule(
    "ckpt-zero3-placeholders",
    "error",
    "The model was saved without gathering its ZeRO-3 parameters, so the file holds empty stand-ins.",
    "Do not load it with ignore_mismatched_sizes=True, which gives random weights. In future, set "
    "stage3_gather_16bit_weights_on_model_save and save through the Trainer or the engine.",
)
FLAT_ROOT = rule(
    "ckpt-fsdp-flat",
    "error",
    "`state_dict()` was called on the model inside the FSDP wrapper, so the root unit (embeddings, final norm, "
    "head) was saved as rank 0's flat pieces. accelerate 0.34.0 to 0.34.2 does this by itself.",
    "Do not load it with ignore_mismatched_sizes=True, which gives random weights. The known cause is accelerate "
    "0.34.0 to 0.34.2: upgrade it, and take state_dict() from the FSDP wrapper on every rank.",
)
FLAT_PIECES = rule(
    "ckpt-flat-pieces",
    "error",
    "Under FSDP1, every rank saved its own `named_parameters()`: flat pieces with no shapes. `repair` joins them.",
    "In future, save `state_dict()` of the FSDP wrapper, on every rank.",
)
MISSING_TENSORS = rule(
    "ckpt-missing-tensors",
    "error",
    "The model has weights that no file holds. If frozen weights were left out on purpose, with "
    "`exclude_frozen_parameters`, this is a warning: the checkpoint resumes, but is no whole model.",
    "Add --base with the model that training started from, which supplies the weights that were not trained.",
)
POSSIBLY_INCOMPLETE = rule(
    "ckpt-possibly-incomplete",
    "warning",
    "The files do not record how many of them there should be, so the loss of the last rank's file, or of a frozen "
    "pipeline layer's, would leave no trace. The checkpoint is not exported as a model until that is ruled out.",
    "Add --base with the model that training started from, so that the shapes can be compared.",
)
SHAPE_MISMATCH = rule(
    "ckpt-shape-mismatch",
    "error",
    "`config.json` describes another model than the weights are, so `from_pretrained` fails or silently leaves "
    "weights out. This is a warning for a training checkpoint that resumes without that file.",
    "Use the config.json that the model was trained with.",
)
IGNORED_NAMES = rule(
    "ckpt-ignored-names",
    "error",
    "The tensors were saved under a wrapper's names, such as `_orig_mod.` from torch.compile. `from_pretrained`, PEFT "
    "and the Trainer match none of them, and go on with fresh weights.",
    "In future, save the model that this returns: `accelerator.unwrap_model(model, keep_torch_compile=False)`.",
)
LEFTOVERS = rule(
    "ckpt-leftover-files",
    "warning",
    "Files of another run or an earlier save lie among the checkpoint's own. They are not read.",
    "Move them elsewhere: other converters may pick them up.",
)
PICKLED_CODE = rule(
    "ckpt-pickled-code",
    "error",
    "Loading a pickle would call a function that does more than rebuild data, and a resumed job loads it. shardmend "
    "calls nothing that a file names. For a function of another package, or a pickle that cannot be inspected, this "
    "is a heuristic. Classes of other packages are not judged, so its absence does not make a stranger's file safe.",
    "Do not open this file with torch.load or pickle.",
)
BAD_SIDE_FILE = rule(
    "ckpt-bad-side-file",
    "error",
    "Transformers cannot read a config, tokenizer or state file beside the weights: it is cut short, or it was saved "
    "with a byte order mark, in UTF-16, or with a comment or a trailing comma.",
    _COPY_AGAIN,
)
NOT_INCLUDED = rule(
    "ckpt-not-included",
    "note",
    "The checkpoint holds more than the one model that was taken: another model, an average, or an entry that "
    "is no tensor. Where what is left out may be part of the trained model, an export is refused.",
)


def not_tensors(names: Collection[str], file: str | None) -> Finding:
    return NOT_INCLUDED(f"Entries that are no tensors are left out: {format_names(names)}.", file, severity="warning")


CHOSEN = rule("ckpt-chosen", "note", "The path holds several checkpoints. This says which was taken, and why.")
SKIPPED = rule("ckpt-skipped", "warning", "`latest` passed over a newer checkpoint. This says why.")
UNCHECKED = rule("ckpt-unchecked", "note", "Something could not be checked, or was not. This says what, and why.")
BORROWED = rule(
    "repair-borrowed",
    "warning",
    "Values were taken from a copy that is not the usual one. This says how many, and from where.",
)
DIFFERENT = rule("diff-different", "error", "Two models differ in a weight, a setting or their tokenizers.")
NO_CONFIG = rule(
    "export-no-config",
    "warning",
    "Neither the checkpoint nor `--base` has a `config.json`, which `from_pretrained` needs.",
    "For a Transformers model, add --base with the folder of the model that training started from.",
)
NO_TOKENIZER = rule(
    "export-no-tokenizer",
    "note",
    "Neither the checkpoint nor `--base` has a tokenizer.",
    "Add --base with a folder that has the tokenizer.",
)
ADJUSTED = rule(
    "export-adjusted", "note", "A name or a setting was changed, or a file was taken from elsewhere, so that it loads."
)
RESUME_SETTING = rule(
    "reshard-setting",
    "warning",
    "The files are complete, and the resumed job has to be set up as this says, or it will fail or train differently.",
)
NOT_CARRIED = rule(
    "reshard-not-carried",
    "note",
    "Something cannot move to another layout or number of ranks, such as each rank's random state, or is not needed "
    "there.",
)
MOMENTS_RESET = rule(
    "repair-moments-reset",
    "warning",
    "Lost optimizer state was replaced, as `--reset-moments` asked. Momentum starts from zero, and second moments "
    "from a cautious estimate, so those weights take smaller steps for a while.",
)
