"""DeepSpeed: `latest` names a tag folder, which holds model states and each rank's share of the optimizer."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.files import NVME_FIX, is_state_file
from shardmend.checkpoints.formats.deepspeed.module_files import EXPERT_FILE, LAYER_FILE
from shardmend.checkpoints.formats.deepspeed.tag import read_tag
from shardmend.checkpoints.formats.part import Folder, Part, ReadOptions, broken_link
from shardmend.checkpoints.formats.unsupported import refused
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, UnreadableError
from shardmend.findings.finding import Finding, Severity
from shardmend.findings.formatting import format_command, shorten
from shardmend.storage.base import stays_inside
from shardmend.storage.text import read_text

_STEP_TAG = re.compile(r"global_step(\d{1,18})")


def find(folder: Folder) -> Iterator[Part]:
    if _is_tag(folder):
        yield _part(folder, list(filter(_belongs_to_tag, folder.entries)), [])
        return
    numbered = {int(match[1]): match[0] for match in map(_STEP_TAG.fullmatch, folder.folders()) if match}
    newest_first = [numbered[step] for step in sorted(numbered, reverse=True)]
    tag, findings = _latest_tag(folder, "latest")
    named = _named_by_latest(folder) if findings else ""
    if named and named in folder.broken_links():
        yield Part("training", folder.path_of(named), frozenset(["latest"]), partial(_refuse_link, folder, named))
        return
    if tag is None and (universal := _latest_tag(folder, "latest_universal")[0]):
        # The `latest` of the run that was converted may have been kept without its tag.
        yield _part(folder.child(universal), ["latest", "latest_universal", universal.split("/")[0]], [])
        return
    if tag is not None:
        if newest_first and tag in newest_first[1:]:
            newer = folder.path_of(newest_first[0])
            message = f"`latest` names {tag}, so that is taken. {newest_first[0]} is newer, and may be unfinished."
            findings.append(catalogue.CHOSEN(message, folder.path_of("latest"), fix=format_command("check", newer)))
        yield _part(folder.child(tag), ["latest", tag.split("/")[0]], findings)
    else:
        is_save_folder = bool(findings) or "zero_to_fp32.py" in folder.entries
        custom = [name for name in folder.folders() if not name.startswith(".")] if is_save_folder else []
        tags = _tags_among(folder, newest_first or custom)
        child = next(tags, None)
        if child and (newest_first or next(tags, None) is None):
            name = child.path.rpartition("/")[2]
            message = f"There is no `latest` file, so the newest tag, {name}, is taken."
            # A script may save without `latest` and name the tag when it loads. The Trainer cannot.
            severity: Severity = "error" if "trainer_state.json" in folder.entries else "warning"
            unnamed = catalogue.BAD_LATEST(message, folder.path_of("latest"), severity=severity)
            yield _part(child, ["latest", name], findings or [unnamed])
        elif "global_step" in named:
            # People delete the tag to save space, and keep the exported weights.
            gone = MetadataBuilder(Layout("DeepSpeed"), findings=[replace(findings[0], severity="warning", fix=None)])
            yield Part("support", folder.path_of("latest"), frozenset(["latest"]), lambda _: gone)


def latest_file_for(tag: Folder) -> str | None:
    """Return the name of the file from which DeepSpeed learns of this tag, or None if the folder is no tag."""
    if not _is_tag(tag):
        return None
    return "latest_universal" if "zero" in tag.folders() else "latest"


def _tags_among(folder: Folder, names: list[str]) -> Iterator[Folder]:
    for name in names:
        try:
            child = folder.child(name)
        except UnreadableError:
            if _STEP_TAG.fullmatch(name):
                raise
            continue
        if _is_tag(child):
            yield child


def _named_by_latest(folder: Folder) -> str:
    try:
        return read_text(folder.storage, folder.path_of("latest")).strip()
    except DamagedFileError:
        return ""


def _refuse_link(folder: Folder, name: str, _: ReadOptions) -> MetadataBuilder:
    raise broken_link(folder.storage, folder.path_of(name))


def _is_tag(folder: Folder) -> bool:
    if "zero" in folder.entries and folder.storage.stat(folder.path_of("zero/optimizer_state.pt")):
        return True
    return any(is_state_file(name) or _is_module_file(name) for name in folder.files())


def _is_module_file(name: str) -> bool:
    return bool(LAYER_FILE.fullmatch(name) or EXPERT_FILE.fullmatch(name))


def _belongs_to_tag(name: str) -> bool:
    return is_state_file(name) or _is_module_file(name) or name == "zero" or name.startswith("expp_rank_")


def _latest_tag(folder: Folder, name: str) -> tuple[str | None, list[Finding]]:
    """The tag that a `latest` file names, or what is wrong with that file."""
    if name not in folder.files():
        return None, []
    path = folder.path_of(name)
    try:
        tag = read_text(folder.storage, path).strip()
    except DamagedFileError as fault:
        return None, [catalogue.BAD_LATEST(fault.finding.message, path)]
    entry = folder.storage.stat(folder.path_of(tag)) if stays_inside(tag) and len(tag.encode()) < 256 else None
    if entry and entry.is_folder and (_STEP_TAG.fullmatch(tag) or _is_tag(folder.child(tag))):
        return tag.rstrip("/"), []
    return None, [catalogue.BAD_LATEST(f"It names {shorten(tag, 60)!r}, which is no tag folder here.", path)]


def _part(tag: Folder, names: list[str], findings: list[Finding]) -> Part:
    if "offloaded_tensors" in tag.entries:
        return refused(tag.path, names, "a DeepSpeed checkpoint with NVMe offload", NVME_FIX)
    return Part("training", tag.path, frozenset(names), partial(_read, tag, findings))


def _read(tag: Folder, findings: list[Finding], request: ReadOptions) -> MetadataBuilder:
    metadata = read_tag(tag, request)
    metadata.findings += findings
    for finding in findings:
        if finding.id == catalogue.BAD_LATEST.id and finding.file:
            metadata.corrections[finding.file] = os.fsencode(os.path.basename(tag.path))
    return metadata
