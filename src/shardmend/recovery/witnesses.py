"""Comparing the copies of a weight.

A checksum proves that bytes are as they were written, not that they are from the right step or rank. A second
copy does. A stale or misplaced file differs nearly everywhere, so a few samples of each file are enough.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from shardmend.findings import catalogue
from shardmend.findings.words import some
from shardmend.recovery.damage import Damage
from shardmend.storage.base import Storage
from shardmend.tensors.description import Description, Tensor
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from shardmend.tensors.geometry import as_boxes, bands, crop, select, whole
from shardmend.tensors.names import is_parameter_name
from shardmend.tensors.pieces import Array
from shardmend.transfer.executor import Executor, produce
from shardmend.transfer.plan import Source
from shardmend.transfer.values import Bytes, Caster

_SAMPLES_PER_PAIR = 12
"""For each pair of files that hold the same weights."""
_SAMPLE_ELEMENTS = 2048
_BATCH = 256

Agreement = Literal["equal", "rounded", "different"]


class Sample(NamedTuple):
    name: str
    authority: Array
    witness: Array


def compare_copies(storage: Storage, description: Description, damage: Damage) -> None:
    outcomes: dict[tuple[str, str], dict[Sample, Agreement]] = defaultdict(dict)
    samples, caster = _samples(description, damage), Caster()
    while batch := list(islice(samples, _BATCH)):
        arrays = [array for sample in batch for array in sample[1:]]
        sources = [Source("", a.shape, FLOAT32, whole(a)) for a in arrays]
        data = np.frombuffer(produce(Executor(storage), sources), np.uint8)
        values = np.split(data, np.cumsum([4 * array.numel for array in arrays[:-1]]))
        for sample, first, second in zip(batch, values[0::2], values[1::2], strict=True):
            files = sample.authority.record.file, sample.witness.record.file
            outcomes[files][sample] = _agreement(caster, sample, first, second)
    for witness in dict.fromkeys(witness for _, witness in outcomes):
        _blame(witness, {files[0]: found for files, found in outcomes.items() if files[1] == witness}, damage)


def _is_comparable(name: str, tensor: Tensor) -> bool:
    """Buffers may differ between ranks, and so between copies."""
    parameter = tensor.role == "parameter" or (tensor.role == "unknown" and is_parameter_name(name, len(tensor.shape)))
    return parameter and len(tensor.copies) > 1 and all(copy.dtype.castable for copy in tensor.copies)


def _samples(description: Description, damage: Damage) -> Iterator[Sample]:
    taken: Counter[tuple[str, str]] = Counter()
    for name, tensor in description.stored_weights().items():
        if not _is_comparable(name, tensor):
            continue
        authority, *others = (damage.good(copy.pieces) for copy in tensor.copies)
        for theirs in others:
            files = {piece.array.record.file for piece in theirs}
            for piece in authority:
                if all(taken[piece.array.record.file, file] >= _SAMPLES_PER_PAIR for file in files):
                    continue
                box, array = max(as_boxes(tensor.shape, [piece]), key=lambda pair: pair[0].numel)
                for offsets, other in select(as_boxes(tensor.shape, theirs), box):
                    pair = array.record.file, other.record.file
                    if taken[pair] < _SAMPLES_PER_PAIR:
                        taken[pair] += 1
                        window = next(bands(other.shape, _SAMPLE_ELEMENTS))
                        yield Sample(name, crop(array, offsets, window.sizes), crop(other, *window))


def _rounded(caster: Caster, values: Bytes, *dtypes: DType) -> Bytes:
    for dtype in dtypes:
        if dtype.itemsize < 4:
            narrow, wide = np.empty(len(values) // 2, np.uint8), np.empty_like(values)
            caster.cast(values, FLOAT32, narrow, dtype)
            caster.cast(narrow, dtype, wide, FLOAT32)
            values = wide
    return values


def _agreement(caster: Caster, sample: Sample, authority: Bytes, witness: Bytes) -> Agreement:
    if np.array_equal(_rounded(caster, authority, sample.witness.dtype), witness):
        return "equal"
    if np.array_equal(_rounded(caster, witness, sample.authority.dtype), authority):
        return "equal"
    # An export of the 16-bit training weights may have been cast again before it was saved.
    twice = (_rounded(caster, authority, via, sample.witness.dtype) for via in (BFLOAT16, FLOAT16))
    return "rounded" if any(np.array_equal(values, witness) for values in twice) else "different"


def _blame(witness: str, outcomes: dict[str, dict[Sample, Agreement]], damage: Damage) -> None:
    """A file that stands alone against a witness is the wrong one. If most do, the witness is."""
    if any("rounded" in found.values() for found in outcomes.values()):
        damage.rounded_files.add(witness)
    differing = {
        file: names
        for file, found in outcomes.items()
        if (
            names := list(dict.fromkeys(sample.name for sample, agreement in found.items() if agreement == "different"))
        )
    }
    if not differing:
        return
    if 2 * len(differing) <= len(outcomes):
        for file, names in differing.items():
            damage.condemn(file)
            message = f"Its {some(names)} differ from the copy in {witness}, which agrees with the other files."
            damage.findings.append(catalogue.COPIES_DISAGREE(message, file, tensors=names))
        return
    damage.condemn(witness)
    names = list(dict.fromkeys(name for names in differing.values() for name in names))
    message = f"Its {some(names)} differ from the weights in {some(differing, 1)}, by more than rounding."
    damage.findings.append(catalogue.COPIES_DISAGREE(message, witness, tensors=names))
