"""A set of torch files in which only its name says what part each file is."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchFile, TorchOpener
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError

T = TypeVar("T")


def read_named(
    folder: Folder, names: Iterable[str], read: Callable[[TorchFile], T], metadata: MetadataBuilder
) -> dict[str, T]:
    """What `read` makes of each file that can be read, under the name that the file was saved with."""
    opener, by_stem = TorchOpener(folder.storage), {name.rpartition(".")[0]: name for name in names}
    seated: dict[str, T] = {}
    moved: dict[str, tuple[str, T]] = {}
    for name in by_stem.values():
        path = folder.path_of(name)
        metadata.files.append(path)
        try:
            with checked.parsing(path):
                file = opener.open(path)
                value, records = read(file), file.records()
        except DamagedFileError as fault:
            metadata.findings.append(fault.finding)
            continue
        metadata.checksum_ranges += records
        metadata.findings += file.findings()
        if (true_name := by_stem.get(file.saved_as or "", name)) == name:
            seated[name] = value
        else:
            moved[true_name] = path, value
            metadata.findings.append(catalogue.MISPLACED(f"The file was saved as {true_name}.", path))
    for name, (path, value) in moved.items():
        if name not in seated:
            seated[name], metadata.corrections[folder.path_of(name)] = value, path
    return {name: seated[name] for name in by_stem.values() if name in seated}
