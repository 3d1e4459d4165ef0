"""FSDP1's flat storage, given back the names and shapes that a config or another model vouches for.

FSDP1 joins the parameters of each wrapped unit, in the model's order, into one flat parameter. The root unit gets
those that no other has. With `use_orig_params` each rank also has, by name, its flat piece of every parameter.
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
from shardmend.models.families import Config, parameters_from_config
from shardmend.models.names import FLAT_PARAMETER
from shardmend.models.order import in_module_order
from shardmend.models.ties import ties_embeddings
from shardmend.tensors.chunks import Shape
from shardmend.tensors.slicing import unflatten
from shardmend.tensors.tensor import Copy, Tensor

_LOCAL_STATE = Layout("FSDP local state dict")
_PER_RANK = Layout("FSDP per-rank pieces", has_custom_file_names=True)


def by_unit(shapes: Mapping[str, Shape], units: Collection[str]) -> dict[str, dict[str, Shape]]:
    """Each parameter goes to the innermost unit around it. A unit is named by its prefix, with the dot."""
    held: dict[str, dict[str, Shape]] = {unit: {} for unit in units}
    for name, shape in shapes.items():
        ends = [index + 1 for index, char in enumerate(name) if char == "."]
        held.setdefault(next((name[:end] for end in reversed(ends) if name[:end] in held), ""), {})[name] = shape
    return held


def starts_in(shapes: Mapping[str, Shape], numel: int, world_size: int) -> dict[str, int] | None:
    """Where each parameter starts in a flat one, if it is of their size, with or without its padding."""
    *starts, end = accumulate(map(prod, shapes.values()), initial=0)
    return dict(zip(shapes, starts, strict=True)) if numel in (end, end + -end % world_size) else None


def name_flat_parameters(part: MetadataBuilder, path: str, config: Config | None) -> None:
    """A local state dict has only each unit's flat parameter."""
    units = {match[1]: match[0] for match in map(FLAT_PARAMETER.fullmatch, part.weights) if match}
    if not units:
        return
    for shapes in _models(path, config):
        members = by_unit(shapes, units)
        starts = {
            unit: starts_in(held, part.weights[units[unit]].numel, part.world_size or 1) if unit in units else None
            for unit, held in members.items()
        }
        if all(starts.values()):
            cut = {
                name: unflatten(part.weights[units[unit]], start, shapes[name])._replace(role="parameter")
                for unit, places in starts.items()
                for name, start in (places or {}).items()
            }
            others = {name: tensor for name, tensor in part.weights.items() if name not in units.values()}
            part.weights, part.layout = {name: cut[name] for name in shapes} | others, _LOCAL_STATE
            part.flat_pieces = None
            return
    raise UnreadableError(
        f"{path} is an FSDP local state dict, and its flat parameters are not those of the model in config.json.",
        "Put the config.json that the model was trained with beside it.",
    )


def _models(path: str, config: Config | None) -> list[dict[str, Shape]]:
    """The parameters, in order, of the config's language model and of its bare body."""
    blueprint = parameters_from_config(config or {})
    if config is None or blueprint is None or not blueprint.family.head or not in_module_order(config, blueprint.body):
        why = "no config.json lies beside it" if config is None else "the order of its family's parameters is not known"
        raise UnreadableError(
            f"{path} is an FSDP local state dict, which has no names or shapes, and {why}.",
            "Load it with FSDP on as many ranks, and save a full or sharded state dict."
            if config
            else "Put the model's config.json beside it.",
        )
    body = {name: blueprint.body[name] for name in in_module_order(config, blueprint.body) or ()}
    model = {f"{blueprint.family.backbone}.{name}": shape for name, shape in body.items()}
    # Transformers 5 calls every head lm_head in memory.
    head = blueprint.family.head if str(config.get("transformers_version")).startswith("4.") else "lm_head.weight"
    return [model | ({} if ties_embeddings(config) else {head: body[blueprint.embedding]}), body]


def shape_flat_pieces(part: MetadataBuilder, path: str, known: Mapping[str, Shape]) -> None:
    """Each rank saved its `named_parameters()`: a flat piece of each. They are whole only if they add up."""
    if not part.flat_pieces:
        return
    vectors = [name for name, tensor in part.weights.items() if len(tensor.shape) == 1 and tensor.dtype.castable]
    if unknown := [name for name in vectors if name not in known]:
        raise UnreadableError(
            f"{path} holds flat pieces of each parameter, and nothing gives the shape of {format_names(unknown)}.",
            "Name the model that training started from with --base, or put its config.json beside the files.",
        )
    short = [name for name in vectors if part.weights[name].numel != prod(known[name])]
    if longer := [name for name in short if part.weights[name].numel > prod(known[name])]:
        raise UnreadableError(
            f"The pieces of {shorten(longer[0])} in {path} are more than its shape, {list(known[longer[0]])}, holds.",
            "Put the config.json that the model was trained with beside the files.",
        )
    for name in vectors:
        tensor = part.weights[name]
        part.weights[name] = Tensor(
            known[name], (Copy(tensor.dtype, ()),) if name in short else tensor.copies, "parameter"
        )
    part.layout = _LOCAL_STATE if part.flat_pieces == "local state" else _PER_RANK
    if short and not only_errors(part.findings):
        message = (
            f"The pieces of {format_names(short)} do not add up to their shapes: the last ranks' files are missing."
        )
        part.findings.append(catalogue.MISSING(message, path, tensors=short))
    if part.flat_pieces == "parameters":
        part.findings.append(
            catalogue.FLAT_PIECES("Each rank saved its flat pieces, which nothing loads as a model.", path)
        )
