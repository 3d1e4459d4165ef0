"""`check`: can this checkpoint be trusted?"""

from contextlib import closing

from shardmend.checkpoints.assemble import assemble
from shardmend.checkpoints.locate import PathLike, storage_for
from shardmend.findings import catalogue
from shardmend.findings.words import some
from shardmend.recovery.audit import arrays_of, audit
from shardmend.recovery.verdict import Report, verdict
from shardmend.transfer.executor import Progress


def check(path: PathLike, *, quick: bool = False, key: str | None = None, progress: Progress | None = None) -> Report:
    """Test the checkpoint at `path`: its files, its structure and, unless `quick`, every checksum and value.

    Damage is reported, not raised. Raises `ShardmendError` if the path is unreadable or not understood.
    """
    storage, typed = storage_for(path)
    with closing(storage):
        _, located, description, *_ = assemble(storage, typed, optimizer=True, key=key)
        damage = None if quick else audit(storage, description, progress)
        storage.assert_unchanged()
    records = (array.record for _, array in arrays_of(description.weights))
    if quick:
        message = "No tensor data was read, so checksums and values are unchecked."
        description.findings.append(catalogue.UNCHECKED(message, located.path, fix="Run it again without --quick."))
    elif bare := dict.fromkeys(record.file.rpartition("/")[2] for record in records if record.crc is None):
        message = f"There are no checksums in {some(bare, 2)}, so a changed byte there cannot be noticed."
        description.findings.append(catalogue.UNCHECKED(message, located.path))
    return verdict(located.path, description, damage)
