"""Finds a run's checkpoints and exported models for `doctor`."""

import re
from contextlib import closing

from shardmend.checkpoints.checking.next_actions import unused_output_path
from shardmend.checkpoints.loading.locate import locate_checkpoint, open_storage
from shardmend.doctor.texts import is_passed_over
from shardmend.findings.formatting import format_command
from shardmend.runs.listing import Loader
from shardmend.runs.search import RunCheckpoints as RunCheckpoints
from shardmend.runs.search import SeveralRunsError, search_run

CHECKPOINT_FILE = re.compile(
    r".*\.(pt|pth|pth\.tar|bin|ckpt|safetensors|distcp|metadata|index\.json)|latest", re.DOTALL
)


def find_saves(path: str, crowded: set[str], load: Loader | None = None) -> RunCheckpoints:
    """Return the checkpoints and exports at `path`, outside folders of data, of tools and those in `crowded`."""
    try:
        return search_run(path, lambda folder: folder in crowded or is_passed_over(folder), load)
    except SeveralRunsError as error:
        error.fix = f"Name one, such as the last to save: {format_command('doctor', error.newest)}"
        raise


def free_name_for(checkpoint: str, suffix: str) -> str:
    """Return a new folder outside the run, for a command to write to."""
    storage, path = open_storage(checkpoint)
    with closing(storage):
        return unused_output_path(storage, locate_checkpoint(storage, path), suffix)
