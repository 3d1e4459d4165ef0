"""The stored format of a seal: copies of an index, which has a hash of every block of every file, and parity files."""

import json
import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import xxhash

from shardmend.findings.errors import DamagedFileError, ShardmendError, UnreadableError
from shardmend.storage.base import Storage, is_safe_relative_path, join
from shardmend.storage.text import read_json

SCHEMA = 1
MAX_PARITY = 64
MAX_BLOCK_BYTES = 1 << 20
_MIN_BLOCK_BYTES = 4096
_HASH_DIGITS = 16
_CRC_DIGITS = 8


@dataclass(frozen=True)
class SealedFile:
    """The size and the block hashes that a file had when it was sealed."""

    size_bytes: int
    hashes: str
    """XXH3-64 of each block, in hexadecimal."""
    crcs: str = ""
    """CRC-32 of each block. It only serves to locate a flipped bit, which the hash then confirms."""

    @property
    def blocks(self) -> int:
        """The number of blocks."""
        return len(self.hashes) // _HASH_DIGITS

    def hash_of(self, block: int) -> str:
        """Return a block's hash, or "" for a block beyond the end."""
        return self.hashes[block * _HASH_DIGITS : (block + 1) * _HASH_DIGITS]

    def crc_of(self, block: int) -> int:
        """Return a block's CRC-32, or 0 if none is stored."""
        return int(self.crcs[block * _CRC_DIGITS : (block + 1) * _CRC_DIGITS] or "0", 16)


@dataclass(frozen=True)
class Seal:
    """The contents of a seal's index."""

    block_bytes: int
    files: dict[str, SealedFile]
    """The files in the order of the parity's stripes, by their paths relative to the parent of the seal's folder."""
    parity: list[SealedFile]
    accepted: tuple[str, ...] = ()
    """The ids of the heuristic findings that were overruled to seal these files."""

    @cached_property
    def text(self) -> bytes:
        """The index as it is stored, with a hash of its own."""
        body: dict[str, object] = {
            "schema": SCHEMA,
            "block_bytes": self.block_bytes,
            "files": {name: [file.size_bytes, file.hashes, file.crcs] for name, file in self.files.items()},
            "parity": [[file.size_bytes, file.hashes, file.crcs] for file in self.parity],
        }
        if self.accepted:
            body["accepted"] = list(self.accepted)
        return json.dumps(body | {"hash": block_hash(json.dumps(body).encode())}).encode() + b"\n"


def block_hash(data: bytes | memoryview) -> str:
    """Return the XXH3-64 of the data, in hexadecimal."""
    return xxhash.xxh3_64(data).hexdigest()


def block_bytes_for(largest_bytes: int) -> int:
    """Return the block size for a seal. It is small enough that one bad byte costs little of even a small file."""
    return max(_MIN_BLOCK_BYTES, min(MAX_BLOCK_BYTES, 1 << max(largest_bytes.bit_length() - 7, 0)))


def index_names(parity: int) -> list[str]:
    """Return the file names of the index's copies. There are `parity` + 1, so that one survives any loss."""
    return [f"seal-{number}.json" for number in range(parity + 1)]


def parity_names(parity: int) -> list[str]:
    """Return the names of the parity files."""
    return [f"parity-{number}" for number in range(1, parity + 1)]


def read_seal(storage: Storage, folder: str) -> Seal | None:
    """Return the seal that most intact copies of the index hold, or None if there is no such copy.

    A copy may be left from an earlier seal, so the parity breaks a tie.
    """
    entries = storage.listing(folder)
    votes: Counter[bytes] = Counter()
    seals = {}
    for name in (name for name in index_names(MAX_PARITY) if name in entries):
        if seal := _read_index(storage, join(folder, name)):
            seals[seal.text] = seal
            votes[seal.text] += 1

    def fits_parity(seal: Seal) -> bool:
        size_bytes = min(seal.block_bytes, entries["parity-1"].size_bytes) if "parity-1" in entries else 0
        first = storage.read(join(folder, "parity-1"), 0, size_bytes) if size_bytes and len(seals) > 1 else b""
        return bool(seal.parity) and block_hash(first) == seal.parity[0].hash_of(0)

    return max(seals.values(), key=lambda seal: (votes[seal.text], fits_parity(seal)), default=None)


def _read_index(storage: Storage, path: str) -> Seal | None:
    try:
        body = read_json(storage, path)
    except DamagedFileError:
        return None
    if body.pop("hash", None) != block_hash(json.dumps(body).encode()):
        return None
    if body.get("schema") != SCHEMA:
        raise UnreadableError(f"{path} is a seal from a later release of shardmend.", "Upgrade shardmend.")
    try:
        return _parse_index(body)
    except (KeyError, TypeError, ValueError):
        raise ShardmendError(f"{path} is refused: it is not a valid seal.") from None


def _parse_index(body: dict[str, object]) -> Seal:
    block_bytes, files, parity = body["block_bytes"], body["files"], body["parity"]
    if not (isinstance(block_bytes, int) and isinstance(files, dict) and isinstance(parity, list)):
        raise TypeError
    if not _MIN_BLOCK_BYTES <= block_bytes <= MAX_BLOCK_BYTES or block_bytes % 64 or len(parity) > MAX_PARITY:
        raise ValueError
    accepted = body.get("accepted", [])
    if not isinstance(accepted, list) or not all(isinstance(finding_id, str) for finding_id in accepted):
        raise TypeError
    sealed_files = {name: SealedFile(*entry) for name, entry in files.items()}
    seal = Seal(block_bytes, sealed_files, [SealedFile(*entry) for entry in parity], tuple(accepted))
    for file in [*seal.files.values(), *seal.parity]:
        if type(file.size_bytes) is not int or -(-file.size_bytes // block_bytes) != file.blocks:
            raise ValueError
        bytes.fromhex(file.hashes + file.crcs)
    longest = max((file.blocks for file in seal.files.values()), default=0)
    if any(file.blocks != longest for file in seal.parity):
        raise ValueError
    if not all(is_safe_relative_path(name) and name == os.path.normpath(name) != "." for name in seal.files):
        raise ValueError
    return seal
