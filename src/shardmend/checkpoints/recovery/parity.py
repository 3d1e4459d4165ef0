"""Erasure coding across files.

Stripe i is block i of every file that is long enough to have one, padded with zeros to the longest. Each
stripe has K blocks of parity, so any K files may be lost: XOR for one, Reed-Solomon for more. Both work byte
position by byte position, in groups of 64, so a stripe can be coded a slice at a time.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType

import numpy as np

from shardmend.findings.errors import ShardmendError

SLICES_BYTES = 8 << 20
"""Reed-Solomon needs a slice of every file at once. Together they take this much."""
_GROUP_BYTES = 64


def padded_size(size_bytes: int) -> int:
    """Round a size up to whole groups of 64 bytes."""
    return -(-size_bytes // _GROUP_BYTES) * _GROUP_BYTES


def split_stripe(stripe_bytes: int, members: int, parity: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the length of each slice of a stripe that has `members` blocks of data."""
    step = stripe_bytes if parity < 2 else padded_size(max(SLICES_BYTES // (members + parity), 1))
    return ((start, min(step, stripe_bytes - start)) for start in range(0, stripe_bytes, step))


def _reed_solomon() -> ModuleType:
    try:
        import reed_solomon_leopard
    except ImportError:
        raise ShardmendError(
            "A parity of more than 1 needs the package reed-solomon-leopard.",
            "Run: pip install reed-solomon-leopard. From Python 3.13 on, that needs a Rust compiler.",
        ) from None
    module: ModuleType = reed_solomon_leopard
    return module


def _xor(shards: Iterable[bytes | memoryview], size_bytes: int) -> bytes:
    total = np.zeros(size_bytes, np.uint8)
    for shard in shards:
        np.bitwise_xor(total[: len(shard)], np.frombuffer(shard, np.uint8), out=total[: len(shard)])
    return total.tobytes()


def encode(shards: Iterable[bytes | memoryview], size_bytes: int, parity: int) -> Sequence[bytes]:
    """Return the parity shards. A data shard may be shorter than `size_bytes`, and may share a buffer with the next."""
    if parity == 1:
        return [_xor(shards, size_bytes)]
    return list(_reed_solomon().encode([bytes(shard).ljust(size_bytes, b"\0") for shard in shards], parity))


def decode(
    shards: Iterable[tuple[int, bytes]], parities: Mapping[int, bytes], missing: int, members: int, parity: int
) -> bytes:
    """Return the data shard at position `missing`, from the intact shards and parities, each with its position."""
    size_bytes = len(next(iter(parities.values())))
    if parity == 1:
        return _xor([_xor((shard for _, shard in shards), size_bytes), parities[0]], size_bytes)
    known = {index: shard.ljust(size_bytes, b"\0") for index, shard in shards}
    return bytes(_reed_solomon().decode(members, parity, known, dict(parities))[missing])
