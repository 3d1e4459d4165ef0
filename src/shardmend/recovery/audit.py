"""Judging what a pass over the data has seen: checksums that fail, and values that are not finite."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from shardmend.findings import catalogue
from shardmend.findings.finding import Severity
from shardmend.findings.words import counted, some
from shardmend.recovery.damage import Damage
from shardmend.recovery.witnesses import compare_copies
from shardmend.storage.base import Storage
from shardmend.tensors.description import Description, Tensor
from shardmend.tensors.names import is_parameter_name
from shardmend.tensors.pieces import Array, Record
from shardmend.transfer.executor import Executor, Progress
from shardmend.transfer.plan import as_stored, tasks_for
from shardmend.transfer.values import Oddity

_RANGE_TRACKERS = ("min_val", "max_val")
"""Quantisation observers start at plus and minus infinity."""


def arrays_of(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Array]]:
    for name, tensor in tensors.items():
        for copy in tensor.copies if tensor.tied_to is None else ():
            for piece in copy.pieces:
                yield name, piece.array


def audit(storage: Storage, description: Description, progress: Progress | None = None) -> Damage:
    """Read everything that the description holds."""
    tensors, damage = description.optimizer | description.weights, Damage()
    records = dict.fromkeys(description.records) | {array.record: None for _, array in arrays_of(tensors)}
    executor = Executor(storage, progress, sum(record.size_bytes for record in records))
    executor.run(tasks_for(None, 0, (as_stored(name, array) for name, array in arrays_of(tensors))))
    judge(executor, tensors, records, damage)
    compare_copies(storage, description, damage)
    return damage


def judge(executor: Executor, tensors: Mapping[str, Tensor], records: Iterable[Record], damage: Damage) -> None:
    """Finish a pass whose sources were keyed by these tensors' names, and add what it shows to `damage`."""
    _judge_records(executor.failed_records(records), tensors, damage)
    odd: dict[tuple[str, Severity], dict[str, Oddity]] = defaultdict(dict)
    # In a record that fails its checksum, an odd value is the same fault again.
    for name, array, kind in [oddity for oddity in executor.oddities if not damage.touches(oddity[1])]:
        if severity := _severity(name, tensors[name], kind):
            odd[array.record.file, severity][name] = kind
            if severity == "error":
                damage.condemn_array(array)
    for (file, severity), kinds in sorted(odd.items()):
        names = sorted(kinds)
        values = " and ".join(sorted({kind.replace("nan", "NaN") for kind in kinds.values()}))
        message = f"The file holds {values} in {some(names)}."
        if severity == "warning":
            message += " That may be meant, as in a mask, and the files do not say."
        damage.findings.append(catalogue.NON_FINITE(message, file, tensors=names, severity=severity))


def _judge_records(failed: list[Record], tensors: Mapping[str, Tensor], damage: Damage) -> None:
    by_file: dict[str, list[Record]] = defaultdict(list)
    for record in failed:
        damage.condemn_record(record)
        by_file[record.file].append(record)
    victims: dict[str, dict[str, None]] = defaultdict(dict)
    bad = set(failed)
    for name, array in arrays_of(tensors) if failed else ():
        if array.record in bad:
            victims[array.record.file][name] = None
    for file, records in by_file.items():
        what = f", in {some(victims[file])}" if victims[file] else ""
        message = f"The checksum of {counted(len(records), 'record')} fails: bytes have changed since the save{what}."
        damage.findings.append(catalogue.BAD_CHECKSUM(message, file, tensors=victims[file]))


def may_be_infinite(name: str, tensor: Tensor) -> bool:
    """Whether this is a mask or another buffer, in which infinities are at home."""
    leaf = name.rpartition(".")[2]
    return tensor.role == "buffer" or (tensor.role == "unknown" and ("mask" in leaf or leaf in _RANGE_TRACKERS))


def _severity(name: str, tensor: Tensor, kind: Oddity) -> Severity | None:
    if kind == "overflow" or (kind != "nan" and may_be_infinite(name, tensor)):
        return None
    if tensor.role == "buffer" and "running_" not in name:
        return "warning"  # a buffer may start as NaN on purpose, and a norm's statistics never do
    undecided = tensor.role == "unknown" and not is_parameter_name(name, len(tensor.shape))
    return "warning" if kind == "-inf" and undecided else "error"
