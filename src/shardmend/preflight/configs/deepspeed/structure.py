"""Each key and value against the table: unknown, misplaced and removed keys, wrong types, and "auto"."""

import math
import re
from collections.abc import Iterator, Mapping

from shardmend.findings import configs as rules
from shardmend.findings.shared_causes import AUTO_UNRESOLVED
from shardmend.frameworks.releases import format_version
from shardmend.preflight.configs.deepspeed import keys
from shardmend.preflight.configs.deepspeed.job import Job, as_boolean, as_whole
from shardmend.preflight.configs.deepspeed.keys import Key
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import COMPUTED, Node, nearest

_PYDANTIC_2 = (0, 15, 0)
"""Before it, a fraction was cut to a whole number without an error."""
_COMMENT = re.compile(r"[_/#$].*|comments?\d*|description|notes?", re.DOTALL)
_DEFAULTS = {"stage": "stage 0, with nothing sharded", "enabled": "false", "device": "no offload"}
_PARAMETER_HOMES = {
    **dict.fromkeys(
        ("lr", "betas", "eps", "weight_decay", "momentum", "torch_adam", "adam_w_mode"), "optimizer.params"
    ),
    **dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "warmup_type"), "scheduler.params"),
    **dict.fromkeys(("total_num_steps", "warmup_min_ratio", "cos_min_ratio"), "scheduler.params"),
}


def _homes() -> dict[str, str]:
    """The block that each key belongs in, where only one has it."""
    found: dict[str, set[str]] = {name: {"the top level"} for name in keys.TOP}
    for block in ("zero_optimization", "fp16", "activation_checkpointing", "checkpoint", "data_types"):
        for name, key in (keys.TOP[block].keys or {}).items():
            found.setdefault(name, set()).add(block)
            for inner in key.keys or () if name == "offload_optimizer" else ():
                found.setdefault(inner, set()).add(f"{block}.{name}")
    return {name: homes.pop() for name, homes in found.items() if len(homes) == 1 and name != "enabled"}


_HOMES = _homes() | _PARAMETER_HOMES


def check_structure(job: Job) -> Iterator[Issue]:
    yield from _block(job, job.config, keys.TOP, validated=False)
    if job.route != "raw":
        yield from _unfilled(job)


def _block(job: Job, block: Node, table: Mapping[str, Key], *, validated: bool) -> Iterator[Issue]:
    for node in block:
        key = table.get(node.key)
        if node.value == "auto" and validated and job.route == "raw":
            default = _DEFAULTS.get(node.key, "the default")
            yield node.issue(rules.AUTO_DROPPED, f'{node.name} is "auto". DeepSpeed drops it and takes {default}.')
        elif key is None or key.since > job.version:
            if validated or not _COMMENT.fullmatch(node.key):
                yield _unknown(job, node, table, validated=validated)
        elif key.removed <= job.version:
            yield node.issue(
                rules.REMOVED_KEY, f"{node.name} is refused since DeepSpeed {format_version(key.removed)}."
            )
        elif node.is_block and key.keys is not None:
            yield from _block(job, node, key.keys, validated=key.validated <= job.version)
        elif issue := _value(job, node, key, validated=validated):
            yield issue


def _unknown(job: Job, node: Node, table: Mapping[str, Key], *, validated: bool) -> Issue:
    rule = rules.UNKNOWN_KEY_REFUSED if validated else rules.UNKNOWN_KEY_IGNORED
    outcome = "refuses it" if validated else "ignores it without a word"
    if node.key in table:
        message = f"{node.name} came with DeepSpeed {format_version(table[node.key].since)}. This release {outcome}."
        return node.issue(rule, message, "Delete it, or upgrade DeepSpeed.")
    home = _HOMES.get(node.key)
    if node.path[0] in ("optimizer", "scheduler") and home is None and node.key not in keys.OTHER_NAMES:
        home = None if nearest(node.key, table) else f"{node.path[0]}.params"
    if home:
        place = f"{'at' if home == 'the top level' else 'in'} {home}"
        message = f"{node.name} belongs {place}. Here DeepSpeed {outcome}."
        return node.issue(rule if validated else rules.MISPLACED_KEY, message, f"Move it to {home}.")
    current = [name for name, key in table.items() if key.since <= job.version < key.removed]
    meant = keys.OTHER_NAMES.get(node.key) or nearest(node.key, current)
    where = "" if meant in current else f", in {_HOMES.get(meant or '', 'its block')}"
    fix = f"Did you mean {meant}{where}?" if meant else None
    cost = " The run is at stage 0." if meant == "zero_optimization" and not job.zero else ""
    return node.issue(rule, f"{node.name} is not a key of DeepSpeed's, which {outcome}.{cost}", fix)


def _value(job: Job, node: Node, key: Key, *, validated: bool) -> Issue | None:
    if node.value is COMPUTED or (node.value == "auto" and job.route != "raw"):
        return None
    if node.name == "steps_per_print" and job.route != "raw":  # Accelerate overwrites it
        return None
    if node.name == "steps_per_print" and node.number == 0:
        return _bad(node, "above 0", "To print nothing, delete it.")
    if node.name == "gradient_clipping" and node.is_unset:
        return _bad(node, "a number", "For no clipping, write 0.")
    if node.is_unset and (key.nullable or (key.kind != "block" and not validated)):
        return None
    if key.kind == "block":
        return _not_a_block(job, node)
    if key.kind == "switch" or (key.kind == "boolean" and not validated):
        return _switch(node)
    if key.kind in ("count", "number") or (key.kind in ("whole", "real") and not validated):
        return _plain_number(node, key)
    if key.kind == "boolean":
        return _boolean(job, node)
    if key.kind in ("whole", "real"):
        return _converted_number(job, node, key)
    word = node.value.lower() if key.kind == "any" and isinstance(node.value, str) else node.value
    if key.choices and word not in key.choices:
        meant = nearest(str(node.value), key.choices)
        return _bad(node, "one of " + ", ".join(key.choices), f'Did you mean "{meant}"?' if meant else None)
    return _bad(node, "text") if key.kind == "text" and not isinstance(node.value, str) else None


def _bad(node: Node, wanted: str, fix: str | None = None, *, becomes: str | None = None) -> Issue:
    message = f"{node.name} is {node.shown}, and the launch fails unless it is {wanted}."
    return node.issue(rules.BAD_VALUE, message, fix, becomes=becomes)


def _not_a_block(job: Job, node: Node) -> Issue | None:
    is_switch = isinstance(node.value, bool)
    if node.is_block or (node is job.zero and is_switch and job.route == "raw"):
        return None
    if is_switch and node.key in ("fp16", "bf16", "bfloat16"):
        return _bad(node, "a block", becomes=f'{{"enabled": {node.shown}}}')
    return _bad(node, "a block")


def _spelled(value: bool) -> str:
    return "true" if value else "false"


def _switch(node: Node) -> Issue | None:
    if not isinstance(node.value, str):
        return None
    meant = as_boolean(node.value)
    becomes = None if meant is None else _spelled(meant)
    if node.name in ("wall_clock_breakdown", "flops_profiler.enabled"):  # DeepSpeed joins these two with `|`
        return _bad(node, "true or false, without quotes", becomes=becomes)
    if meant or not node.value:
        return None
    return node.issue(
        rules.STRING_BOOLEAN, f"{node.name} is the text {node.shown}, which counts as true.", becomes=becomes
    )


def _boolean(job: Job, node: Node) -> Issue | None:
    meant = as_boolean(node.value)
    if meant is None:
        return _bad(node, "true or false")
    if job.route == "trainer" and isinstance(node.value, str) and node.name in ("fp16.enabled", "bf16.enabled"):
        return _bad(node, "true or false without quotes, like the Trainer's own flag", becomes=_spelled(meant))
    return None


def as_real(value: object) -> float | None:
    try:
        number = float(value) if isinstance(value, str | int | float) else math.nan
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def unquoted(node: Node) -> str | None:
    """The number that a text stands for, as it should be written."""
    number = as_real(node.value) if isinstance(node.value, str) else None
    return None if number is None else str(int(number)) if number.is_integer() else repr(number)


def raw_auto(node: Node) -> Issue:
    message = f'{node.name} is "auto", which only the Trainer or Accelerate fill in. DeepSpeed raises TypeError.'
    return node.issue(AUTO_UNRESOLVED, message, "Write the value, or lint with --trainer hf if the Trainer reads this.")


def _plain_number(node: Node, key: Key) -> Issue | None:
    if node.value == "auto":
        return raw_auto(node)
    if node.number is None:
        return _bad(node, "a number", becomes=unquoted(node))
    if key.kind == "count" and (as_whole(node.value) or 0) < 1:
        return _bad(node, "a whole number above 0")
    return None


def _converted_number(job: Job, node: Node, key: Key) -> Issue | None:
    number = as_whole(node.value) if key.kind == "whole" else as_real(node.value)
    if number is None and key.kind == "whole" and node.number is not None and math.isfinite(node.number):
        if job.version < _PYDANTIC_2:
            return None
        # Of a size, the fraction cannot matter. Of a stage or a loss scale it shows that something else was meant.
        return _bad(node, "a whole number", becomes=str(int(node.number)) if node.number > 1000 else None)
    if number is None:
        return _bad(node, "a whole number" if key.kind == "whole" else "a number", becomes=unquoted(node))
    if key.least is not None and not key.least <= number <= (math.inf if key.most is None else key.most):
        return _bad(node, f"at least {key.least}" if key.most is None else f"from {key.least} to {key.most}")
    return None


def _unfilled(job: Job) -> Iterator[Issue]:
    """Accelerate visits every key at every depth, and raises at an "auto" that it has no value for."""
    filled = keys.FILLED_BY_TRAINER if job.route == "trainer" else keys.FILLED_BY_ACCELERATE
    if job.route == "accelerate" and job.config["train_micro_batch_size_per_gpu"].is_unset:
        filled -= {"train_batch_size"}
    for node in job.config.walk():
        if node.value == "auto" and node.name not in (*filled, "steps_per_print"):
            who = "the Trainer" if job.route == "trainer" else "Accelerate"
            message = f'{node.name} is "auto", which {who} does not fill in here: "not found in kwargs".'
            yield node.issue(AUTO_UNRESOLVED, message, "Write the value, or delete the key.")
