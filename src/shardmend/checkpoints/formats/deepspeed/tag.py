"""A tag folder as one description, whichever kinds of parallelism cut the model up."""

import re
from collections import Counter
from functools import partial
from math import isnan

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed import module_files, slices, unpartitioned
from shardmend.checkpoints.formats.deepspeed.ranks import Ranks, TagFiles, gather
from shardmend.checkpoints.formats.deepspeed.shares import EXPERT
from shardmend.checkpoints.formats.deepspeed.universal import add_universal
from shardmend.checkpoints.formats.deepspeed.zero import describe_slice, with_bare_names
from shardmend.checkpoints.formats.named_files import read_named
from shardmend.checkpoints.formats.part import MAX_RANKS, Folder, ReadOptions
from shardmend.checkpoints.metadata import Layout, Parallelism
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, unsupported_layout_error
from shardmend.findings.formatting import format_names
from shardmend.tensors.optimizer import OptimizerState
from shardmend.tensors.positions import shape_of

_EXPERT_GROUP = re.compile(r"ep_size_([1-9]\d{0,3})")
_EXPERT_OPTIMIZER = re.compile(r"expp_rank_\d+_mp_rank_00_optim_states\.pt")


def read_tag(tag: Folder, request: ReadOptions) -> MetadataBuilder:
    found = TagFiles(tag, request)
    if found.first and found.slices * found.first.world_size > MAX_RANKS:
        raise unsupported_layout_error(tag.path, f"a checkpoint of more than {MAX_RANKS:,} ranks")
    every = [gather(found, index) for index in range(found.slices)]
    _reject_stale_slices(every)
    parts = [describe_slice(found, ranks, request) for ranks in every]
    models = [ranks.model for ranks in every if ranks.model]
    buffers = {name for model in models for name in with_bare_names(model)[0].buffers}
    has_experts = found.first.experts if found.first else any(map(module_files.EXPERT_FILE.fullmatch, tag.entries))
    if has_experts and (found.slices > 1 or found.is_universal):
        raise unsupported_layout_error(
            tag.path, "a mixture-of-experts checkpoint that is also universal, or cut in another way"
        )
    if found.first.is_pipeline if found.first else any(map(module_files.LAYER_FILE.fullmatch, tag.entries)):
        metadata = _pipeline(found, every, parts, buffers, request)
    elif has_experts:
        metadata = _with_experts(found, every[0], parts[0], buffers)
    else:
        for ranks, part in zip(every, parts, strict=True):
            if optimizer := _whole_optimizer(found, ranks, part):
                unpartitioned.attach(tag.storage, part, optimizer, _parameters(part))
        metadata = _tensor_parallel(found, every, parts) if found.slices > 1 else parts[0]
    if found.is_universal:
        metadata.layout = Layout("DeepSpeed universal")
        add_universal(metadata, tag, models, request)
    return metadata


def _reject_stale_slices(every: list[Ranks]) -> None:
    votes = Counter(ranks.first.step for ranks in every if ranks.first)
    step = max(votes, key=lambda step: (votes[step], step), default=None)
    for ranks in every:
        if ranks.first and ranks.first.step != step:
            message = f"The file is from step {ranks.first.step}, and the other slices of the model from step {step}."
            for rank in list(ranks.model_states):
                ranks.reject(ranks.model_states, rank, message)
            ranks.model = None
    # All the optimizer states of one slice may be stale together, and agree with each other.
    counts = Counter(states.step for ranks in every for states in ranks.optimizer_states.values())
    dated = {count: number for count, number in counts.items() if count is not None and not isnan(count)}
    right = max(dated, key=lambda count: (dated[count], count), default=None)
    for ranks in every:
        for rank, states in list(ranks.optimizer_states.items()):
            if states.step in dated and states.step != right:
                message = (
                    f"The file is from optimizer step {states.step:.0f}, and the checkpoint from step {right:.0f}."
                )
                ranks.reject(ranks.optimizer_states, rank, message)


def _parameters(metadata: MetadataBuilder) -> list[str]:
    stored = [(name, tensor) for name, tensor in metadata.weights.items() if tensor.tied_to is None]
    return [name for name, tensor in stored if tensor.role == "parameter" and tensor.dtype.castable]


def _whole_optimizer(found: TagFiles, ranks: Ranks, metadata: MetadataBuilder) -> OptimizerState | None:
    """The optimizer in the model states, where ZeRO did not cut it up."""
    if ranks.first is None or ranks.first.is_partitioned:
        return None
    try:
        with checked.parsing(ranks.first.path):
            file = found.opener.open(ranks.first.path)
            optimizer = unpartitioned.read_optimizer(metadata, file)
            metadata.findings += file.findings()
            return optimizer
    except DamagedFileError as fault:
        metadata.findings.append(fault.finding)
        return None


def _name_parallelism(metadata: MetadataBuilder, kind: Parallelism) -> None:
    metadata.layout = Layout(f"{metadata.layout.label}, {kind} parallel")
    if metadata.engine:
        metadata.engine = metadata.engine._replace(parallelism=kind)


def _tensor_parallel(found: TagFiles, every: list[Ranks], parts: list[MetadataBuilder]) -> MetadataBuilder:
    first = next((ranks.first for ranks in every if ranks.first), None)
    if first is None:
        for part in parts:  # shapes from another step's model states do not say how the slices join
            part.weights, part.absent, part.names_complete = {}, [], False
        return slices.join(parts, slices.replicated)
    with checked.parsing(first.path):
        info = found.opener.open(first.path).value.get("universal_checkpoint_info")
    metadata = slices.join(parts, slices.TensorParallel(first.path, info, len(parts)))
    _name_parallelism(metadata, "tensor")
    return metadata


def _pipeline(
    found: TagFiles, every: list[Ranks], parts: list[MetadataBuilder], buffers: set[str], request: ReadOptions
) -> MetadataBuilder:
    pairs = zip(every, parts, strict=True)
    optimizers = [optimizer for ranks, part in pairs if (optimizer := _whole_optimizer(found, ranks, part))]
    metadata = slices.join(parts, slices.replicated)
    _name_parallelism(metadata, "pipeline")
    metadata.in_order = False
    if found.is_universal:  # it keeps no layer's file
        metadata.absent += sorted(buffers)
        message = (
            "ds_to_universal keeps only a pipeline's trained parameters, and no "
            f"{format_names(buffers) or 'frozen ones'}."
        )
        if buffers:
            finding = catalogue.MISSING_TENSORS(message, found.tag.path)
        else:
            finding = catalogue.MISSING_TENSORS(message, found.tag.path, severity="warning", heuristic=True)
            metadata.omits_frozen = True
        metadata.findings.append(finding)
        return metadata
    module_files.add_layers(metadata, found.tag, buffers, request)
    if optimizers:
        optimizer, names = unpartitioned.join_stages(optimizers), _parameters(metadata)
        held = Counter(metadata.weights[name].shape for name in names)
        if not optimizer.is_flat and (lacking := Counter(filter(None, map(shape_of, optimizer.state.values()))) - held):
            message = f"The optimizer has {lacking.total()} parameters that no layer's file holds."
            metadata.findings.append(catalogue.MISSING(message, found.tag.path))
            metadata.names_complete = False
        unpartitioned.attach(found.tag.storage, metadata, optimizer, names)
    return metadata


def _with_experts(found: TagFiles, ranks: Ranks, metadata: MetadataBuilder, buffers: set[str]) -> MetadataBuilder:
    _name_parallelism(metadata, "expert")
    metadata.in_order, tag = False, found.tag
    if ranks.first is None:
        metadata.names_complete = False
        return metadata
    module_files.add_experts(metadata, tag, ranks.first.experts, buffers)
    if not ranks.first.is_partitioned:
        _add_expert_optimizers(metadata, tag, ranks.first.experts)
    elif not ranks.optimizer_states:  # only they say how many slices there were, and so which experts had masters
        metadata.frozen = None
        unpartitioned.lose_masters(metadata, _parameters(metadata))
    return metadata


def _add_expert_optimizers(metadata: MetadataBuilder, tag: Folder, counts: list[int]) -> None:
    """Without ZeRO, each slice of the experts has a file with its whole optimizer. Its groups say how many."""
    on_disk, scratch = list(filter(_EXPERT_OPTIMIZER.fullmatch, tag.files())), MetadataBuilder()
    glanced = read_named(tag, on_disk, partial(unpartitioned.read_optimizer, scratch), scratch)
    labels = (str(group.settings.get("name")) for held in glanced.values() if held for group in held.groups)
    sizes = {int(match[1]) for match in map(_EXPERT_GROUP.fullmatch, labels) if match}
    files = [f"expp_rank_{number}_mp_rank_00_optim_states.pt" for number in range(max(sizes, default=1))]
    optimizers = read_named(tag, files, partial(unpartitioned.read_optimizer, metadata), metadata)
    experts = {name: EXPERT.fullmatch(name) for name in _parameters(metadata)}
    layers = dict(zip(dict.fromkeys(match[1] for match in experts.values() if match), counts, strict=False))
    # Layers that are cut in different ways have no one slice for a file, and so nothing fits.
    slice_of = {
        n: int(m[2]) * len(files) // (layers.get(m[1]) or 1) if len(sizes) == 1 else -1 for n, m in experts.items() if m
    }
    for number, file in enumerate(files):
        if optimizer := optimizers.get(file):
            unpartitioned.attach(
                tag.storage, metadata, optimizer, [n for n in experts if slice_of.get(n, number) == number]
            )
    if len(optimizers) < len(files) or len(sizes) > 1:
        attached = {name for held in metadata.optimizers for name in held.state}
        unpartitioned.lose_masters(metadata, [name for name in experts if name not in attached])
    if metadata.optimizers:
        metadata.optimizers = [slices.join_optimizers(metadata.optimizers, {})]
