"""The model states and ZeRO's partitions as logical tensors.

A trained parameter's authority is its fp32 master in the optimizer files. On stages 1 and 2 the `module` entry
holds it again, in the training precision. Buffers and frozen parameters have no master.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import prod

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.consistency import judge_model_states
from shardmend.checkpoints.formats.deepspeed.engine import add_training_state
from shardmend.checkpoints.formats.deepspeed.files import Model
from shardmend.checkpoints.formats.deepspeed.names import state_dict_names
from shardmend.checkpoints.formats.deepspeed.partitions import Flats, Zero2Chunks, Zero3Chunks, partition_numel
from shardmend.checkpoints.formats.deepspeed.ranks import Ranks, TagFiles, gather, version_of
from shardmend.checkpoints.formats.deepspeed.shares import Share, shares_of
from shardmend.checkpoints.formats.part import ReadOptions
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names
from shardmend.tensors.chunks import Chunk, StoredArray
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.tensor import Copy, Tensor, unsharded_tensor


def describe_slice(found: TagFiles, ranks: Ranks, request: ReadOptions) -> MetadataBuilder:
    """One slice of the model, as its model states and its ranks' optimizer states hold it."""
    stage = f"ZeRO-{ranks.stage or '1 or 2'}" if ranks.has_partitions else "without ZeRO"
    layout = Layout(f"DeepSpeed {stage}", zero_stage=(ranks.stage or None) if ranks.has_partitions else None)
    metadata = MetadataBuilder(layout, world_size=ranks.world_size, in_order=True)
    metadata.files, metadata.ranks = list(ranks.files), ranks.files
    metadata.findings, metadata.corrections = ranks.findings, ranks.restored
    first, shares = ranks.first, list[Share]()
    if first and ranks.model:
        metadata.step = first.step
        metadata.versions = {"DeepSpeed": first.version}
        if first.lightning:
            metadata.versions["Lightning"] = first.lightning
        model, bare = with_bare_names(ranks.model)
        shares = shares_of(ranks, model)
        _describe(metadata, ranks, model, bare, shares)
        judge_model_states(metadata, ranks, first, found.tag, request)
        if request.include_optimizer_state:
            add_training_state(metadata, found, ranks, model, bare, shares)
    else:
        _describe_by_neighbour(metadata, ranks, request)
    for table in (ranks.model_states, ranks.optimizer_states):
        for states in table.values():
            metadata.checksum_ranges += states.records
            metadata.findings += states.findings
    metadata.findings = [_with_tensors(finding, metadata, ranks, shares) for finding in metadata.findings]
    metadata.undated = ranks.has_partitions and all(s.step is None for s in ranks.optimizer_states.values())
    metadata.has_optimizer = any(states.has_state for states in ranks.optimizer_states.values())
    return metadata


def _with_tensors(finding: Finding, metadata: MetadataBuilder, ranks: Ranks, shares: list[Share]) -> Finding:
    """Name the weights of which a faulty file's rank holds a part."""
    rank = ranks.files.get(finding.file or "")
    if rank is None or finding.severity != "error" or finding.tensors:
        return finding
    if (finding.file or "").endswith("optim_states.pt"):
        parts = {name: share.holders.index(rank) for share in shares if rank in share.holders for name in share.names}
    else:
        parts = dict.fromkeys(metadata.frozen or (), rank)
    names = [
        name
        for name, tensor in metadata.weights.items()
        if name in parts
        and isinstance(rule := tensor.copies[0].chunks, (Zero2Chunks, Zero3Chunks))
        and rule.involves(parts[name])
    ]
    return replace(finding, tensors=tuple(names))


def _describe_by_neighbour(metadata: MetadataBuilder, ranks: Ranks, request: ReadOptions) -> None:
    """Without model states the masters have no shapes. Another step's serve if every name and size agrees."""
    metadata.names_complete = metadata.in_order = False
    held = list(ranks.optimizer_states.values())
    if ranks.stage == 3 or len(held) < ranks.world_size or len(set(held[0].partitions)) > 1:
        return
    sizes: dict[tuple[int, str], int] = defaultdict(int)
    for states in held:
        for index, slices in enumerate(states.slices):
            for name, numel in slices.items():
                sizes[index, name] += numel
    in_order = sorted(sizes.items(), key=lambda item: item[0][0])
    for folder in request.neighbours():
        has_them = f"mp_rank_{ranks.index:02}_model_states.pt" in folder.entries
        theirs = gather(TagFiles(folder, ReadOptions(optimizer=False)), ranks.index) if has_them else Ranks()
        if not (theirs.model and theirs.first and theirs.world_size == ranks.world_size):
            continue
        listed = [
            ((index, n), prod(shape)) for index, group in enumerate(theirs.model.groups) for n, shape in group.items()
        ]
        if listed == in_order:
            model, _ = with_bare_names(theirs.model)
            metadata.weights = dict(_trained(metadata, ranks, {}, shares_of(ranks, model)))
            owners = {model.storages.get(name): name for name in metadata.weights}
            for name in model.module.keys() - metadata.weights.keys():
                if owner := owners.get(model.storages[name]):
                    metadata.weights[name] = metadata.weights[owner]._replace(tied_to=owner)
            metadata.absent = [name for name in model.module if name not in metadata.weights]
            metadata.names_complete = True
            message = "The shapes are taken from this file of another step. The masters' own names and sizes agree."
            metadata.findings.append(catalogue.BORROWED(message, theirs.first.path, severity="note"))
            return


def with_bare_names(model: Model) -> tuple[Model, dict[str, str]]:
    """Return the model with one name for each weight, and that name for each of the spellings in its files."""
    bare = state_dict_names(model)
    return Model(
        {bare[name]: array for name, array in model.module.items()},
        {bare[name]: storage for name, storage in model.storages.items()},
        model.other_entries,
        frozenset(bare[name] for name in model.buffers),
        [{bare[name]: shape for name, shape in group.items()} for group in model.groups],
        {bare[name]: shape for name, shape in model.frozen.items()},
        {bare[alias]: bare[name] for alias, name in model.shared.items()},
        model.config,
    ), bare


def _describe(metadata: MetadataBuilder, ranks: Ranks, model: Model, bare: dict[str, str], shares: list[Share]) -> None:
    path = ranks.first.path if ranks.first else None
    stored = dict(_trained(metadata, ranks, model.module, shares))
    trained = set(stored)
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
            metadata.weights[name] = stored[name]
        elif owner in stored:
            metadata.weights[name] = stored[owner]._replace(tied_to=owner)
        elif ranks.stage != 3 or name in model.buffers or array.numel > 1:
            stored[name] = metadata.weights[name] = unsharded_tensor(
                array, "buffer" if name in model.buffers else "parameter"
            )
            if name in model.buffers and 0 not in ranks.model_states:
                copies = (stored[name].copies[0]._replace(origin="other rank"),)
                stored[name] = metadata.weights[name] = stored[name]._replace(copies=copies)
            owners[model.storages[name]] = name
        elif name not in model.shared or model.shared[name] in model.module:
            # Otherwise it is the second name of a frozen parameter that `exclude_frozen_parameters` left out.
            metadata.absent.append(name)
    metadata.weights |= {name: tensor for name, tensor in stored.items() if name not in metadata.weights}

    if shares:
        metadata.frozen = {name for name, tensor in stored.items() if tensor.role == "parameter"} - trained
    if metadata.absent:
        message = f"It has only empty stand-ins for {format_names(metadata.absent)}, which the optimizer did not hold."
        metadata.findings.append(catalogue.MISSING_TENSORS(message, path, tensors=metadata.absent))
    if model.other_entries:
        metadata.findings.append(catalogue.not_tensors(model.other_entries, path))


def _trained(
    metadata: MetadataBuilder, ranks: Ranks, module: dict[str, StoredArray], shares: list[Share]
) -> Iterator[tuple[str, Tensor]]:
    for share in shares:
        group, held = share.group, [ranks.optimizer_states.get(rank) for rank in share.holders]
        masters = [states.masters[share.flat] if states else None for states in held]
        dtype = next((flat.dtype for flat in masters if flat), FLOAT32)
        for name, shape in group.shapes.items():
            copies = [Copy(dtype, group.chunks(name, masters))]
            rounded = module.get(name)
            if ranks.stage != 3 and rounded and rounded.shape == shape and rounded.dtype.castable:
                copies += unsharded_tensor(rounded).copies
            yield name, Tensor(shape, tuple(copies), "parameter")
        # Every rank has the same kinds of state, so a slice of experts that has lost all its ranks has lost those.
        kinds = {
            key: flat.dtype
            for states in ranks.optimizer_states.values()
            for key, flat in states.moments[share.flat].items()
        }
        for key, dtype in kinds.items():
            flats = [states.moments[share.flat].get(key) if states else None for states in held]
            fits = group.fits
            chunks: Callable[[str, Flats], Iterable[Chunk]] = group.chunks
            if _holds_whole_matrices(ranks, share, flats):
                fits, chunks = group.fits_whole, group.chunks_from_whole
            fitting = [flat if flat and fits(part, flat) else None for part, flat in enumerate(flats)]
            for name, shape in group.shapes.items() if any(fitting) or not any(flats) else ():
                metadata.optimizer_tensors[f"{name}.{key}"] = Tensor(
                    shape, (Copy(dtype, chunks(name, fitting)),), "moment"
                )


def _holds_whole_matrices(ranks: Ranks, share: Share, flats: Flats) -> bool:
    """Whether this is Muon's momentum in whole matrices. With offloading or BF16_Optimizer, it is cut as any state."""
    if ranks.stage == 3 or not any(share.flat in states.muon_groups for states in ranks.optimizer_states.values()):
        return False
    return all(share.group.fits_whole(part, flat) for part, flat in enumerate(flats) if flat)


def _frozen_shares(ranks: Ranks, model: Model, bare: dict[str, str]) -> dict[str, Tensor]:
    """Stage 3 keeps each rank's share of a frozen parameter in that rank's model states."""
    shares = {}
    for rank, states in list(ranks.model_states.items()):
        arrays = {bare.get(name, name): array for name, array in states.fragments.items()}
        if arrays.keys() == model.frozen.keys() and all(
            array.strides is None and array.numel == partition_numel(prod(model.frozen[name]), ranks.world_size)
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
        tensors[name] = Tensor(shape, (Copy(dtype, Zero3Chunks(flats, 0, prod(shape))),), "parameter")
    return tensors
