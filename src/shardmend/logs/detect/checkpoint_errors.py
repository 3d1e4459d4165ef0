"""Errors in loading a checkpoint. Where the log names its path, the answer has the command for it."""

import math
import os
import re
from dataclasses import replace

from shardmend.findings import catalogue
from shardmend.findings.action import Action
from shardmend.findings.causes import distributed, resuming
from shardmend.logs.parse.events import Event, Kind, ParsedRun
from shardmend.logs.signs.sign import Sign
from shardmend.logs.verdict import Alternative, Verdict

_SHAPE = r"(?:torch\.Size\()?[\[(]([\d, ]{0,80})[\])]"
_SHAPES = re.compile(rf"(?:with shape|param of|ckpt:|found shape) {_SHAPE}[^\[\]]{{0,80}}?{_SHAPE}")
_PATH = re.compile(
    r"""(?:\b(?:from|at|in|checkpoint|file|path|directory):? |['"=])"""
    r"""((?:\.{0,2}/|[\w.-]{1,99}/|(?=checkpoint-\d))[^\s'",;()]{1,400})"""
)
_CHECKPOINT = re.compile(r"(?:.*?/)??(?:checkpoint[-_]?|global_step|step[-_]?)\d+(?=/|$)")
_WORLD_SIZES = re.compile(r"(?:world size of|save time was) (\d{1,9}).{0,40}?(?:world size|load time) is (\d{1,9})")
_DATA_FILE = re.compile(r"\.(parquet|arrow|jsonl|csv|tar|gz|txt|log|tfrecord|npy|idx|jpe?g|png|wav)\b")
_WRAPPERS = ("module.", "_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_forward_module.")
_SHARD_NAMES = ("optim_states.pt", "model_states.pt", ".distcp", "-of-0", ".metadata")
_MODEL_FILES = ("/pytorch_model.bin", "/model.safetensors", ".json")
_OPTIMIZERS = ("torch/optim/", "exp_avg", "momentum_buffer")
"""An optimizer from elsewhere is known by the names of its state."""
_LOADERS = ("torch/serialization", "safetensors", "distributed/checkpoint", "load_checkpoint", "load_state_dict")


def find_checkpoint_path(event: Event | None, run: ParsedRun) -> str | None:
    """The checkpoint that the error names, or else the last that the log says was loaded."""
    for found in filter(None, [event, *reversed(run.of_kind(Kind.RESUME, Kind.LOAD, Kind.KEYS_MISSED)[-20:])]):
        paths: list[str] = _PATH.findall(found.text[:3000])
        for path in paths:
            if not re.search(r"-packages/|\.(py|cc|cpp|h)\b", path):
                path = path.rstrip(".:")
                if folder := _CHECKPOINT.match(path):
                    return folder[0]
                return os.path.dirname(path) if _is_shard(path) or path.endswith(_MODEL_FILES) else path
    return None


def _is_shard(path: str) -> bool:
    return any(name in path for name in _SHARD_NAMES)


def with_command(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict:
    path = find_checkpoint_path(event, run)
    if path is None:
        return verdict
    name = os.path.basename(path.rstrip("/")).partition(".")[0] or "checkpoint"
    if verdict.rule is resuming.WORLD_SIZE_CHANGED:
        options = ("--to", "dcp") if verdict.world_size is None else ("--ranks", str(verdict.world_size))
        return replace(verdict, actions=(Action("reshard", (path, f"{name}-resharded"), options),))
    if verdict.rule is resuming.KEY_PREFIX:
        return replace(verdict, actions=(Action("merge", (path, f"{name}-merged")),))
    if verdict.rule is catalogue.SHAPE_MISMATCH:
        return replace(verdict, actions=(Action("inspect", (path,)),))
    return replace(verdict, actions=(Action("repair", (path, f"{name}-repaired")), Action("check", (path,))))


def _dimensions(text: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", text)]


def _shapes(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict:
    """Which side is empty or flat decides: the checkpoint's shape comes first in each wording."""
    pairs = [(_dimensions(saved), _dimensions(live)) for saved, live in _SHAPES.findall(_with_report(event, run))]
    if match := re.search(rf"set a tensor of shape {_SHAPE}.{{0,300}}?which has shape {_SHAPE}", event.text):
        pairs.append((_dimensions(match[1]), _dimensions(match[2])))
    verdict = replace(verdict, evidence=(*verdict.evidence, *(row.line for row in run.saying("| MISMATCH")[:2])))
    if any(live == [0] for _, live in pairs):
        return replace(verdict, rule=distributed.ZERO3_PARAM_NOT_GATHERED)
    if any(len(saved) == 1 and saved[0] > 1 and len(live) > 1 for saved, live in pairs):
        verdict = replace(verdict, rule=catalogue.FLAT_ROOT, message="The file holds FSDP's flat pieces of a matrix.")
    elif any(saved == [0] or (saved == [1] and (len(live) > 1 or math.prod(live) > 16)) for saved, live in pairs):
        is_fsdp = event.passes_through("fsdp") and not event.passes_through("deepspeed")
        verdict = replace(verdict, rule=catalogue.FLAT_ROOT if is_fsdp else catalogue.PLACEHOLDERS)
    else:
        sizes = f": {pairs[0][0]} was saved, and the model has {pairs[0][1]}" if pairs else ""
        verdict = replace(
            verdict,
            message=f"The checkpoint is of another configuration of the model{sizes}.",
            fix="Build the model as it was trained. If tokens were added, resize the embeddings before loading.",
        )
    return with_command(verdict, event, run)


def _with_report(event: Event, run: ParsedRun) -> str:
    """Transformers 5 prints the shapes in a table above an error that has none."""
    return " ".join([event.text, *(row.text for row in run.saying("| MISMATCH")[:50])])


def key_prefix(text: str) -> str | None:
    """The prefix that makes a missing key of an unexpected one, or the other way round."""
    keys = dict.fromkeys(
        re.findall(r"""['"]([\w.]{3,200})['"]|([\w.{}, ]{3,200}?) +\| (?:UNEXP|MISS)""", text[:20_000])
    )
    names: set[str] = {(quoted or row).strip() for quoted, row in keys}
    for name in sorted(names):
        for wrapper in _WRAPPERS:
            if wrapper in name and name.replace(wrapper, "", 1) in names:
                return wrapper
        for dot in re.finditer(r"\.", name):
            if "." in name[dot.end() :] and name[dot.end() :] in names:
                return name[: dot.end()]
    return next((wrapper for wrapper in _WRAPPERS if any(name.startswith(wrapper) for name in names)), None)


def with_prefix(verdict: Verdict, prefix: str) -> Verdict:
    return replace(
        verdict,
        message=f"The checkpoint's names and the model's differ by the prefix `{prefix}`.",
        fix=f"Add or strip `{prefix}` when loading, and save the unwrapped model in future. Do not use `strict=False`.",
    )


def _keys(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    if "_flat_param" in event.text:
        return with_command(replace(verdict, rule=catalogue.FLAT_ROOT), event, run)
    prefix = key_prefix(event.text)
    return with_command(with_prefix(verdict, prefix), event, run) if prefix else None


def _wrapped_key(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    """DCP names only the first key that it lacks."""
    prefix = next((wrapper for wrapper in _WRAPPERS if f".{wrapper}" in event.line.text.replace(" ", ".")), None)
    return with_command(with_prefix(verdict, prefix), event, run) if prefix else None


def _in_optimizer(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    """Lightning runs the forward pass inside the optimizer's step."""
    return verdict if event.stack[-1].is_in(*_OPTIMIZERS, "deepspeed/") else None


def _world_sizes(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict:
    if match := _WORLD_SIZES.search(event.text):
        fix = f"Resume on {match[1]} ranks, or reshard the checkpoint for {match[2]}."
        verdict = replace(
            verdict,
            message=f"It was saved by {match[1]} ranks, and this run has {match[2]}.",
            fix=fix,
            world_size=int(match[2]),
        )
    return with_command(verdict, event, run)


def _absent_file(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    is_part = _is_shard(event.text) or re.search(r"rank_?\d|(?:checkpoint|step)[-_]?\d{1,12}/\w", event.text)
    is_writing = event.passes_through("save", "rename", "rmtree") and not event.passes_through(*_LOADERS[3:])
    if not is_part or is_writing or _DATA_FILE.search(event.line.text):
        return None
    sizes = re.findall(r"world_size_(\d{1,9})", " ".join(found.text for found in [event, *run.of_kind(Kind.LOAD)]))
    if "world_size_" not in event.text:
        return with_command(verdict, event, run)
    if len(set(sizes)) > 1:
        return with_command(replace(verdict, rule=resuming.WORLD_SIZE_CHANGED), event, run)
    return _or_other_ranks(verdict, event, run)


def _or_other_ranks(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict:
    """A rank that the checkpoint never had finds no file either."""
    other = Alternative(resuming.WORLD_SIZE_CHANGED, "`shardmend inspect` says how many ranks saved the checkpoint.")
    return with_command(replace(verdict, alternatives=(other,)), event, run)


def _object_id(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    return verdict if re.search(r"KeyError: \d{10,20}\b", event.text) else None


def _refused_class(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict:
    if not (match := re.search(r"GLOBAL ([\w.]{1,200}) was not", event.text)):
        return verdict
    allow = f"`torch.serialization.add_safe_globals([{match[1]}])`"
    return replace(verdict, fix=f"Upgrade the library that loads it or, if you trust the file, first call {allow}.")


SIGNS = (
    Sign(
        resuming.WORLD_SIZE_CHANGED,
        (
            "checkpoint being loaded used a DP world size",
            "Automatic adjustment of ZeRO's optimizer state partitioning",
            "Error*checkpoint*saved with*world size",
            "Error*world size*does not match*checkpoint",
            "Error*world_size*checkpoint",
            "world size at save time",
        ),
        refine=_world_sizes,
    ),
    Sign(
        catalogue.TRUNCATED,
        (
            "failed finding central directory",
            "PytorchStreamReader failed reading",
            "Error while deserializing header",
            "MetadataIncompleteBuffer",
            "incomplete metadata, file not fully covered",
            "unexpected EOF, expected*more bytes",
            "pickle data was truncated",
            "storage has wrong*size",
            "Invalid magic number; corrupt file",
        ),
        refine=with_command,
    ),
    Sign(
        catalogue.TRUNCATED,
        ("EOFError", "invalid load key", "BadZipFile", "[Errno 22] Invalid argument", "Unsupported operand"),
        places=_LOADERS,
        refine=with_command,
    ),
    Sign(catalogue.TRUNCATED, ("Unable to load weights from pytorch checkpoint",), is_vague=True, refine=with_command),
    Sign(resuming.WEIGHTS_ONLY, ("Weights only load failed", "WeightsUnpickler error"), refine=_refused_class),
    Sign(
        catalogue.SHAPE_MISMATCH,
        (
            "size mismatch for*copying a param",
            "Trying to set a tensor of shape",
            "You set `ignore_mismatched_sizes` to `False`",
        ),
        refine=_shapes,
    ),
    Sign(catalogue.SHAPE_MISMATCH, ("Size mismatch between saved",), refine=with_command),
    Sign(catalogue.SHAPE_MISMATCH, ("| MISMATCH",), explains=("ignore_mismatched_sizes",)),
    Sign(resuming.KEY_PREFIX, ("Missing key(s) in state_dict", "Unexpected key(s) in state_dict"), refine=_keys),
    Sign(resuming.KEY_PREFIX, ("Missing key in checkpoint state_dict",), refine=_wrapped_key),
    Sign(
        resuming.OPTIMIZER_STATE_MISMATCH,
        (
            "loaded state dict has a different number of parameter groups",
            "loaded state dict contains a parameter group that doesn't match",
            "Missing key in checkpoint state_dict: optim",
        ),
    ),
    Sign(resuming.OPTIMIZER_STATE_MISMATCH, ("KeyError: ",), places=("state_dict",), refine=_object_id),
    Sign(
        resuming.OPTIMIZER_STATE_MISMATCH,
        ("KeyError",),
        places=(
            "optim/optimizer.py in state_dict",
            "optim/optimizer.py in <dictcomp>",
            "fsdp/_optim_utils",
            "param_mappings[",
        ),
    ),
    Sign(
        resuming.OPTIMIZER_STATE_MISMATCH,
        ("The size of tensor a*must match", "The expanded size of the tensor", "doesn't match the broadcast shape"),
        places=(*_OPTIMIZERS, "_load_legacy_checkpoint", "_restore_base_optimizer_state", "_rigid_load_state_dict"),
        refine=_in_optimizer,
    ),
    Sign(
        catalogue.MISSING,
        (
            "Expected*optim_states.pt*but found",
            "can't find*optim_states.pt",
            "can't find*model_states.pt",
            "Can't find a valid checkpoint at",
            "No ZeRO files found in",
            "following zero checkpoints paths are missing",
            "does not appear to have a file named*-of-0",
        ),
        refine=with_command,
    ),
    Sign(
        catalogue.MISSING, ("AssertionError", "IndexError"), places=("state_dict_factory.py",), refine=_or_other_ranks
    ),
    Sign(catalogue.MISSING, ("assert len(self.ckpt_list) > 0",), is_vague=True, refine=_or_other_ranks),
    Sign(catalogue.MISSING, ("FileNotFoundError", "No such file or directory"), refine=_absent_file),
)
