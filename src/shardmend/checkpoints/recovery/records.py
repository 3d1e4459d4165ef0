"""Verifying records, and telling what a failed one costs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from shardmend.checkpoints.recovery.bit_flips import MAX_FALSE_MATCH, false_match_chance, flipped_bit
from shardmend.checkpoints.recovery.damage import Damage
from shardmend.checkpoints.transfer.executor import Executor
from shardmend.findings import catalogue
from shardmend.findings.formatting import format_count, format_names
from shardmend.tensors.chunks import ChecksumRange, StoredArray
from shardmend.tensors.tensor import Tensor

_MOST_MENDED = 16
"""More flipped bits than this in one checkpoint are not what a failing disk or link produces."""


def arrays_of(tensors: Mapping[str, Tensor], damage: Damage | None = None) -> Iterator[tuple[str, StoredArray]]:
    """Every array of every copy, once. With `damage`, only the parts that are still good."""
    for name, tensor in tensors.items():
        for copy in tensor.copies if tensor.tied_to is None else ():
            for chunk in damage.good(copy.chunks) if damage else copy.chunks:
                yield name, chunk.array


def verify(
    executor: Executor, records: Iterable[ChecksumRange], tensors: Mapping[str, Tensor], damage: Damage
) -> list[ChecksumRange]:
    """Finish the checksums of a pass. Condemns the records that fail, but for those that one flipped bit explains.

    Returns those: what was read of them has to be read again, from `damage.mend`.
    """
    # A seal's blocks are finer than records, and were verified already.
    failed = executor.failed_records(record for record in records if record.file not in damage.sealed_files)
    # Changed data leaves a difference of a single bit 1 time in 2**27, so then the stored checksum is what changed.
    for record in [record for record, difference in failed.items() if difference.bit_count() == 1]:
        del failed[record]
        message = "One bit of a stored checksum is flipped. The data is intact, and torch does not read checksums."
        damage.findings.append(catalogue.FLIPPED_BIT(message, record.file, severity="warning"))
    victims: dict[ChecksumRange, dict[str, None]] = defaultdict(dict)
    for name, array in arrays_of(tensors) if failed else ():
        if array.checksum_range in failed:
            victims[array.checksum_range][name] = None
    by_file: dict[str, list[ChecksumRange]] = defaultdict(list)
    mended = []
    for record, difference in failed.items():
        chance = false_match_chance(record.size_bytes)
        worth_a_try = chance <= MAX_FALSE_MATCH and len(failed) <= _MOST_MENDED and record not in damage.mended
        if worth_a_try and (flip := flipped_bit(difference, record.size_bytes)):
            damage.mended[record] = record.offset_bytes + flip[0], flip[1]
            mended.append(record)
            message = (
                f"One bit of byte {record.offset_bytes + flip[0]:,} is flipped, and the checksum says which. Other "
                f"damage would look like this 1 time in {1 / chance:,.0f}."
            )
            damage.findings.append(catalogue.FLIPPED_BIT(message, record.file, tensors=victims[record]))
        else:
            damage.mark_corrupt(record.file, record.offset_bytes, record.size_bytes)
            by_file[record.file].append(record)
    for file, bad in by_file.items():
        names = dict.fromkeys(name for record in bad for name in victims[record])
        what = f", in {format_names(names)}" if names else ""
        message = f"The checksum of {format_count(len(bad), 'record')} fails: bytes have changed since the save{what}."
        damage.findings.append(catalogue.BAD_CHECKSUM(message, file, tensors=names))
    return mended
