"""ZeRO stages 1 to 3 as logical tensors.

A trained parameter's authority is its fp32 master in the optimizer files. On stages 1 and 2 the `module` entry
holds it again, in the training precision. Buffers and frozen parameters have no master.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import isnan, prod

from shardmend.findings import catalogue
from shardmend.findings.finding import Finding
from shardmend.findings.words import some
from shardmend.formats.deepspeed.files import Model, ModelStates
from shardmend.formats.deepspeed.partitions import Dealt, Group, Joined, share_of
from shardmend.formats.deepspeed.ranks import Ranks, gather, optimizer_steps_for, version_of
from shardmend.formats.part import Folder, Request
from shardmend.storage.base import join
from shardmend.tensors.description import Copy, Description, Tensor, stored_whole
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.names import is_adapter_name, without_wrappers


def read_zero(tag: Folder, request: Request) -> Description:
    ranks = gather(tag, request)
    description = Description(f"DeepSpeed ZeRO-{ranks.stage or '1 or 2'}", world_size=ranks.world_size)
    description.files, description.ranks = list(ranks.files), ranks.files
    description.findings, description.restored = ranks.findings, ranks.restored
    first = ranks.first
    if first and ranks.model:
        description.step = first.step
        description.written_by = f"DeepSpeed {first.version}" + f", Lightning {first.lightning}" * bool(first.lightning)
        _describe(description, ranks, _with_bare_names(ranks.model), first.path)
        # The Trainer asks for this with every adapter, whose base is known to be elsewhere.
        if ranks.stage in (2, 3) and not first.lists_frozen and not any(map(is_adapter_name, description.weights)):
            description.omits_frozen = True
            message = "It was saved with exclude_frozen_parameters: any frozen weights are in no file."
            description.findings.append(catalogue.MISSING_TENSORS(message, first.path, severity="warning"))
        description.findings += _unequal_counts(ranks, first, description)
        if (named := re.search(r"global_step(\d+)$", tag.path)) and first.step < int(named[1]):
            description.suspect_files.add(first.path)
        if version_of(first) == (0, 16, 0):
            message = "This script of DeepSpeed 0.16.0 writes garbage and exits 0. The checkpoint is not affected."
            description.findings.append(
                catalogue.BAD_CONVERTER(message, join(tag.storage.parent(tag.path), "zero_to_fp32.py"))
            )
    else:
        _describe_by_neighbour(description, ranks, request)
    for table in (ranks.model_states, ranks.optimizer_states):
        for states in table.values():
            description.records += states.records
            description.findings += states.findings
    description.findings = [_with_tensors(finding, description, ranks) for finding in description.findings]
    description.undated = all(states.step is None for states in ranks.optimizer_states.values())
    description.has_optimizer = any(states.has_state for states in ranks.optimizer_states.values())
    return description


def _with_tensors(finding: Finding, description: Description, ranks: Ranks) -> Finding:
    """Name the weights of which a faulty file's rank holds a part."""
    rank = ranks.files.get(finding.file or "")
    if rank is None or finding.severity != "error" or finding.tensors:
        return finding
    in_optimizer = (finding.file or "").endswith("optim_states.pt")
    frozen = set(ranks.model.frozen if ranks.model else ())
    names = [
        name
        for name, tensor in description.stored_weights().items()
        if isinstance(rule := tensor.copies[0].pieces, (Joined, Dealt))
        and rule.involves(rank)
        and in_optimizer != (name in frozen)
    ]
    return replace(finding, tensors=tuple(names))


def _describe_by_neighbour(description: Description, ranks: Ranks, request: Request) -> None:
    """Without model states the masters have no shapes. Another step's serve if every name and size agrees."""
    description.names_complete = False
    held = list(ranks.optimizer_states.values())
    if ranks.stage == 3 or len(held) < ranks.world_size:
        return
    sizes: dict[tuple[int, str], int] = defaultdict(int)
    for states in held:
        for index, slices in enumerate(states.slices):
            for name, numel in slices.items():
                sizes[index, name] += numel
    in_order = sorted(sizes.items(), key=lambda item: item[0][0])
    for folder in request.neighbours():
        theirs = gather(folder, Request(optimizer=False)) if "mp_rank_00_model_states.pt" in folder.entries else Ranks()
        if not (theirs.model and theirs.first and theirs.world_size == ranks.world_size):
            continue
        listed = [
            ((index, n), prod(shape)) for index, group in enumerate(theirs.model.groups) for n, shape in group.items()
        ]
        if listed == in_order:
            model, _ = _with_bare_names(theirs.model)
            description.weights = dict(_trained(description, ranks, model._replace(module={})))
            owners = {model.storages.get(name): name for name in description.weights}
            for name in model.module.keys() - description.weights.keys():
                if owner := owners.get(model.storages[name]):
                    description.weights[name] = description.weights[owner]._replace(tied_to=owner)
            description.absent = [name for name in model.module if name not in description.weights]
            description.names_complete = True
            message = "The shapes are taken from this file of another step. The masters' own names and sizes agree."
            description.findings.append(catalogue.BORROWED(message, theirs.first.path, severity="note"))
            return


def _unequal_counts(ranks: Ranks, model: ModelStates, description: Description) -> list[Finding]:
    """All optimizer files may be of another step than the model states. Or the optimizer was started afresh."""
    steps = (states.step for states in ranks.optimizer_states.values())
    step, expected = (
        next((step for step in steps if step is not None and not isnan(step)), None),
        optimizer_steps_for(model),
    )
    if step is None or step in expected:
        return []
    older = [states.path for states in ranks.optimizer_states.values()] if step < expected[0] else [model.path]
    description.suspect_files.update(older)
    if ranks.stage != 3:  # comparing the masters with their 16-bit copy will decide
        return []
    message = (
        f"The model states are from step {model.step}, and the optimizer has taken {step:.0f} steps. Unless it was "
        "started afresh on a resume, the weights are from another save."
    )
    return [catalogue.MIXED_STEPS(message, model.path, severity="warning")]


def _with_bare_names(model: Model) -> tuple[Model, dict[str, str]]:
    """`state_dict` drops some wrappers from its names and `named_parameters` keeps them. Drop them everywhere."""
    named = [*(name for group in model.groups for name in group), *model.frozen, *model.buffers, *model.shared]
    bare = without_wrappers(dict.fromkeys([*named, *model.shared.values()])) | without_wrappers(model.module)
    return Model(
        {bare[name]: array for name, array in model.module.items()},
        {bare[name]: storage for name, storage in model.storages.items()},
        model.other_entries,
        frozenset(bare[name] for name in model.buffers),
        [{bare[name]: shape for name, shape in group.items()} for group in model.groups],
        {bare[name]: shape for name, shape in model.frozen.items()},
        {bare[alias]: bare[name] for alias, name in model.shared.items()},
    ), bare


def _describe(description: Description, ranks: Ranks, renamed: tuple[Model, dict[str, str]], path: str) -> None:
    model, bare = renamed
    stored = dict(_trained(description, ranks, model))
    if ranks.stage == 3:
        stored |= _frozen_shares(ranks, model, bare)
    owners: dict[object, str | None] = {}
    for name in stored.keys() & model.storages.keys():
        owners[model.storages[name]] = None if model.storages[name] in owners else name
    # Before 0.10, stage 3 compared the addresses of empty stand-ins, and so listed ties that are none.
    listed = model.shared if ranks.stage != 3 or (ranks.first and version_of(ranks.first) >= (0, 10)) else {}

    for name, array in model.module.items():
        owner = owners.get(model.storages[name])
        if owner is None and name in listed and (not array.numel or array == model.module.get(listed[name])):
            owner = listed[name]
        if name in stored:
            description.weights[name] = stored[name]
        elif owner in stored:
            description.weights[name] = stored[owner]._replace(tied_to=owner)
        elif ranks.stage != 3 or name in model.buffers or array.numel > 1:
            stored[name] = description.weights[name] = stored_whole(
                array, "buffer" if name in model.buffers else "parameter"
            )
            if name in model.buffers and 0 not in ranks.model_states:
                copies = (stored[name].copies[0]._replace(origin="other rank"),)
                stored[name] = description.weights[name] = stored[name]._replace(copies=copies)
            owners[model.storages[name]] = name
        elif name not in model.shared or model.shared[name] in model.module:
            # Otherwise it is the second name of a frozen parameter that `exclude_frozen_parameters` left out.
            description.absent.append(name)
    description.weights |= {name: tensor for name, tensor in stored.items() if name not in description.weights}

    if description.absent:
        message = f"It has only empty stand-ins for {some(description.absent)}, which the optimizer did not hold."
        description.findings.append(catalogue.MISSING_TENSORS(message, path, tensors=description.absent))
    if model.other_entries:
        message = f"Entries that are no tensors are left out: {some(model.other_entries)}."
        description.findings.append(catalogue.NOT_INCLUDED(message, path, severity="warning"))


def _groups(ranks: Ranks, model: Model) -> list[Group]:
    """The groups, after rejecting each optimizer file that was cut from other parameters."""
    counts = [len(shapes) for shapes in model.groups]
    offered = (states.paddings for states in ranks.optimizer_states.values() if states.paddings)
    paddings = next((lists for lists in offered if list(map(len, lists)) == counts), None)
    groups = [
        Group(shapes, paddings[index] if paddings else None, ranks.stage or 2, ranks.world_size)
        for index, shapes in enumerate(model.groups)
    ]
    for rank, states in list(ranks.optimizer_states.items()):
        fitting = (group.fits(rank, flat) for group, flat in zip(groups, states.masters, strict=True))
        if len(states.masters) != len(groups) or states.paddings != paddings or not all(fitting):
            message = f"The file's weights are not rank {rank}'s share of the parameters that the model states list."
            ranks.reject(ranks.optimizer_states, rank, message)
    return groups


def _trained(description: Description, ranks: Ranks, model: Model) -> Iterator[tuple[str, Tensor]]:
    groups = _groups(ranks, model)
    held = [ranks.optimizer_states.get(rank) for rank in range(ranks.world_size)]
    for index, group in enumerate(groups):
        masters = [states.masters[index] if states else None for states in held]
        dtype = next((flat.dtype for flat in masters if flat), FLOAT32)
        for name, shape in group.shapes.items():
            copies = [Copy(dtype, group.pieces(name, masters))]
            rounded = model.module.get(name)
            if ranks.stage != 3 and rounded and rounded.shape == shape and rounded.dtype.castable:
                copies += stored_whole(rounded).copies
            yield name, Tensor(shape, tuple(copies), "parameter")

        by_rank = [states.moments[index] if states else {} for states in held]
        for key in dict.fromkeys(key for moments in by_rank for key in moments):
            flats = [moments.get(key) for moments in by_rank]
            flats = [flat if flat and group.fits(rank, flat) else None for rank, flat in enumerate(flats)]
            for first in [flat for flat in flats if flat][:1]:
                for name, shape in group.shapes.items():
                    copy = Copy(first.dtype, group.pieces(name, flats))
                    description.optimizer[f"{name}.{key}"] = Tensor(shape, (copy,), "moment")


def _frozen_shares(ranks: Ranks, model: Model, bare: dict[str, str]) -> dict[str, Tensor]:
    """Stage 3 keeps each rank's share of a frozen parameter in that rank's model states."""
    shares = {}
    for rank, states in list(ranks.model_states.items()):
        arrays = {bare.get(name, name): array for name, array in states.fragments.items()}
        if arrays.keys() == model.frozen.keys() and all(
            array.strides is None and array.numel == share_of(prod(model.frozen[name]), ranks.world_size)
            for name, array in arrays.items()
        ):
            shares[rank] = arrays
        else:
            message = f"The file's frozen weights are not rank {rank}'s share of the parameters that it lists."
            ranks.reject(ranks.model_states, rank, message)
    tensors = {}
    for name, shape in model.frozen.items():
        flats = [shares[rank][name] if rank in shares else None for rank in range(ranks.world_size)]
        dtype = next((flat.dtype for flat in flats if flat), FLOAT32)
        tensors[name] = Tensor(shape, (Copy(dtype, Dealt(flats, 0, prod(shape))),), "parameter")
    return tensors
