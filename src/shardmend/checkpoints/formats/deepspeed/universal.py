"""What `ds_to_universal` writes: the model states, and for each parameter a folder of whole tensors in `zero`.

Only trained parameters are taken from there. The files of the others are copies of the module, cast to fp32.
"""

from functools import partial

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchFile, is_tensor
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.engine import add_optimizer
from shardmend.checkpoints.formats.deepspeed.files import Model
from shardmend.checkpoints.formats.deepspeed.slices import join_optimizers
from shardmend.checkpoints.formats.deepspeed.zero import with_bare_names
from shardmend.checkpoints.formats.named_files import read_named
from shardmend.checkpoints.formats.part import Folder, ReadOptions
from shardmend.checkpoints.formats.state_extraction import extract_state
from shardmend.checkpoints.metadata import share_copies_with_ties
from shardmend.findings import catalogue
from shardmend.frameworks import deepspeed_config
from shardmend.storage.base import stays_inside
from shardmend.tensors.chunks import StoredArray
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.geometry import single_chunk
from shardmend.tensors.tensor import Copy, Tensor

_MOMENTS = ("exp_avg", "exp_avg_sq")
_COMMON = "optimizer_state.pt"


def add_universal(metadata: MetadataBuilder, tag: Folder, models: list[Model], request: ReadOptions) -> None:
    zero, known = tag.child("zero"), len(metadata.files)
    spelled = {with_bare: name for model in models for with_bare, name in _trained(model)}
    steps: dict[str, object] = {}
    has_steps = any(
        stays_inside(name) and tag.storage.stat(zero.path_of(f"{name}/step.pt")) for name in spelled.values()
    )
    for name, stored in spelled.items():
        if not stays_inside(stored):
            raise checked.outside(tag.path, stored)
        folder, tensor = Folder(tag.storage, zero.path_of(stored), {}), metadata.weights[name]
        for key in ("fp32", *_MOMENTS * request.optimizer):
            array = read_named(folder, [f"{key}.pt"], partial(_array, tensor), metadata).get(f"{key}.pt")
            copy = Copy(array.dtype, single_chunk(array)) if array else Copy(FLOAT32, ())
            if key == "fp32":
                metadata.weights[name] = tensor._replace(copies=(copy, *tensor.copies[1:]))
            else:
                metadata.optimizer_tensors[f"{name}.{key}"] = Tensor(tensor.shape, (copy,), "moment")
        if request.optimizer and has_steps:
            steps[name] = read_named(folder, ["step.pt"], lambda file: extract_state(file, file.value), metadata).get(
                "step.pt"
            )
    metadata.weights = share_copies_with_ties(metadata.weights)
    if models and deepspeed_config.is_round_robin(models[0].config, 2):
        message = "The run used round_robin_gradients, under which ds_to_universal mixes up the parameters."
        fix = "If its copies disagree, use the checkpoint that this was converted from."
        metadata.findings.append(catalogue.BAD_CONVERTER(message, tag.path, fix=fix))
        metadata.suspect_files.update(metadata.files[known:])
    if request.optimizer:
        metadata.has_optimizer = True
        read_named(zero, [_COMMON], partial(_carry, metadata, models, steps), metadata)


def _trained(model: Model) -> list[tuple[str, str]]:
    bare = with_bare_names(model)[1]
    return [(bare[name], name) for group in model.groups for name in group]


def _array(parameter: Tensor, file: TorchFile) -> StoredArray:
    """Stage 3 leaves it flat."""
    array = file.array(file.value if is_tensor(file.value) else file.value["param"])
    if array.shape == (parameter.numel,) and array.strides is None:
        array = array.view(0, parameter.shape)
    if array.shape != parameter.shape or not array.dtype.castable:
        raise ValueError(f"it holds a tensor of shape {list(array.shape)}, not {list(parameter.shape)}")
    return array


def _carry(metadata: MetadataBuilder, models: list[Model], steps: dict[str, object], file: TorchFile) -> None:
    if metadata.engine is None:
        return
    stage = file.value.get("zero_stage", 1)
    stage = checked.count(stage if isinstance(stage, int) else stage.args[0], "its ZeRO stage")
    metadata.engine = metadata.engine._replace(stage=stage, tag=metadata.engine.tag.removesuffix("_universal"))
    for model in models:
        groups = with_bare_names(model)[0].groups
        add_optimizer(metadata, file, file.value, [(flat, list(group)) for flat, group in enumerate(groups)])
    optimizer = join_optimizers(metadata.optimizers, {})
    for name in (str(name) for group in optimizer.groups for name in group.members):
        state = optimizer.state.setdefault(name, {})
        state |= {key: metadata.optimizer_tensors[f"{name}.{key}"] for key in _MOMENTS}
        state |= {"step": steps[name]} if steps.get(name) is not None else {}
    metadata.optimizers = [optimizer]
