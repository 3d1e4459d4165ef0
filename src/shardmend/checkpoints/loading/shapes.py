"""Saves that look fine and will not load: stand-ins and flat pieces where whole tensors belong."""

import re
from collections.abc import Iterable, Mapping
from math import prod

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count, format_names
from shardmend.models.config_match import ConfigMatch, is_rebuilt_buffer
from shardmend.models.families import Config
from shardmend.models.ties import is_embedding_name
from shardmend.models.wrappers import match_base
from shardmend.tensors.chunks import Shape
from shardmend.tensors.tensor import Copy, Tensor

_OWN_PARAMETER = re.compile(r"(^|\.)(weight|bias)$")


def looks_flat(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is a stand-in or a flat piece by its name and shape alone."""
    return len(tensor.shape) == 1 and (_is_stand_in(name, tensor.numel, None) or _is_flat(name, tensor.numel, None))


def restore_shapes(part: MetadataBuilder, path: str, known: Mapping[str, Shape]) -> None:
    """Give flat pieces their true shapes, which leaves gaps in them. `known` is from the config and the siblings."""
    vectors = {
        name: tensor.numel
        for name, tensor in part.weights.items()
        if len(tensor.shape) == 1 and tensor.role != "buffer"
    }
    empty = [name for name, numel in vectors.items() if _is_stand_in(name, numel, known.get(name))]
    flat = [name for name, numel in vectors.items() if name not in empty and _is_flat(name, numel, known.get(name))]
    if not empty and not flat:
        return
    # Only beside such damage is a short vector a piece, rather than a sign of another config.
    flat += [n for n, numel in vectors.items() if n not in {*empty, *flat} and numel < prod(known.get(n, (0,)))]
    file = part.files[0] if len(part.files) == 1 else path
    has_matrices = any(len(tensor.shape) > 1 for tensor in part.weights.values())
    if flat or has_matrices:
        found = [f"{name} is {list(part.weights[name].shape)}" for name in flat + empty]
        message = f"It holds rank 0's flat pieces in place of whole tensors: {format_names(found)}."
        part.findings.append(catalogue.FLAT_ROOT(message, file, tensors=flat + empty))
    else:
        message = f"It holds empty stand-ins in place of {format_names(empty)}."
        part.findings.append(catalogue.PLACEHOLDERS(message, file, tensors=empty))
    for name in flat + empty:
        tensor = part.weights[name]
        if name in known:
            copies = tensor.copies if name in flat else (Copy(tensor.dtype, ()),)
            part.weights[name] = Tensor(known[name], copies, tensor.role)
        else:
            del part.weights[name]
            part.absent.append(name)
    # With nothing to compare them with, other vectors may be pieces too.
    part.names_complete &= not flat or all(name in known for name in flat)


def _is_stand_in(name: str, numel: int, known: Shape | None) -> bool:
    """ZeRO-3 leaves shape [0], and before 0.6 left [1]."""
    if known is None:
        return numel == 0 and _OWN_PARAMETER.search(name) is not None
    return numel < prod(known) and (numel == 0 or (numel == 1 and len(known) > 1))


def _is_flat(name: str, numel: int, known: Shape | None) -> bool:
    if known is None:
        return is_embedding_name(name) or name.endswith("_proj.weight")
    return len(known) > 1 and 0 < numel <= prod(known)


def describe_differences(model: ConfigMatch, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """How the weights differ from the config's model, other than by being absent."""
    found = {
        name: f"{name} is {list(weights[name].shape)}, not {list(shape)}"
        for name, shape in model.shapes.items()
        if name in weights and weights[name].shape != shape
    }
    if model.has_extra_layers or (model.missing and model.unexpected):
        found |= {name: f"it has no {name}" for name in model.unexpected[:1]}
        found |= {name: f"it needs {name}" for name in model.missing[:1]}
    return found


def judge_against_config(
    metadata: MetadataBuilder, path: str, config_path: str, model: ConfigMatch, *, is_export: bool
) -> None:
    metadata.expected_names, metadata.was_compared = frozenset(model.shapes), True
    found = describe_differences(model, metadata.weights)
    missing = [name for name in model.missing if name not in metadata.absent]
    is_by_design = metadata.omits_frozen or metadata.may_omit_frozen
    if found and metadata.shapes_inferred:
        message = f"The pieces do not add up to the model of config.json: {format_names(found.values(), 2)}."
        metadata.findings.append(catalogue.MISSING(f"{message} The last ranks' files are missing.", path))
        for name, tensor in list(metadata.weights.items()):
            shape = model.shapes.get(name, ())
            if shape and shape[1:] == tensor.shape[1:] and shape[0] >= tensor.shape[0]:  # only rows are missing
                metadata.weights[name] = tensor._replace(shape=shape)
            else:
                del metadata.weights[name]
                metadata.absent.append(name)
    elif found:
        message = f"It describes another model than the weights are: {format_names(found.values(), 2)}."
        wrong_shapes = bool(found.keys() & model.shapes.keys() & metadata.weights.keys())
        error = is_export and wrong_shapes
        metadata.findings.append(
            catalogue.SHAPE_MISMATCH(message, config_path, tensors=found, severity="error" if error else "warning")
        )
    elif is_by_design and not is_export and metadata.names_complete:
        _name_omitted_weights(metadata, path, missing, "the model of config.json")
    elif missing:
        metadata.absent += missing
        if metadata.names_complete:
            message = f"No file holds {format_names(missing)}, which the model of config.json has."
            metadata.findings.append(catalogue.MISSING_TENSORS(message, path, tensors=missing))


def judge_against_base(metadata: MetadataBuilder, path: str, base: Mapping[str, Shape], config: Config | None) -> None:
    """Name the frozen weights that a save left out."""
    for match in match_base(metadata.weights, base, str((config or {}).get("model_type")))[:1]:
        metadata.was_compared = True
        missing = [name for name in match.missing if not is_rebuilt_buffer(name) and name not in metadata.absent]
        _name_omitted_weights(metadata, path, missing, "the base model")


def _name_omitted_weights(metadata: MetadataBuilder, path: str, omitted: list[str], reference: str) -> None:
    """Replace the warning that frozen weights may be left out by one that names them, or by none."""
    metadata.omitted = omitted
    metadata.findings = without_omission_warnings(metadata.findings)
    if omitted:
        message = (
            f"It was saved without its frozen weights: no file holds {format_names(omitted)}, which {reference} has."
        )
        finding = catalogue.MISSING_TENSORS(message, path, tensors=omitted, severity="warning", heuristic=True)
        metadata.findings.append(finding)


def without_omission_warnings(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings, less those that say that frozen weights were left out."""
    return [found for found in findings if not (found.id == catalogue.MISSING_TENSORS.id and found.heuristic)]


def judge_inferred_shapes(
    metadata: MetadataBuilder, path: str, config: Config | None, base: Mapping[str, Shape]
) -> None:
    """Without the last rank's pieces, every tensor just looks smaller. Compare with the vocabulary or a base model."""
    is_short = _is_cut_short(metadata, config, base)
    if is_short:
        message = "The tensors have fewer rows than the model has: the last ranks' files are missing."
        metadata.findings.append(catalogue.MISSING(message, path))
    if is_short or not metadata.names_complete:
        metadata.absent += metadata.weights
        metadata.weights = {}
    elif is_short is None:
        message = (
            f"These files store no full shapes, and no config.json gives them. If the run had more than "
            f"{format_count(metadata.world_size or 1, 'rank')}, the tensors are cut short."
        )
        metadata.findings.append(catalogue.POSSIBLY_INCOMPLETE(message, path, heuristic=True))


def _is_cut_short(metadata: MetadataBuilder, config: Config | None, base: Mapping[str, Shape]) -> bool | None:
    """Return whether the tensors lack rows, or None if nothing says how many they should have."""
    weights, vocabulary = metadata.weights, (config or {}).get("vocab_size")
    rows = [tensor.shape[0] for name, tensor in weights.items() if is_embedding_name(name) and tensor.shape]
    if isinstance(vocabulary, int) and rows:
        return max(rows) < vocabulary
    for match in match_base(weights, base, str((config or {}).get("model_type")))[:1]:
        # Fine-tuning may resize an embedding or a head, but not most tensors.
        smaller = [name for name, theirs in match.names.items() if weights[name].numel < prod(base[theirs])]
        return 2 * len(smaller) > len(match.names)
    return None
