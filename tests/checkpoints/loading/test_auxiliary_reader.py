"""A shortened tokenizer has to parse exactly if the whole one does."""

import json
import random

import pytest

from shardmend.checkpoints.loading.auxiliary_reader import shorten_vocabulary

TOKENS = ["a", '"', "\\", "é", "\n", '["x", "y"],', '"k": 1,', "😀"]
TOKENIZER = {
    "added": [{"id": 1, "content": "<s>", "special": True}],
    "vocab": {f"{token}{number}": number for number, token in enumerate(TOKENS)},
    "merges": [[token, token] for token in TOKENS],
    "old merges": TOKENS,
    "scores": [[token, -1.5e-7] for token in TOKENS],
}


def outcome(decode, data):
    try:
        json.loads(decode(data))
    except UnicodeDecodeError:
        return "not UTF-8"
    except json.JSONDecodeError as error:
        return f"invalid in line {error.lineno}"
    return "valid"


@pytest.mark.parametrize("options", [{}, {"indent": 1, "ensure_ascii": False}], ids=["one line", "indented"])
def test_a_changed_or_missing_byte_gives_the_outcome_of_json_loads(options):
    data, rng = json.dumps(TOKENIZER, **options).encode(), random.Random(0)
    for offset in range(len(data)):
        for new in [b"", *(bytes([byte]) for byte in rng.sample(list(b'"\\,:[]{}0 \n\0\xff'), 4))]:
            changed = data[:offset] + new + data[offset + 1 :]
            assert outcome(shorten_vocabulary, changed) == outcome(bytes.decode, changed), changed
        assert outcome(shorten_vocabulary, data[:offset]) == outcome(bytes.decode, data[:offset]), offset


def test_a_vocabulary_is_shortened():
    data = json.dumps({key: value * 1000 for key, value in TOKENIZER.items() if key in ("merges", "scores")}).encode()
    assert len(shorten_vocabulary(data)) < len(data) / 20
