"""Shortening a tokenizer's JSON, so that testing whether it parses takes little memory.

Parsed whole, a vocabulary takes about ten times the size of its file.
"""

import codecs
import re

_SPACE = rb"[ \t\r\n]*"
_CHARACTERS = rb'[^"\\\x00-\x1f]*'
_STRING = rb'"%s(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})%s)*"%s' % (_CHARACTERS, _CHARACTERS, _SPACE)
_NUMBER = rb"-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?%s" % _SPACE
_ENTRIES = (
    rb"%s:%s%s" % (_STRING, _SPACE, _NUMBER),  # a token and its id
    rb"\[%s%s,%s(?:%s|%s)\]%s" % (_SPACE, _STRING, _SPACE, _STRING, _NUMBER, _SPACE),  # a merge, or a token's score
    _STRING,  # a merge, as older releases write it
)
_RUNS = [rb"((?:%s,%s){2})(?:%s,%s){1,64}" % (entry, _SPACE, entry, _SPACE) for entry in _ENTRIES]
_ANY_STRING = rb'("[^"\\]*(?:\\.[^"\\]*)*"?)'
"""Matching the other strings too keeps a run from starting inside one."""
_RUN_OR_STRING = b"|".join([*_RUNS, _ANY_STRING])
_CHUNK_BYTES = 1 << 20


def outline(data: bytes) -> str:
    """Return the text with each run of well-formed vocabulary entries cut to its first two.

    The result is valid JSON exactly if the data is, and has the same line numbers. Raises `UnicodeDecodeError` if the
    data is not UTF-8.
    """
    decoder = codecs.getincrementaldecoder("utf-8")()
    for start in range(0, len(data), _CHUNK_BYTES):
        decoder.decode(data[start : start + _CHUNK_BYTES])
    return re.sub(_RUN_OR_STRING, _kept_part, data, flags=re.DOTALL).decode()


def _kept_part(match: re.Match[bytes]) -> bytes:
    kept = match[match.lastindex or 0]
    return kept + b"\n" * match[0].count(b"\n", len(kept))
