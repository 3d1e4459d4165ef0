"""Checking a set of files that one save wrote: whether each still has its name, and whether all are from one step."""

from collections import Counter
from collections.abc import Callable, Iterable
from math import isnan
from typing import TypeVar

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchFile, TorchOpener
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError

T = TypeVar("T")


def read_torch_files(
    folder: Folder, names: Iterable[str], parse: Callable[[TorchFile], T], metadata: MetadataBuilder
) -> dict[str, T]:
    """Return what `parse` makes of each file that can be read, by the name that the file was saved under.

    A torch zip keeps that name as its inner folder, so files that were swapped within the set are put back.
    """
    opener = TorchOpener(folder.storage)
    by_stem = {name.rpartition(".")[0]: name for name in names}
    parsed: dict[str, T] = {}
    misplaced: dict[str, tuple[str, T]] = {}
    for name in by_stem.values():
        path = folder.path_of(name)
        metadata.files.append(path)
        try:
            with checked.parsing(path):
                file = opener.open(path)
                value = parse(file)
                metadata.checksum_ranges += file.checksum_ranges()
        except DamagedFileError as error:
            metadata.findings.append(error.finding)
            continue
        metadata.findings += file.findings()
        saved_name = by_stem.get(file.saved_as or "", name)
        if saved_name == name:
            parsed[name] = value
        else:
            misplaced[saved_name] = path, value
            metadata.findings.append(catalogue.MISPLACED(f"The file was saved as {saved_name}.", path))
    for name, (path, value) in misplaced.items():
        if name not in parsed:
            parsed[name] = value
            metadata.corrections[folder.path_of(name)] = path
    return {name: parsed[name] for name in by_stem.values() if name in parsed}


def known_steps(steps: Iterable[float | None]) -> list[float]:
    """Return the step counts without those that a file does not record (None) or that damage has destroyed (NaN)."""
    return [step for step in steps if step is not None and not isnan(step)]


def majority_step(steps: Iterable[float | None], *, first_wins_ties: bool = False) -> float | None:
    """Return the most common of the known step counts. In a tie, the highest step wins by default."""
    votes = Counter(known_steps(steps))
    return max(votes, key=lambda step: (votes[step], 0 if first_wins_ties else step), default=None)


def optimizer_step_message(file_step: float | None, checkpoint_step: float | None) -> str:
    """Return the message for a file whose optimizer has taken another number of steps than the rest."""
    return f"The file is from optimizer step {file_step or 0:.0f}, and the rest from step {checkpoint_step or 0:.0f}."
