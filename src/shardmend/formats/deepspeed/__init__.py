"""DeepSpeed: `latest` names a tag folder, which holds model states and each rank's share of the optimizer."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shardmend.findings import catalogue
from shardmend.findings.errors import FileFault
from shardmend.findings.finding import Finding, Severity
from shardmend.findings.words import clipped, command
from shardmend.formats.deepspeed.files import is_state_file
from shardmend.formats.deepspeed.zero import read_zero
from shardmend.formats.part import Folder, Part, Request
from shardmend.formats.unread import refused
from shardmend.storage.base import stays_inside
from shardmend.storage.text import read_text
from shardmend.tensors.description import Description

_STEP_TAG = re.compile(r"global_step(\d{1,18})")
_UNREAD = {
    r"zero|latest_universal": "a DeepSpeed universal checkpoint",
    r"(layer_\d+_)?expert_\d+_mp_rank_.*|expp_rank_\d+_.*": "a DeepSpeed mixture-of-experts checkpoint",
    r"layer_\d+-.*model_states\.pt": "a DeepSpeed pipeline-parallel checkpoint",
    r".*mp_rank_0*[1-9]\d*_(model|optim)_states\.pt": "a DeepSpeed tensor-parallel (AutoTP or Megatron) checkpoint",
    r"offloaded_tensors": "a DeepSpeed checkpoint with NVMe offload",
}


def find(folder: Folder) -> Iterator[Part]:
    if _is_tag(folder):
        yield _part(folder, [name for name in folder.files() if is_state_file(name)], [])
        return
    numbered = {int(match[1]): match[0] for match in map(_STEP_TAG.fullmatch, folder.folders()) if match}
    newest_first = [numbered[step] for step in sorted(numbered, reverse=True)]
    tag, findings = _latest_tag(folder)
    if tag is not None:
        if newest_first and tag in newest_first[1:]:
            newer = folder.path_of(newest_first[0])
            message = f"`latest` names {tag}, so that is taken. {newest_first[0]} is newer, and may be unfinished."
            findings.append(catalogue.CHOSEN(message, folder.path_of("latest"), fix=command("check", newer)))
        yield _part(folder.child(tag), ["latest", tag.split("/")[0]], findings)
    elif "latest_universal" in folder.entries:
        yield refused(folder.path, ["latest_universal"], _UNREAD[r"zero|latest_universal"])
    else:
        custom = [name for name in folder.folders() if not name.startswith(".")] if findings else []
        tags = (child for child in map(folder.child, newest_first or custom) if _is_tag(child))
        child = next(tags, None)
        if child and (newest_first or next(tags, None) is None):
            name = child.path.rpartition("/")[2]
            message = f"There is no `latest` file, so the newest tag, {name}, is taken."
            # A script may save without `latest` and name the tag when it loads. The Trainer cannot.
            severity: Severity = "error" if "trainer_state.json" in folder.entries else "warning"
            unnamed = catalogue.BAD_LATEST(message, folder.path_of("latest"), severity=severity)
            yield _part(child, ["latest", name], findings or [unnamed])
        elif findings and "global_step" in findings[0].message:
            # People delete the tag to save space, and keep the exported weights.
            gone = Description("DeepSpeed", findings=[replace(findings[0], severity="warning", fix=None)])
            yield Part("support", folder.path_of("latest"), frozenset(["latest"]), lambda _: gone)


def _is_tag(folder: Folder) -> bool:
    return any(map(is_state_file, folder.files()))


def _latest_tag(folder: Folder) -> tuple[str | None, list[Finding]]:
    """The tag that `latest` names, or what is wrong with that file."""
    if "latest" not in folder.files():
        return None, []
    path = folder.path_of("latest")
    try:
        tag = read_text(folder.storage, path).strip()
    except FileFault as fault:
        return None, [catalogue.BAD_LATEST(fault.finding.message, path)]
    entry = folder.storage.stat(folder.path_of(tag)) if stays_inside(tag) and len(tag.encode()) < 256 else None
    if entry and entry.is_folder and (_STEP_TAG.fullmatch(tag) or _is_tag(folder.child(tag))):
        return tag.rstrip("/"), []
    return None, [catalogue.BAD_LATEST(f"It names {clipped(tag, 60)!r}, which is no tag folder here.", path)]


def _part(tag: Folder, names: list[str], findings: list[Finding]) -> Part:
    for pattern, layout in _UNREAD.items():
        if any(re.fullmatch(pattern, name) for name in tag.entries):
            return refused(tag.path, names, layout)
    return Part("training", tag.path, frozenset(names), partial(_read, tag, findings))


def _read(tag: Folder, findings: list[Finding], request: Request) -> Description:
    description = read_zero(tag, request)
    description.findings += findings
    for finding in findings:
        if finding.id == catalogue.BAD_LATEST.id and finding.file:
            description.restored[finding.file] = os.fsencode(os.path.basename(tag.path))
    return description
