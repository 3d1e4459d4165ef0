"""The part of `diff` that is not weights: config, generation config, tokenizer and chat template."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardmend.architectures.ties import ties_embeddings
from shardmend.checkpoints import companions
from shardmend.checkpoints.assemble import Assembled
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding
from shardmend.findings.words import clipped, some
from shardmend.formats.part import list_folder

# These say how or where a model was saved, not what it is.
_INCIDENTAL = frozenset(
    {"transformers_version", "dtype", "torch_dtype", "_name_or_path", "name_or_path", "use_cache", "architectures"}
    | {"_from_model_config", "_commit_hash", "is_local", "local_files_only", "chat_template", "tokenizer_file"}
    | {"truncation", "padding", "_attn_implementation_autoset"}
)


def compare_companions(first: Assembled, second: Assembled) -> Iterator[Finding]:
    a, b = _companions_of(first), _companions_of(second)
    for kind in dict.fromkeys([*a, *b]):
        if kind not in a or kind not in b:
            lacking = (second if kind in a else first).located.path
            yield catalogue.UNCHECKED(f"It has no {kind}, so that was not compared.", lacking)
        elif changes := list(_changes(a[kind], b[kind], "", 0)):
            yield catalogue.DIFFERENT(f"The {kind} differs: {some(changes)}.", second.located.path)


def _companions_of(source: Assembled) -> dict[str, object]:
    folders = [list_folder(source.storage, path) for path in companions.side_folders(source.storage, source.located)]
    parsed = {name: _parsed(name, data) for name, data in companions.collect(folders, None, "", []).items()}
    templates = {name: text for name, text in parsed.items() if "chat_template" in name}
    settings = parsed.get("tokenizer_config.json")
    # Transformers has kept the template in three places over time.
    legacy = [
        held.get("chat_template")
        for held in (templates.pop("chat_template.json", None), settings)
        if isinstance(held, dict)
    ]
    main = next(filter(None, [templates.pop("chat_template.jinja", None), *legacy]), None)
    found = {
        "config": source.config and {**source.config, "tie_word_embeddings": ties_embeddings(source.config)},
        "generation config": parsed.get("generation_config.json"),
        "tokenizer": {name: value for name, value in parsed.items() if companions.has_tokenizer([name])},
        "chat template": {"the template": main, **templates} if main else templates,
    }
    return {kind: value for kind, value in found.items() if value}


def _parsed(name: str, data: bytes) -> Any:
    try:
        return json.loads(data) if name.endswith(".json") else data.decode().replace("\r\n", "\n")
    except (ValueError, RecursionError):
        return data


def _changes(a: object, b: object, where: str, depth: int) -> Iterator[str]:
    """A setting that only one side states is left to its default there, and releases differ in which they write."""
    if (
        isinstance(a, Mapping)
        and isinstance(b, Mapping)
        and depth < 8
        and not where.endswith(("vocab", "vocab.json", "added_tokens.json", "added_tokens_decoder"))
    ):
        for key in a:
            if key in b and key not in _INCIDENTAL:
                yield from _changes(a[key], b[key], f"{where} {key}".lstrip(), depth + 1)
    elif a != b:
        short = all(not isinstance(value, (dict, list, bytes)) and len(str(value)) < 40 for value in (a, b))
        yield f"{clipped(where)} is {a!r} against {b!r}" if short else clipped(where)
