"""What the model states say about the rest of a tag folder: whether it is complete, and all of one step."""

import os
import re
from math import isnan

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.files import ModelStates
from shardmend.checkpoints.formats.deepspeed.ranks import Ranks, optimizer_steps_for, version_of
from shardmend.checkpoints.formats.part import Folder, ReadOptions
from shardmend.checkpoints.formats.trainer_state import trainer_step
from shardmend.findings import catalogue
from shardmend.models.names import is_adapter_name
from shardmend.storage.base import join

_TAG_STEP = re.compile(r"global_step(\d{1,18})$")
_ZIP_DIRECTORY_BYTES = 4096
"""The end of a torch file lists the checksums of its last records, which tell two saves apart."""


def judge_model_states(
    metadata: MetadataBuilder, ranks: Ranks, model: ModelStates, tag: Folder, request: ReadOptions
) -> None:
    """Add the findings that follow from the first rank's model states."""
    _note_omitted_frozen_weights(metadata, ranks, model)
    tag_step = _step_in_name(tag)
    if tag_step is not None and model.step < tag_step:
        metadata.suspect_files.add(model.path)
    optimizer_step = _optimizer_step(ranks)
    if optimizer_step is not None and optimizer_step not in _plausible_optimizer_steps(ranks, model):
        _note_unequal_steps(metadata, ranks, model, optimizer_step, tag_step)
    else:
        _note_files_of_another_save(metadata, ranks, model, tag, request)
    if version_of(model) == (0, 16, 0):
        message = "This script of DeepSpeed 0.16.0 writes garbage and exits 0. The checkpoint is not affected."
        script = join(tag.storage.parent(tag.path), "zero_to_fp32.py")
        metadata.findings.append(catalogue.BAD_CONVERTER(message, script))


def _step_in_name(tag: Folder) -> int | None:
    match = _TAG_STEP.search(tag.path)
    return int(match[1]) if match else None


def _optimizer_step(ranks: Ranks) -> float | None:
    steps = (states.step for states in ranks.optimizer_states.values())
    return next((step for step in steps if step is not None and not isnan(step)), None)


def _plausible_optimizer_steps(ranks: Ranks, model: ModelStates) -> set[int]:
    """Return the counts that fit the model states' step.

    Stage 3 calls the optimizer once for each sub-group, and each of those calls may advance a group's own count.
    """
    states = next(iter(ranks.optimizer_states.values()))
    most_calls = len(states.masters) if states.stage == 3 and states.counts_by_group else 1
    return {steps * calls for steps in optimizer_steps_for(model) for calls in range(1, most_calls + 1)}


def _note_omitted_frozen_weights(metadata: MetadataBuilder, ranks: Ranks, model: ModelStates) -> None:
    # The Trainer leaves them out with every adapter, whose base model is known to be elsewhere.
    if model.lists_frozen or any(map(is_adapter_name, metadata.weights)):
        return
    if ranks.stage in (2, 3):
        metadata.omits_frozen = True
        message = "It was saved with exclude_frozen_parameters, so any frozen weights are in no file."
        metadata.findings.append(catalogue.MISSING_TENSORS(message, model.path, severity="warning", heuristic=True))
    elif not metadata.frozen:  # stages 0 and 1 never list their frozen parameters
        metadata.may_omit_frozen = True


def _note_unequal_steps(
    metadata: MetadataBuilder, ranks: Ranks, model: ModelStates, optimizer_step: float, tag_step: int | None
) -> None:
    """Either all optimizer files or all model states are from another save, or the optimizer was restarted."""
    optimizer_files = [states.path for states in ranks.optimizer_states.values()]
    model_files = [states.path for states in ranks.model_states.values()]
    are_model_states_stale = tag_step != model.step and optimizer_step > optimizer_steps_for(model)[0]
    stale = model_files if are_model_states_stale else optimizer_files
    metadata.suspect_files.update(stale)
    if ranks.stage != 3:  # comparing the fp32 weights with their 16-bit copy will decide
        return
    what = "the model states are" if are_model_states_stale else "the optimizer files, which hold the weights, are"
    message = (
        f"The model states are from step {model.step}, and the optimizer has taken {optimizer_step:.0f} steps. Unless "
        f"the optimizer was restarted on a resume, {what} from another save."
    )
    metadata.findings.append(catalogue.MIXED_STEPS(message, stale[0], heuristic=True))
    metadata.stale_files.update(stale)


def _note_files_of_another_save(
    metadata: MetadataBuilder, ranks: Ranks, model: ModelStates, tag: Folder, request: ReadOptions
) -> None:
    """Files that agree with each other may all be from another step than the tag and trainer_state.json say.

    A name alone proves nothing, because scripts count steps in their own ways. But the Trainer lets DeepSpeed name
    the tag, and a file that another checkpoint has too was copied from there.
    """
    tag_step, trainers_step = _step_in_name(tag), trainer_step(tag.storage, tag.storage.parent(tag.path))
    named_steps = [step for step in (tag_step, trainers_step) if step is not None and step != model.step]
    if not named_steps:
        return
    files = [states.path for states in ranks.model_states.values()]
    files += [states.path for states in ranks.optimizer_states.values()]
    stale = []
    for other in request.neighbours():
        if _step_in_name(other) == model.step:
            stale = [path for path in files if _is_copy_of_file_in(tag, other, os.path.basename(path))]
        if stale:
            break
    if not stale and trainers_step is not None and tag_step not in (None, model.step):
        stale = files
    message = f"The checkpoint is of step {named_steps[0]}, but this file is from step {model.step}."
    metadata.findings += [catalogue.MIXED_STEPS(message, path, heuristic=True) for path in stale]
    metadata.stale_files.update(stale)


def _is_copy_of_file_in(tag: Folder, other: Folder, name: str) -> bool:
    if name not in tag.entries or tag.entries[name] != other.entries.get(name):
        return False
    size_bytes = tag.entries[name].size_bytes
    length = min(size_bytes, _ZIP_DIRECTORY_BYTES)
    own, theirs = (folder.storage.read(folder.path_of(name), size_bytes - length, length) for folder in (tag, other))
    return own == theirs
