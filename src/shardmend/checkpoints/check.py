"""`check`: can this checkpoint be trusted?"""

from collections.abc import Iterator
from contextlib import closing

from shardmend.checkpoints.advice import accepted_options, report_on
from shardmend.checkpoints.base_model import find_base
from shardmend.checkpoints.examine import Examined, Look, examine
from shardmend.checkpoints.lenders import with_siblings
from shardmend.checkpoints.locate import PathLike, storage_for
from shardmend.findings import catalogue
from shardmend.findings.acceptance import Accept, parse_accept
from shardmend.findings.finding import Finding, errors_in
from shardmend.findings.words import command, some
from shardmend.recovery import comparing
from shardmend.recovery.audit import audit
from shardmend.recovery.records import arrays_of
from shardmend.recovery.verdict import Report, findings_of, has_lost_weights
from shardmend.transfer.cluster import on_cluster
from shardmend.transfer.executor import Progress


def check(
    path: PathLike,
    *,
    quick: bool = False,
    base: PathLike | None = None,
    key: str | None = None,
    accept: Accept = (),
    progress: Progress | None = None,
    ray: str | None = None,
) -> Report:
    """Test the checkpoint at `path`: its files, its structure and, unless `quick`, every checksum and value.

    `accept` names the heuristic findings that do not count. Damage is reported, not raised.
    Raises `ShardmendError` if the path is unreadable or not understood.
    """
    storage, typed = storage_for(path)
    with closing(storage), on_cluster(ray):
        base_model = None if base is None else find_base(base, storage)
        look = Look(
            optimizer=True,
            quick=quick,
            key=key,
            base_shapes=base_model.shapes if base_model else None,
            progress=progress,
            stock_loader=True,
            accept=parse_accept(accept),
        )
        examined = audited(examine(storage, typed, look), look)
        storage.assert_unchanged()
        examined.source.description.findings += _unchecked(examined, quick)
        return report_on(examined, was_read=not quick, key=key, base=base_model)


def audited(examined: Examined, look: Look) -> Examined:
    """Read all the data. If weights are lost, look for their other copies too."""
    if look.quick:
        return examined
    audit(examined.source.storage, examined.source.description, examined.damage, look.progress)
    if has_lost_weights(examined.source.description, examined.damage) and (wider := with_siblings(examined, look)):
        audit(wider.source.storage, wider.source.description, wider.damage, look.progress)
        return wider
    return examined


def _unchecked(examined: Examined, quick: bool) -> Iterator[Finding]:
    (_, located, description, *_), damage, unsealed = examined
    if quick:
        message = "No tensor data was read, so checksums, values and other copies are unchecked."
        yield catalogue.UNCHECKED(message, located.path, fix="Run it again without --quick.")
        return
    fix = None
    if not errors_in(findings_of(description, damage)):
        seal = command("seal", located.path, options=accepted_options(examined))
        fix = f"While it is healthy, `{seal}` makes that provable."
    records = (array.record for _, array in arrays_of(description.weights))
    bare = [record.file for record in records if record.crc is None and record.cut_at is None]
    if names := dict.fromkeys(file.rpartition("/")[2] for file in bare if file not in damage.sealed_files):
        message = f"There are no checksums in {some(names, 2)}, so a changed byte there may go unnoticed."
        yield catalogue.UNCHECKED(message, located.path, fix=fix)
    compared = comparing.comparable(description)
    if description.undated and not compared and not unsealed:
        message = "Its files do not say which step they are from, so one from another save would go unnoticed."
        yield catalogue.UNCHECKED(message, located.path, fix=fix)
    if compared and not comparing.is_small(description):
        message = "Copies of the weights that both have checksums were compared by samples of each file."
        yield catalogue.UNCHECKED(message, located.path)
