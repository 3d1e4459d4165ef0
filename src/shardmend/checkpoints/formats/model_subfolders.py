"""Checkpoints that keep weights in subfolders: those of diffusers' training scripts and of Sentence Transformers.

diffusers' scripts save the model in a folder such as `unet`, its moving average in `unet_ema`, and Accelerate's state
beside them. Sentence Transformers saves its first module at the top, and each later one in a folder such as `2_Dense`.
"""

from collections.abc import Iterator
from functools import partial

from shardmend.checkpoints.formats import transformers_folder
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.formats.part import Folder, Part, ReadOptions
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError

DIFFUSERS_STEM = "diffusion_pytorch_model"
MODULE_LIST = "modules.json"
"""The file in which Sentence Transformers lists a model's modules."""
_AVERAGE_SUFFIX = "_ema"
_ACCELERATE_STATE = ("optimizer.bin", "random_states_")


def find(folder: Folder) -> Iterator[Part]:
    """Yield diffusers' model as the weights, and a moving average or a later module as state that a resume needs."""
    subfolders = [name for name in folder.folders() if not name.startswith(".")]
    if MODULE_LIST in folder.entries and any(transformers_folder.find(folder)):
        for name in subfolders:
            if name.partition("_")[0].isdigit() and (part := _weights_in(folder, name)):
                yield _as_support(folder, name, part)
        return
    has_average = any(name.endswith(_AVERAGE_SUFFIX) for name in subfolders)
    if not has_average and not any(name.startswith(_ACCELERATE_STATE) for name in folder.files()):
        return
    models = {name: part for name in subfolders if (part := _weights_in(folder, name))}
    trained = [name for name in models if not name.endswith(_AVERAGE_SUFFIX)]
    if len(trained) != 1 or not all(file.startswith(DIFFUSERS_STEM) for file in models[trained[0]].names):
        return
    part, average = models[trained[0]], trained[0] + _AVERAGE_SUFFIX
    average_path = folder.path_of(average) if average in subfolders else None
    yield Part("export", part.path, frozenset(trained), partial(_read_model, part, average_path))
    if average_path:
        yield _as_support(folder, average, models.get(average))


def _weights_in(folder: Folder, name: str) -> Part | None:
    try:
        return next(transformers_folder.find(folder.child(name)), None)
    except ShardmendError:  # the search for a checkpoint reports a folder that cannot be read
        return None


def _read_model(part: Part, average_path: str | None, options: ReadOptions) -> MetadataBuilder:
    metadata = part.read(options)
    metadata.layout = Layout("diffusers checkpoint", is_sharded=False)
    if average_path:
        message = "This is a moving average of the model's weights. `merge` writes the trained weights, and not these."
        fix = "To merge the moving average, give its path."
        metadata.findings.append(catalogue.NOT_INCLUDED(message, average_path, fix=fix))
    return metadata


def _as_support(folder: Folder, name: str, part: Part | None) -> Part:
    path = folder.path_of(name)
    return Part("support", path, frozenset([name]), partial(_read_as_support, path, part))


def _read_as_support(path: str, part: Part | None, options: ReadOptions) -> MetadataBuilder:
    """Read weights so that they are verified with the training state, and are not taken for the model's own."""
    if not options.optimizer:
        return MetadataBuilder()
    if part is None:
        return MetadataBuilder(findings=[catalogue.MISSING("The folder holds no weights.", path)])
    metadata = part.read(options)
    metadata.optimizer_tensors, metadata.weights = metadata.weights, {}
    return metadata
