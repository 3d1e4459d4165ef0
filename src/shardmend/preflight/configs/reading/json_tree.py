"""JSON, read by the Hjson parser that DeepSpeed uses, and judged again by the strict one that Accelerate uses."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from hjson import HjsonDecodeError, HjsonDecoder, decoder

from shardmend.findings import configs as rules
from shardmend.preflight.configs.reading.source import BOM, Edit, Issue, ParseError, SourceFile, too_complex
from shardmend.preflight.configs.reading.tree import MAX_DEPTH, MAX_NODES, Node, repeated_keys

_TEXT = r""""(?:[^"\\\n]|\\.)*"?|'[^'\n]*'|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)"""
_PYTHON_LITERAL = re.compile(_TEXT + r"|[:,\[]\s*(True|False|None)(?=[ \t]*(?:[,\]}#/\r\n]|\Z))", re.DOTALL)
_LAST_COMMA = re.compile(_TEXT + r"|(,)(?=\s*[\]}])", re.DOTALL)
_LINE_END = re.compile(r"[ \t]*(?:[\r\n]|\Z)")
# Each has the length of its replacement, so offsets hold in the corrected text.
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}

Scan = Callable[[str, int], tuple[Any, int]]


class _Block(list[tuple[str, Any, int, int, int]]):
    """Of each entry: the key, the value, and the offsets of the key and of the value's start and end."""


def _scan_block(state: tuple[str, int], encoding: str, strict: bool, scan: Scan, *rest: Any) -> tuple[_Block, int]:
    """Hjson's own routine for an object, with a scanner that notes the offsets."""
    cursor = state[1]
    offsets = []

    def noting(text: str, start: int) -> tuple[Any, int]:
        nonlocal cursor
        char, key_start = decoder.getNext(text, cursor)
        if char == ",":
            key_start = decoder.getNext(text, key_start + 1)[1]
        value, cursor = scan(text, start)
        offsets.append((key_start, start, start + len(text[start:cursor].rstrip())))
        return value, cursor

    pairs, end = decoder.JSONObject(state, encoding, strict, noting, *rest)
    return _Block((key, value, *where) for (key, value), where in zip(pairs, offsets, strict=True)), end


def _decode(source: SourceFile, text: str) -> object:
    parser = HjsonDecoder(object_pairs_hook=list)
    parser.parse_object = _scan_block
    parser.scan_once, parser.scan_object_once = decoder.make_scanner(parser)
    try:
        return parser.decode(text)
    except RecursionError:
        raise too_complex(source.path, "it nests too deeply") from None
    except HjsonDecodeError as error:
        offset = min(error.pos, len(text.rstrip()))
        cause = "it ends before all brackets are closed" if offset == len(text.rstrip()) else error.msg
        cause = cause.replace("%r", repr(text[offset : offset + 1]))
    except (IndexError, OverflowError, ValueError):
        offset, cause = len(text.rstrip()), "a comment or a string is never closed, or a number is too large"
    raise ParseError(source, rules.JSON_SYNTAX, source.line_at(offset), f"The file is not JSON: {cause}.")


def _tree(source: SourceFile, path: tuple[str, ...], block: _Block, *, strict: bool) -> list[Node]:
    if len(path) > MAX_DEPTH:
        raise too_complex(source.path, "it nests too deeply")
    nodes = []
    for key, value, key_start, start, end in block:
        node = Node(source, (*path, key), source.line_at(key_start), span=(start, end))
        if isinstance(value, _Block):
            node.entries = _tree(source, node.path, value, strict=strict)
        else:
            node.value = value
            if strict and not isinstance(value, list):
                with contextlib.suppress(ValueError):  # 1e3 is an int in Hjson and a float in JSON
                    node.value = json.loads(source.text[start:end])
        nodes.append(node)
    return nodes


def _python_literals(source: SourceFile, *, strict: bool) -> list[Edit]:
    """DeepSpeed reads one that ends its line as the text "True", which may then pass for a boolean."""
    return [
        Edit(*match.span(1), _JSON_WORDS[match[1]])
        for match in _PYTHON_LITERAL.finditer(source.text)
        if match[1] and (strict or not _LINE_END.match(source.text, match.end()))
    ]


def _not_strict(source: SourceFile, text: str) -> Iterator[Issue]:
    outcome = "The Trainer and Accelerate raise JSONDecodeError."
    if text.startswith(BOM):
        message = f"The file starts with a byte order mark. {outcome}"
        yield source.issue(rules.JSON_NOT_STRICT, 1, message, edits=[Edit(0, 1, "")])
    commas = [match.start(1) for match in _LAST_COMMA.finditer(text) if match[1]]
    for offset in commas:
        message = f"A comma stands before a closing bracket. {outcome}"
        edit = Edit(offset, offset + 1, "")
        yield source.issue(rules.JSON_NOT_STRICT, source.line_at(offset), message, "Delete it.", edits=[edit])
    text = _LAST_COMMA.sub(lambda match: " " if match[1] else match[0], text).replace(BOM, " ", 1)
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        before, rest = len(text[: error.pos].rstrip()), text[error.pos :]
        if rest.startswith(("/", "#")):
            fix = "Delete the comments."
            yield source.issue(rules.JSON_NOT_STRICT, source.line_at(error.pos), f"This is a comment. {outcome}", fix)
        elif "','" in error.msg and rest.startswith('"') and "\n" in text[before : error.pos]:
            message, edit = f"The comma at the end is missing. {outcome}", Edit(before, before, ",")
            yield source.issue(rules.JSON_NOT_STRICT, source.line_at(before), message, "Add it.", edits=[edit])
        else:
            message = f"This is not plain JSON: {error.msg}. {outcome}"
            yield source.issue(rules.JSON_NOT_STRICT, source.line_at(error.pos), message)


def parse_json(source: SourceFile, *, strict: bool) -> tuple[Node, list[Issue]]:
    """The tree, and the faults of syntax that the route's parser would raise. The tree is as if they were mended."""
    if source.text.count(":") > MAX_NODES or re.search(r"[:,\[]\s*-?\d{31}", source.text):
        raise too_complex(source.path, f"it has more than {MAX_NODES:,} keys, or a number that is too large")
    issues, characters = source.encoding_issues(rules.JSON_SYNTAX), list(source.text)
    for edit in _python_literals(source, strict=strict):
        outcome = "reading it raises JSONDecodeError" if strict else "DeepSpeed takes the rest of the line as text"
        message = f"{source.text[edit.start : edit.end]} is Python, not JSON: {outcome}."
        line = source.line_at(edit.start)
        issues.append(source.issue(rules.JSON_PYTHON_LITERAL, line, message, f"Write {edit.text}.", edits=[edit]))
        characters[edit.start : edit.end] = edit.text
    text = "".join(characters)
    block = _decode(source, text)
    if not isinstance(block, _Block):
        return Node(source, (), 1, block), issues
    root = Node(source, (), 1, entries=_tree(source, (), block, strict=strict))
    if strict:
        issues += [*_not_strict(source, text), *repeated_keys(root, rules.DUPLICATE_KEY, "Only this one counts.")]
    else:
        issues += repeated_keys(root, rules.DUPLICATE_KEY_REFUSED, "DeepSpeed refuses a repeated key.")
    return root, issues
