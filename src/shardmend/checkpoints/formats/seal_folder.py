"""Where a seal lies. It counts as a part, so that a checkpoint is still found when all its weights are gone."""

from collections.abc import Iterator

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Part
from shardmend.checkpoints.metadata import Layout

NAME = "shardmend-seal"
"""In a checkpoint's folder. The seal of a lone file is beside it, as `<file>.shardmend-seal`."""


def is_seal(path: str) -> bool:
    return path == NAME or path.endswith((f"/{NAME}", f".{NAME}"))


def find(folder: Folder) -> Iterator[Part]:
    for name in filter(is_seal, folder.folders()):
        yield Part("support", folder.path_of(name), frozenset([name]), lambda _: MetadataBuilder(Layout("seal")))
