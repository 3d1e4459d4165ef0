"""Keep a report from being written over anything but an earlier report."""

import os
from collections.abc import Iterable

from shardmend.doctor.report.dossier import MARK
from shardmend.doctor.texts import head_of
from shardmend.findings.errors import ShardmendError
from shardmend.storage.base import is_within


def refuse_occupied(path: str, inputs: Iterable[str], *, overwrite: bool) -> None:
    """Raise unless the path is free, an empty file outside the inputs, or an earlier report that may be replaced."""
    if "://" in path or not os.path.isdir(os.path.dirname(path) or "."):
        raise ShardmendError(f"Cannot write {path}: its folder is not on this machine, or does not exist.")
    if not os.path.lexists(path):
        return
    if os.path.islink(path) or not os.path.isfile(path):
        raise ShardmendError(
            f"{path} is a link, a folder or a device.", "Name a file, or leave out -o to have the report printed."
        )
    is_report = head_of(path).replace("\r\n", "\n").removeprefix("<!doctype html>\n").startswith(MARK)
    places = {os.path.realpath(path), os.path.abspath(path)}
    routes = [route for given in inputs for route in (os.path.realpath(given), os.path.abspath(given))]
    if places.intersection(routes) or (
        not is_report and any(is_within(place, route) for place in places for route in routes)
    ):
        raise ShardmendError(f"{path} is part of the input, and shardmend never changes its input.", "Name a new file.")
    if not os.path.getsize(path):
        return
    if not is_report:
        raise ShardmendError(f"{path} exists, and is not a report that shardmend wrote.", "Name a new file.")
    if not overwrite:
        raise ShardmendError(f"{path} is an earlier report.", "Name a new file, or add --overwrite.")
