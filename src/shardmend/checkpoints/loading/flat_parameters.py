"""Restores the names and shapes of FSDP1's flat parameters, from a config or another copy of the model.

FSDP1 joins the parameters of each wrapped unit, in the model's order, into one flat parameter. The root unit gets
all that are in no other unit. With `use_orig_params` each rank also has, by name, its flat shard of every parameter.
"""

from collections.abc import Collection, Mapping
from itertools import accumulate
from math import prod

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.checkpoints.metadata import Layout
from shardmend.findings import catalogue
from shardmend.findings.errors import UnreadableError
from shardmend.findings.finding import only_errors
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.conversions import to_saved
from shardmend.models.families import Config, expected_model, is_from_transformers_5
from shardmend.models.names import FLAT_PARAMETER
from shardmend.models.order import is_order_known
from shardmend.tensors.chunks import Shape
from shardmend.tensors.slicing import unflatten
from shardmend.tensors.tensor import Copy, Tensor
from shardmend.tensors.views import stored_views

_LOCAL_STATE = Layout("FSDP local state dict")
_PER_RANK = Layout("FSDP per-rank pieces", has_custom_file_names=True)
_ADD_CONFIG = "Put the config.json that the model was trained with in the same folder."


def group_by_unit(shapes: Mapping[str, Shape], units: Collection[str]) -> dict[str, dict[str, Shape]]:
    """Assign each parameter to the innermost FSDP unit around it. A unit is named by its prefix, with the dot."""
    members: dict[str, dict[str, Shape]] = {unit: {} for unit in units}
    for name, shape in shapes.items():
        prefixes = [name[: index + 1] for index, char in enumerate(name) if char == "."]
        unit = next((prefix for prefix in reversed(prefixes) if prefix in members), "")
        members.setdefault(unit, {})[name] = shape
    return members


def flat_offsets(shapes: Mapping[str, Shape], numel: int, world_size: int) -> dict[str, int]:
    """Return where each parameter starts in a flat one. Empty unless they add up to `numel`, padded or not."""
    *offsets, total = accumulate(map(prod, shapes.values()), initial=0)
    padding = -total % world_size
    return dict(zip(shapes, offsets, strict=True)) if numel in (total, total + padding) else {}


def split_flat_parameters(builder: MetadataBuilder, path: str, config: Config | None) -> None:
    """Replace the flat parameters of a local state dict, one for each unit, by the model's own parameters."""
    flat = {match[1]: builder.weights[match[0]] for match in map(FLAT_PARAMETER.fullmatch, builder.weights) if match}
    if not flat:
        return
    for shapes in _candidate_models(path, config):
        parameters = {}
        for unit, members in group_by_unit(shapes, flat).items():
            offsets = flat_offsets(members, flat[unit].numel, builder.world_size or 1) if unit in flat else {}
            if not offsets:
                break
            for name, offset in offsets.items():
                parameters[name] = unflatten(flat[unit], offset, shapes[name])._replace(role="parameter")
        else:
            others = {name: tensor for name, tensor in builder.weights.items() if not FLAT_PARAMETER.fullmatch(name)}
            builder.weights = {name: parameters[name] for name in shapes} | others
            builder.layout, builder.flat_shards = _LOCAL_STATE, None
            return
    message = f"{path} is an FSDP local state dict whose flat parameters are not those of the model in config.json."
    raise UnreadableError(message, _ADD_CONFIG)


def _candidate_models(path: str, config: Config | None) -> list[dict[str, Shape]]:
    """Return the parameters, in order, of the config's model and of its body alone."""
    problem = f"{path} is an FSDP local state dict, which stores no names or shapes"
    if config is None:
        raise UnreadableError(f"{problem}, and there is no config.json to derive them from.", _ADD_CONFIG)
    expected = expected_model(config) if is_order_known(config) else None
    if not expected or not expected.parameter_count:
        raise UnreadableError(
            f"{problem}, and the order of its family's parameters is not known.",
            "Load it with FSDP on the same number of ranks, and save a full or sharded state dict.",
        )
    model = {name: shape or () for name, shape in expected.parameters.items()}
    if expected.head and not is_from_transformers_5({"transformers_version": "5", **config}):
        # In Transformers 4, a head has the same name in memory as in a saved model.
        saved_name = next(iter(to_saved(config, stored_views({expected.head: ()}))))
        model = {saved_name if name == expected.head else name: shape for name, shape in model.items()}
    body = {name.removeprefix(expected.body): shape for name, shape in model.items() if name.startswith(expected.body)}
    return [model, body]


def unflatten_shards(builder: MetadataBuilder, path: str, expected: Mapping[str, Shape]) -> None:
    """Give their shapes to parameters that each rank saved a flat shard of. They are whole only if the sizes add up."""
    if not builder.flat_shards:
        return
    vectors = {name: tensor for name, tensor in builder.weights.items() if len(tensor.shape) == 1}
    vectors = {name: tensor for name, tensor in vectors.items() if tensor.dtype.castable}
    if unknown := [name for name in vectors if name not in expected]:
        raise UnreadableError(
            f"{path} holds flattened shards of each parameter, and nothing gives the shape of {format_names(unknown)}.",
            "Name the model that training started from with --base, or put its config.json in the same folder.",
        )
    incomplete = []
    for name, tensor in vectors.items():
        shape, copies = expected[name], tensor.copies
        if tensor.numel > prod(shape):
            message = f"The shards of {shorten(name)} in {path} have more elements than its shape, {list(shape)}."
            raise UnreadableError(message, _ADD_CONFIG)
        if tensor.numel < prod(shape):
            incomplete.append(name)
            copies = (Copy(tensor.dtype, chunks=()),)
        builder.weights[name] = Tensor(shape, copies, "parameter")
    builder.layout = _LOCAL_STATE if builder.flat_shards == "local state" else _PER_RANK
    if incomplete and not only_errors(builder.findings):
        message = f"The last ranks' files are missing: the shards of {format_names(incomplete)} have too few elements."
        builder.findings.append(catalogue.MISSING(message, path, tensors=incomplete))
    if builder.flat_shards == "parameters":
        message = "Each rank saved only its flattened shards of the parameters, which no framework loads as a model."
        builder.findings.append(catalogue.FLAT_PIECES(message, path))
