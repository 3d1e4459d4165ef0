"""Reading what `ds_to_universal` writes: the model states and, in `zero`, a folder of whole tensors for each parameter.

Only trained parameters are read from `zero`. Its files for frozen ones just repeat the model states, cast to fp32.
"""

from functools import partial

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.torch_file import TorchFile, is_tensor
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.deepspeed.engine import add_optimizer
from shardmend.checkpoints.formats.deepspeed.files import Model, saved_stage
from shardmend.checkpoints.formats.deepspeed.model_parallel import join_optimizers
from shardmend.checkpoints.formats.file_sets import read_torch_files
from shardmend.checkpoints.formats.part import Folder, ReadOptions
from shardmend.checkpoints.formats.state_extraction import extract_state
from shardmend.checkpoints.metadata import share_copies_with_ties
from shardmend.findings import catalogue
from shardmend.frameworks import deepspeed_config
from shardmend.storage.base import is_safe_relative_path
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.geometry import single_chunk
from shardmend.tensors.tensor import Copy, Tensor

_MOMENTS = ("exp_avg", "exp_avg_sq")


def add_universal(metadata: MetadataBuilder, tag: Folder, models: list[Model], options: ReadOptions) -> None:
    """Add the master weights and the optimizer from the `zero` folder to what the model states gave."""
    zero, first_zero_file_index = tag.child("zero"), len(metadata.files)
    folders = {name: model.saved_names[name] for model in models for group in model.groups for name in group}
    for folder_name in folders.values():
        if not is_safe_relative_path(folder_name):
            raise checked.outside_path_error(tag.path, folder_name)
    has_steps = any(tag.storage.stat(zero.path_of(f"{folder_name}/step.pt")) for folder_name in folders.values())
    steps: dict[str, object] = {}
    for name, folder_name in folders.items():
        folder, weight = Folder(tag.storage, zero.path_of(folder_name), entries={}), metadata.weights[name]
        master = _read_copy(metadata, folder, "fp32.pt", weight)
        metadata.weights[name] = weight._replace(copies=(master, *weight.copies[1:]))
        if not options.optimizer:
            continue
        for key in _MOMENTS:
            moment = _read_copy(metadata, folder, f"{key}.pt", weight)
            metadata.optimizer_tensors[f"{name}.{key}"] = Tensor(weight.shape, (moment,), "moment")
        if has_steps:
            values = read_torch_files(folder, ["step.pt"], lambda file: extract_state(file, file.value), metadata)
            steps[name] = values.get("step.pt")
    metadata.weights = share_copies_with_ties(metadata.weights)
    # The run's stage is not known yet, so assume one in which round_robin_gradients has an effect.
    if models and deepspeed_config.is_round_robin(models[0].config, stage=2):
        message = "The run used round_robin_gradients, under which ds_to_universal mixes up the parameters."
        fix = "If the copies of a weight disagree, use the checkpoint that this one was converted from."
        metadata.findings.append(catalogue.BAD_CONVERTER(message, tag.path, fix=fix))
        metadata.suspect_files.update(metadata.files[first_zero_file_index:])
    if options.optimizer:
        metadata.has_optimizer = True
        read_torch_files(zero, ["optimizer_state.pt"], partial(_add_optimizer_state, metadata, models, steps), metadata)


def _read_copy(metadata: MetadataBuilder, folder: Folder, name: str, weight: Tensor) -> Copy:
    """Return the tensor in one file, or a copy without chunks if that file is lost."""

    def parse(file: TorchFile) -> Copy:
        array = file.array(file.value if is_tensor(file.value) else file.value["param"])
        if array.shape == (weight.numel,) and array.strides is None:  # stage 3 leaves it flat
            array = array.view(0, weight.shape)
        if array.shape != weight.shape or not array.dtype.castable:
            raise ValueError(f"it holds a tensor of shape {list(array.shape)}, not {list(weight.shape)}")
        return Copy(array.dtype, single_chunk(array))

    return read_torch_files(folder, [name], parse, metadata).get(name, Copy(FLOAT32, chunks=()))


def _add_optimizer_state(
    metadata: MetadataBuilder, models: list[Model], steps: dict[str, object], file: TorchFile
) -> None:
    if metadata.engine is None:
        return
    original_tag = metadata.engine.tag.removesuffix("_universal")
    metadata.engine = metadata.engine._replace(stage=saved_stage(file.value), tag=original_tag)
    for model in models:
        add_optimizer(metadata, file, file.value, enumerate(model.groups))
    optimizer = join_optimizers(metadata.optimizers, shardings={})
    for name in (str(name) for group in optimizer.groups for name in group.members):
        state = optimizer.state.setdefault(name, {})
        state |= {key: metadata.optimizer_tensors[f"{name}.{key}"] for key in _MOMENTS}
        if steps.get(name) is not None:
            state["step"] = steps[name]
    metadata.optimizers = [optimizer]
