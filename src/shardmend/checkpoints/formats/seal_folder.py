"""The folder of a seal. It counts as a part, so that a checkpoint is still found when all its weights are gone."""

from collections.abc import Iterator

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Part
from shardmend.checkpoints.metadata import Layout

NAME = "shardmend-seal"
"""The name inside a checkpoint's folder. The seal of a single file is beside it, as `<file>.shardmend-seal`."""


def is_seal(path: str) -> bool:
    """Return whether a path has the name of a seal's folder."""
    return path == NAME or path.endswith((f"/{NAME}", f".{NAME}"))


def find(folder: Folder) -> Iterator[Part]:
    """Yield a part without content for each seal."""
    for name in filter(is_seal, folder.folders()):
        yield Part("support", folder.path_of(name), frozenset([name]), lambda _: MetadataBuilder(Layout("seal")))
