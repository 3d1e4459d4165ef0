"""Saves that look fine and will not load: stand-ins and flat pieces where whole tensors belong."""

import re
from collections.abc import Iterable, Mapping
from math import prod

from shardmend.architectures.families import Config
from shardmend.architectures.fit import Fit, is_rebuilt_buffer
from shardmend.architectures.ties import is_embedding_name
from shardmend.architectures.wrappers import match_base
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding
from shardmend.findings.words import counted, some
from shardmend.tensors.description import Copy, Description, Tensor
from shardmend.tensors.pieces import Shape

_OWN_PARAMETER = re.compile(r"(^|\.)(weight|bias)$")


def looks_flat(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is a stand-in or a flat piece by its name and shape alone."""
    return len(tensor.shape) == 1 and (_is_stand_in(name, tensor.numel, None) or _is_flat(name, tensor.numel, None))


def restore_shapes(part: Description, path: str, known: Mapping[str, Shape]) -> None:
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
        message = f"It holds rank 0's flat pieces in place of whole tensors: {some(found)}."
        part.findings.append(catalogue.FLAT_ROOT(message, file, tensors=flat + empty))
    else:
        message = f"It holds empty stand-ins in place of {some(empty)}."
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


def differences(model: Fit, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """How the weights differ from the config's model, other than by being absent."""
    found = {
        name: f"{name} is {list(weights[name].shape)}, not {list(shape)}"
        for name, shape in model.shapes.items()
        if name in weights and weights[name].shape != shape
    }
    if model.surplus_layers or (model.missing and model.foreign):
        found |= {name: f"it has no {name}" for name in model.foreign[:1]}
        found |= {name: f"it needs {name}" for name in model.missing[:1]}
    return found


def judge_against_config(description: Description, path: str, config_path: str, model: Fit, *, is_export: bool) -> None:
    description.expected_names, description.was_compared = frozenset(model.shapes), True
    found = differences(model, description.weights)
    missing = [name for name in model.missing if name not in description.absent]
    is_by_design = description.omits_frozen or description.may_omit_frozen
    if found and description.shapes_inferred:
        message = f"The pieces do not add up to the model of config.json: {some(found.values(), 2)}."
        description.findings.append(catalogue.MISSING(f"{message} The last ranks' files are missing.", path))
        for name, tensor in list(description.weights.items()):
            shape = model.shapes.get(name, ())
            if shape and shape[1:] == tensor.shape[1:] and shape[0] >= tensor.shape[0]:  # only rows are missing
                description.weights[name] = tensor._replace(shape=shape)
            else:
                del description.weights[name]
                description.absent.append(name)
    elif found:
        message = f"It describes another model than the weights are: {some(found.values(), 2)}."
        wrong_shapes = bool(found.keys() & model.shapes.keys() & description.weights.keys())
        error = is_export and wrong_shapes
        description.findings.append(
            catalogue.SHAPE_MISMATCH(message, config_path, tensors=found, severity="error" if error else "warning")
        )
    elif is_by_design and not is_export and description.names_complete:
        _name_omitted_weights(description, path, missing, "the model of config.json")
    elif missing:
        description.absent += missing
        if description.names_complete:
            message = f"No file holds {some(missing)}, which the model of config.json has."
            description.findings.append(catalogue.MISSING_TENSORS(message, path, tensors=missing))


def judge_against_base(description: Description, path: str, base: Mapping[str, Shape], config: Config | None) -> None:
    """Name the frozen weights that a save left out."""
    for match in match_base(description.weights, base, str((config or {}).get("model_type")))[:1]:
        description.was_compared = True
        missing = [name for name in match.missing if not is_rebuilt_buffer(name) and name not in description.absent]
        _name_omitted_weights(description, path, missing, "the base model")


def _name_omitted_weights(description: Description, path: str, omitted: list[str], reference: str) -> None:
    """Replace the warning that frozen weights may be left out by one that names them, or by none."""
    description.omitted = omitted
    description.findings = without_omission_warnings(description.findings)
    if omitted:
        message = f"It was saved without its frozen weights: no file holds {some(omitted)}, which {reference} has."
        finding = catalogue.MISSING_TENSORS(message, path, tensors=omitted, severity="warning", heuristic=True)
        description.findings.append(finding)


def without_omission_warnings(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings, less those that say that frozen weights were left out."""
    return [found for found in findings if not (found.id == catalogue.MISSING_TENSORS.id and found.heuristic)]


def judge_inferred_shapes(
    description: Description, path: str, config: Config | None, base: Mapping[str, Shape]
) -> None:
    """Without the last rank's pieces, every tensor just looks smaller. Compare with the vocabulary or a base model."""
    is_short = _is_cut_short(description, config, base)
    if is_short:
        message = "The tensors have fewer rows than the model has: the last ranks' files are missing."
        description.findings.append(catalogue.MISSING(message, path))
    if is_short or not description.names_complete:
        description.absent += description.weights
        description.weights = {}
    elif is_short is None:
        message = (
            f"These files store no full shapes, and no config.json gives them. If the run had more than "
            f"{counted(description.world_size or 1, 'rank')}, the tensors are cut short."
        )
        description.findings.append(catalogue.POSSIBLY_INCOMPLETE(message, path, heuristic=True))


def _is_cut_short(description: Description, config: Config | None, base: Mapping[str, Shape]) -> bool | None:
    """Return whether the tensors lack rows, or None if nothing says how many they should have."""
    weights, vocabulary = description.weights, (config or {}).get("vocab_size")
    rows = [tensor.shape[0] for name, tensor in weights.items() if is_embedding_name(name) and tensor.shape]
    if isinstance(vocabulary, int) and rows:
        return max(rows) < vocabulary
    for match in match_base(weights, base, str((config or {}).get("model_type")))[:1]:
        # Fine-tuning may resize an embedding or a head, but not most tensors.
        smaller = [name for name, theirs in match.names.items() if weights[name].numel < prod(base[theirs])]
        return 2 * len(smaller) > len(match.names)
    return None
