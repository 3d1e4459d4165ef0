"""Values as Accelerate takes them: most go through `str()` into an environment variable, and are parsed again."""

from collections.abc import Collection, Iterator

from shardmend.findings import configs as rules
from shardmend.preflight.configs.deepspeed.job import as_boolean
from shardmend.preflight.configs.deepspeed.structure import as_real
from shardmend.preflight.configs.kinds import is_json
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node, nearest

_SYNONYMS = {"bfloat16": "bf16", "float16": "fp16", "fp32": "no", "float32": "no", "none": "no", "false": "no"}


def bad(node: Node, wanted: str, fix: str | None = None, *, becomes: str | None = None) -> Issue:
    reading = "YAML reads it as" if isinstance(node.value, bool) else "it is"
    message = f"{node.name} must be {wanted}, and {reading} {node.shown}. The launch fails."
    return node.issue(rules.ACCEL_BAD_VALUE, message, fix, becomes=becomes)


def as_text(node: Node, word: str) -> str:
    """A word of ours, as this file has to spell it for it to be read as text."""
    if is_json(node.source):
        return f'"{word}"'
    return word if word[0].isalpha() and word.lower() != "no" else f"'{word}'"


def check_choice(node: Node, choices: Collection[str], *, any_case: bool = True) -> Iterator[Issue]:
    by_lower = {choice.lower(): choice for choice in choices}
    word = "" if node.is_block else str(node.value).lower()
    if node.is_unset or node.value in list(choices) or (any_case and isinstance(node.value, str) and word in by_lower):
        return
    wanted = "one of " + ", ".join(choices)
    if meant := by_lower.get(word) or by_lower.get(_SYNONYMS.get(word, "")):
        yield bad(node, wanted, becomes=as_text(node, meant))
    else:
        close = nearest(word, choices)
        yield bad(node, wanted, f"Did you mean {close}?" if close else None)


def whole(node: Node) -> int | None:
    text = str(node.value).strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None


def check_count(node: Node, least: int = 1, *, quoted: bool = True) -> Iterator[Issue]:
    """`quoted` says whether the number may be text."""
    count = whole(node)
    if node.is_unset or (count is not None and count >= least and (quoted or node.number is not None)):
        return
    number = None if isinstance(node.value, bool) else as_real(node.value)
    becomes = str(int(number)) if number is not None and number.is_integer() and number >= least else None
    yield bad(node, f"a whole number of at least {least}, in plain digits", becomes=becomes)


def check_boolean(node: Node) -> Iterator[Issue]:
    if node and as_boolean(str(node.value)) is None:
        yield bad(node, "true or false")


def ignored_key(node: Node, known: Collection[str], outcome: str = "", fix: str | None = None) -> Issue:
    meant = nearest(node.key, known)
    message = f"Accelerate does not know {node.name}, and ignores it without a word.{outcome}"
    return node.issue(rules.ACCEL_NESTED_KEY_IGNORED, message, fix or (f"Did you mean {meant}?" if meant else None))
