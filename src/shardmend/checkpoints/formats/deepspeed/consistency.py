"""Checking a tag folder against its model states: whether it is complete, and whether it is all from one step."""

import os
import re

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.files import ModelStates
from shardmend.checkpoints.formats.deepspeed.ranks import Ranks, expected_optimizer_steps
from shardmend.checkpoints.formats.file_sets import known_steps
from shardmend.checkpoints.formats.part import Folder, ReadOptions
from shardmend.checkpoints.formats.trainer_state import trainer_step
from shardmend.findings import catalogue
from shardmend.frameworks.releases import BROKEN_CONVERTER, is_release
from shardmend.models.names import is_adapter_name
from shardmend.storage.base import join

STEP_TAG = re.compile(r"global_step(\d{1,18})\Z")
_ZIP_DIRECTORY_BYTES = 4096
"""The end of a torch file lists the checksums of its last tensors, which tell two saves apart."""


def check_consistency(
    metadata: MetadataBuilder, ranks: Ranks, model: ModelStates, tag: Folder, options: ReadOptions
) -> None:
    """Add the findings that follow from `model`, the first rank's model states."""
    _check_frozen_weights(metadata, ranks, model)
    tag_step = _step_in_name(tag)
    if tag_step is not None and model.step < tag_step:
        metadata.suspect_files.add(model.path)
    steps = known_steps(states.step for states in ranks.optimizer_states.values())
    # Stage 3 calls the optimizer once for each sub-group, and each of those calls may advance a group's count.
    first = next(iter(ranks.optimizer_states.values()), None)
    max_calls = len(first.masters) if first and first.stage == 3 and first.has_group_step else 1
    plausible = {count * calls for count in expected_optimizer_steps(model) for calls in range(1, max_calls + 1)}
    if steps and steps[0] not in plausible:
        _report_unequal_steps(metadata, ranks, model, steps[0], tag_step)
    else:
        _check_step_against_names(metadata, ranks, model, tag, options)
    if is_release(model.version, BROKEN_CONVERTER):
        message = f"This script from DeepSpeed {model.version} writes wrong weights. The checkpoint is not affected."
        script = join(tag.storage.parent(tag.path), "zero_to_fp32.py")
        metadata.findings.append(catalogue.BAD_CONVERTER(message, script))


def _step_in_name(tag: Folder) -> int | None:
    match = STEP_TAG.search(tag.path)
    return int(match[1]) if match else None


def _check_frozen_weights(metadata: MetadataBuilder, ranks: Ranks, model: ModelStates) -> None:
    # The Trainer always omits an adapter's frozen weights, which are its base model's.
    if model.lists_frozen or any(map(is_adapter_name, metadata.weights)):
        return
    if ranks.stage in (2, 3):
        metadata.omits_frozen = True
        message = "The checkpoint was saved with exclude_frozen_parameters, so no file holds any frozen weights."
        metadata.findings.append(catalogue.MISSING_TENSORS(message, model.path, severity="warning", heuristic=True))
    elif not metadata.frozen:  # stages 0 and 1 never list their frozen parameters
        metadata.may_omit_frozen = True


def _report_unequal_steps(
    metadata: MetadataBuilder, ranks: Ranks, model: ModelStates, optimizer_step: float, tag_step: int | None
) -> None:
    """Either all optimizer files or all model states are from another save, or the optimizer was restarted."""
    if tag_step != model.step and optimizer_step > expected_optimizer_steps(model)[0]:
        subject, wrong_step_paths = "the model states are", [states.path for states in ranks.model_states.values()]
    else:
        subject = "the optimizer files, which hold the weights, are"
        wrong_step_paths = [states.path for states in ranks.optimizer_states.values()]
    metadata.suspect_files.update(wrong_step_paths)
    if ranks.stage == 3:  # in the other stages, comparing the fp32 weights with their 16-bit copy will decide
        message = (
            f"The model states are from step {model.step}, and the optimizer has taken {optimizer_step:.0f} steps. "
            f"Unless the optimizer was restarted on a resume, {subject} from another save."
        )
        metadata.findings.append(catalogue.MIXED_STEPS(message, wrong_step_paths[0], heuristic=True))
        metadata.other_step_files.update(wrong_step_paths)


def _check_step_against_names(
    metadata: MetadataBuilder, ranks: Ranks, model: ModelStates, tag: Folder, options: ReadOptions
) -> None:
    """Files that agree with each other may all be from another step than the tag and trainer_state.json say.

    A tag's name alone proves nothing, because scripts count steps in their own ways. So report only a tag that the
    Trainer saved, which DeepSpeed names itself, or a file that is identical to one in the other step's tag.
    """
    tag_step, trainers_step = _step_in_name(tag), trainer_step(tag.storage, tag.storage.parent(tag.path))
    other_steps = [step for step in (tag_step, trainers_step) if step not in (None, model.step)]
    if not other_steps:
        return
    paths = [states.path for states in ranks.model_states.values()]
    paths += [states.path for states in ranks.optimizer_states.values()]
    wrong_step_paths = []
    for other in options.neighbours():
        if _step_in_name(other) == model.step:
            wrong_step_paths = [path for path in paths if _is_same_file(tag, other, os.path.basename(path))]
        if wrong_step_paths:
            break
    if not wrong_step_paths and trainers_step is not None and tag_step not in (None, model.step):
        wrong_step_paths = paths
    message = f"The file is from step {model.step}, but is in the checkpoint of step {other_steps[0]}."
    metadata.findings += [catalogue.MIXED_STEPS(message, path, heuristic=True) for path in wrong_step_paths]
    metadata.other_step_files.update(wrong_step_paths)


def _is_same_file(tag: Folder, other: Folder, name: str) -> bool:
    if name not in tag.entries or tag.entries[name] != other.entries.get(name):
        return False
    length = min(tag.entries[name].size_bytes, _ZIP_DIRECTORY_BYTES)
    offset = tag.entries[name].size_bytes - length
    tail, other_tail = (tag.storage.read(folder.path_of(name), offset, length) for folder in (tag, other))
    return tail == other_tail
