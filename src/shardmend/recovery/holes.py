"""Zeroed stretches in files that have no checksum.

Zeros are healthy as whole rows and whole tensors, and scattered through a pruned one. A stretch that starts or
ends in the middle of a row of ordinary values, on a disk sector's edge, is a write that never arrived.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from shardmend.findings import catalogue
from shardmend.findings.words import byte_size, some
from shardmend.recovery.damage import Damage
from shardmend.recovery.records import arrays_of
from shardmend.storage.base import Storage
from shardmend.tensors.description import Tensor
from shardmend.tensors.pieces import Array
from shardmend.transfer.plan import CHUNK_BYTES
from shardmend.transfer.values import MIN_HOLE_BYTES, UNSIGNED

_SECTOR_BYTES = 512
_DENSE_ELEMENTS = 64
"""This many values beside an edge must have no zero among them."""
_MOST_RUNS = 64


def find_holes(storage: Storage, suspects: Mapping[Array, str], tensors: Mapping[str, Tensor], damage: Damage) -> None:
    """`suspects` are the arrays, with their tensors' names, in which a pass saw a stretch of zeros."""
    edges: dict[tuple[str, int, int], str] = {}
    for array, name in suspects.items():
        if len(array.shape) > 1 and array.strides is None and not damage.is_verified(array.record):
            for start, stop in _odd_runs(storage, array):
                file = array.record.file
                edges[file, _extend(storage, file, start, -1), _extend(storage, file, stop, 1)] = name
    for (file, start, stop), name in edges.items():
        entry = storage.stat(file)
        at_end = entry is not None and stop == entry.size_bytes
        # The values beside a hole may happen to end or begin with a zero byte.
        certain = -start % _SECTOR_BYTES < 4 and (stop % _SECTOR_BYTES < 4 or at_end)
        names = [name]
        if certain:
            damage.condemn(file, start, stop - start)
            names = list(
                {n: None for n, array in arrays_of(tensors) if array.record.file == file and damage.touches(array)}
            )
        message = f"{byte_size(stop - start)} from byte {start:,} are all zeros, in the middle of {some(names)}."
        damage.findings.append(catalogue.HOLE(message, file, tensors=names, severity="error" if certain else "warning"))


def _odd_runs(storage: Storage, array: Array) -> Iterator[tuple[int, int]]:
    """The byte ranges of zeros in an array that have an edge inside a row, beside values with no zeros."""
    itemsize, row = array.dtype.itemsize, array.shape[-1]
    step, margin = CHUNK_BYTES // itemsize, MIN_HOLE_BYTES // itemsize
    found = 0
    for first in range(0, array.numel, step):
        low, high = max(first - margin, 0), min(first + step + margin, array.numel)
        data = storage.read(array.record.file, array.offset_bytes + low * itemsize, (high - low) * itemsize)
        zero = np.frombuffer(data, UNSIGNED[itemsize]) == 0
        changes = np.flatnonzero(np.diff(zero, prepend=False, append=False))
        starts, stops = changes[0::2], changes[1::2]
        long = stops - starts >= margin
        for start, stop in zip(starts[long].tolist(), stops[long].tolist(), strict=True):
            sides = (
                (start, zero[max(start - _DENSE_ELEMENTS, 0) : start]),
                (stop, zero[stop : stop + _DENSE_ELEMENTS]),
            )
            if any((low + edge) % row and len(side) and not side.any() for edge, side in sides):
                yield array.offset_bytes + (low + start) * itemsize, array.offset_bytes + (low + stop) * itemsize
                found += 1
                if found == _MOST_RUNS:
                    return


def _extend(storage: Storage, file: str, at: int, direction: int) -> int:
    """Follow zero bytes from `at`, across tensors, to the last of them."""
    entry = storage.stat(file)
    limit = entry.size_bytes if entry and direction > 0 else 0
    while size_bytes := min(abs(limit - at), CHUNK_BYTES):
        data = storage.read(file, at if direction > 0 else at - size_bytes, size_bytes)
        rest = len(data.lstrip(b"\0") if direction > 0 else data.rstrip(b"\0"))
        at += direction * (size_bytes - rest)
        if rest:
            break
    return at
