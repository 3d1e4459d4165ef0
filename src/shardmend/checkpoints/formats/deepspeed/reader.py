"""Finding the tag folder to read: the folder itself, the one that `latest` names, or else the newest."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.consistency import STEP_TAG
from shardmend.checkpoints.formats.deepspeed.files import NVME_FIX
from shardmend.checkpoints.formats.deepspeed.module_files import EXPERT_FILE, LAYER_FILE
from shardmend.checkpoints.formats.deepspeed.tag import read_tag
from shardmend.checkpoints.formats.part import Folder, Part, ReadOptions, broken_link
from shardmend.checkpoints.formats.unsupported import unsupported_part
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, UnreadableError
from shardmend.findings.finding import Finding, Severity
from shardmend.findings.formatting import format_command, shorten
from shardmend.frameworks import trainer
from shardmend.storage.base import is_safe_relative_path
from shardmend.storage.text import read_text

_STATE_FILE = re.compile(r"((bf16_|fp16_)?zero_pp_rank_\d+_?)?mp_rank_\d+_(model|optim)_states\.pt")
_TAG_FILE = re.compile("|".join(pattern.pattern for pattern in (_STATE_FILE, LAYER_FILE, EXPERT_FILE)))
_MAX_TAG_BYTES = 255


def find(folder: Folder) -> Iterator[Part]:
    """Yield the one tag that DeepSpeed would load from this folder."""
    if _is_tag(folder):
        names = [name for name in folder.entries if _TAG_FILE.fullmatch(name) or re.match(r"zero\Z|expp_rank_", name)]
        yield _part(folder, names)
        return
    numbered = {int(match[1]): match[0] for match in map(STEP_TAG.fullmatch, folder.folders()) if match}
    newest_first = [numbered[step] for step in sorted(numbered, reverse=True)]
    tag, findings = _read_latest(folder, "latest")
    if tag and not findings:
        if tag in newest_first[1:]:
            message = f"`latest` names {tag}, so that was read. {newest_first[0]} is newer, and may be unfinished."
            fix = format_command("check", folder.path_of(newest_first[0]))
            findings.append(catalogue.CHOSEN(message, folder.path_of("latest"), fix=fix))
        yield _part(folder.child(tag), ["latest", tag.split("/")[0]], findings)
        return
    if tag and tag in folder.broken_links():
        yield Part("training", folder.path_of(tag), frozenset(["latest"]), partial(_refuse_link, folder, tag))
        return
    universal_tag, universal_findings = _read_latest(folder, "latest_universal")
    if universal_tag and not universal_findings:
        # The `latest` of the run that was converted may have been kept without its tag.
        yield _part(folder.child(universal_tag), ["latest", "latest_universal", universal_tag.split("/")[0]])
    elif child := _guess_tag(folder, newest_first, has_latest=bool(findings)):
        name = os.path.basename(child.path)
        message = f"There is no `latest` file, so the newest tag folder, {name}, was read."
        # A script may save without `latest` and name the tag when it loads. The Trainer cannot.
        severity: Severity = "error" if trainer.STATE_FILE in folder.entries else "warning"
        no_latest = catalogue.BAD_LATEST(message, folder.path_of("latest"), severity=severity)
        yield _part(child, ["latest", name], findings or [no_latest])
    elif "global_step" in tag:
        # People delete the tag to save space, and keep the exported weights.
        metadata = MetadataBuilder(Layout("DeepSpeed"), findings=[replace(findings[0], severity="warning", fix=None)])
        yield Part("support", folder.path_of("latest"), frozenset(["latest"]), lambda _: metadata)


def latest_file_for(tag: Folder) -> str | None:
    """Return the name of the file from which DeepSpeed learns of this tag, or None if the folder is not a tag."""
    if not _is_tag(tag):
        return None
    return "latest_universal" if "zero" in tag.folders() else "latest"


def _is_tag(folder: Folder) -> bool:
    if "zero" in folder.entries and folder.storage.stat(folder.path_of("zero/optimizer_state.pt")):
        return True
    return any(map(_TAG_FILE.fullmatch, folder.files()))


def _read_latest(folder: Folder, name: str) -> tuple[str, list[Finding]]:
    """Return the text of a `latest` file, or "" if there is none, and a finding unless it names a tag folder."""
    if name not in folder.files():
        return "", []
    path = folder.path_of(name)
    try:
        tag = read_text(folder.storage, path).strip()
    except DamagedFileError as error:
        return "", [catalogue.BAD_LATEST(error.finding.message, path)]
    is_valid_name = is_safe_relative_path(tag) and len(tag.encode()) <= _MAX_TAG_BYTES
    entry = folder.storage.stat(folder.path_of(tag)) if is_valid_name else None
    if entry and entry.is_folder and (STEP_TAG.fullmatch(tag) or _is_tag(folder.child(tag))):
        return tag.rstrip("/"), []
    return tag, [catalogue.BAD_LATEST(f"The file names {shorten(tag, 60)!r}, but there is no such tag folder.", path)]


def _guess_tag(folder: Folder, newest_first: list[str], *, has_latest: bool) -> Folder | None:
    """Return the newest numbered tag or, in a folder that DeepSpeed saved to, the only tag of any other name."""
    if newest_first or not (has_latest or "zero_to_fp32.py" in folder.entries):
        return next(filter(_is_tag, map(folder.child, newest_first)), None)
    tags: list[Folder] = []
    for name in folder.folders():
        if name.startswith(".") or len(tags) > 1:
            continue
        try:
            child = folder.child(name)
        except UnreadableError:
            continue
        if _is_tag(child):
            tags.append(child)
    return tags[0] if len(tags) == 1 else None


def _refuse_link(folder: Folder, name: str, _: ReadOptions) -> MetadataBuilder:
    raise broken_link(folder.storage, folder.path_of(name))


def _part(tag: Folder, names: list[str], findings: Sequence[Finding] = ()) -> Part:
    if "offloaded_tensors" in tag.entries:
        return unsupported_part(tag.path, names, "a DeepSpeed checkpoint with NVMe offload", NVME_FIX)
    return Part("training", tag.path, frozenset(names), partial(_read, tag, findings))


def _read(tag: Folder, findings: Sequence[Finding], options: ReadOptions) -> MetadataBuilder:
    metadata = read_tag(tag, options)
    metadata.findings += findings
    for finding in findings:
        if finding.id == catalogue.BAD_LATEST.id and finding.file:
            metadata.corrections[finding.file] = os.fsencode(os.path.basename(tag.path))
    return metadata
