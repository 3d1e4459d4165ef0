"""Checks that a report overwrites nothing but an earlier report."""

import os
from collections.abc import Iterable

from shardmend.doctor.report.content import MARKER
from shardmend.findings.errors import ShardmendError
from shardmend.runs.log_files import read_head
from shardmend.storage.base import is_within


def check_destination(path: str, inputs: Iterable[str], *, overwrite: bool) -> None:
    """Raise unless the path is free, an empty file outside the inputs, or an earlier report that may be replaced."""
    if "://" in path or not os.path.isdir(os.path.dirname(path) or "."):
        raise ShardmendError(f"Cannot write {path}: its folder is not on this machine, or does not exist.")
    if not os.path.lexists(path):
        return
    if os.path.islink(path) or not os.path.isfile(path):
        raise ShardmendError(f"{path} is a link, a folder or a device.", "Name a file, or omit -o to print the report.")
    is_report = read_head(path).replace("\r\n", "\n").removeprefix("<!doctype html>\n").startswith(MARKER)
    output_paths = {os.path.realpath(path), os.path.abspath(path)}
    input_paths = {resolve(given) for given in inputs for resolve in (os.path.realpath, os.path.abspath)}
    is_inside_input = any(is_within(output, folder) for output in output_paths for folder in input_paths)
    if output_paths & input_paths or (is_inside_input and not is_report):
        raise ShardmendError(f"{path} is part of the input, and shardmend never changes its input.", "Name a new file.")
    if not os.path.getsize(path):
        return
    if not is_report:
        raise ShardmendError(f"{path} exists, and is not a report that shardmend wrote.", "Name a new file.")
    if not overwrite:
        raise ShardmendError(f"{path} is an earlier report.", "Name a new file, or add --overwrite.")
