"""Compares the stored tensors' names and shapes with those that the model should have.

This finds the saves that look fine and do not load: ZeRO-3's empty placeholders or FSDP's flat shards in place of whole
tensors, weights that were left out, and tensors that are too short because the last ranks' files are missing.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from math import prod

from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.findings import catalogue
from shardmend.findings.finding import Finding, Severity
from shardmend.findings.formatting import format_count, format_names
from shardmend.models.config_match import ConfigMatch, is_rebuilt_buffer
from shardmend.models.families import Config
from shardmend.models.ties import is_embedding_name
from shardmend.models.wrappers import BaseMatch, match_base
from shardmend.tensors.chunks import Shape
from shardmend.tensors.tensor import Copy, Tensor

_WEIGHT_OR_BIAS = re.compile(r"(^|\.)(weight|bias)$")


def looks_flat(name: str, tensor: Tensor) -> bool:
    """Return whether a tensor's name and shape alone show that it is a placeholder or a flat shard."""
    if len(tensor.shape) != 1:
        return False
    return _is_placeholder(name, tensor.numel, expected=None) or _is_flat_shard(name, tensor.numel, expected=None)


def _is_placeholder(name: str, numel: int, expected: Shape | None) -> bool:
    # ZeRO-3 leaves a tensor of shape [0] in the module. Before DeepSpeed 0.6 it left one of shape [1].
    if expected is None:
        return numel == 0 and _WEIGHT_OR_BIAS.search(name) is not None
    return numel < prod(expected) and (numel == 0 or (numel == 1 and len(expected) > 1))


def _is_flat_shard(name: str, numel: int, expected: Shape | None) -> bool:
    if expected is None:
        return is_embedding_name(name) or name.endswith("_proj.weight")
    return len(expected) > 1 and 0 < numel <= prod(expected)


def restore_shapes(builder: MetadataBuilder, path: str, expected: Mapping[str, Shape]) -> None:
    """Report placeholders and flat shards, and give them their expected shapes, of which they cover only a part."""
    weights = builder.weights
    vectors = {name: t.numel for name, t in weights.items() if len(t.shape) == 1 and t.role != "buffer"}
    placeholders = [name for name, numel in vectors.items() if _is_placeholder(name, numel, expected.get(name))]
    for name in placeholders:
        del vectors[name]
    shards = [name for name, numel in vectors.items() if _is_flat_shard(name, numel, expected.get(name))]
    if not placeholders and not shards:
        return
    # Since some tensors are known to be shards, a vector that is too short is one too, and not a wrong config.
    short = [name for name, numel in vectors.items() if numel < prod(expected.get(name, (0,)))]
    shards = list(dict.fromkeys(shards + short))
    file = builder.files[0] if len(builder.files) == 1 else path
    if shards or any(len(tensor.shape) > 1 for tensor in weights.values()):
        examples = format_names([f"{name} has shape {list(weights[name].shape)}" for name in shards + placeholders])
        message = f"Some tensors were saved as rank 0's flattened shard instead of the whole tensor: {examples}."
        builder.findings.append(catalogue.FLAT_ROOT(message, file, tensors=shards + placeholders))
    else:
        message = f"ZeRO-3's empty placeholders were saved instead of the values of {format_names(placeholders)}."
        builder.findings.append(catalogue.PLACEHOLDERS(message, file, tensors=placeholders))
    for name in shards + placeholders:
        tensor = weights[name]
        if name in expected:
            copies = tensor.copies if name in shards else (Copy(tensor.dtype, chunks=()),)
            weights[name] = Tensor(expected[name], copies, tensor.role)
        else:
            del weights[name]
            builder.absent.append(name)
    # With no shapes to compare them with, other vectors may be shards too.
    builder.all_names_known &= all(name in expected for name in shards)


def describe_differences(model: ConfigMatch, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Return a clause for each weight that contradicts the config. Weights that are merely missing do not."""
    differences = {
        name: f"{name} has shape {list(weights[name].shape)}, but the config needs {list(shape)}"
        for name, shape in model.shapes.items()
        if name in weights and weights[name].shape != shape
    }
    if model.has_extra_layers or (model.missing and model.unexpected):
        differences |= {name: f"the config's model has no {name}" for name in model.unexpected[:1]}
        differences |= {name: f"the weights lack {name}" for name in model.missing[:1]}
    return differences


def compare_with_config(
    builder: MetadataBuilder, path: str, config_path: str, model: ConfigMatch, *, is_export: bool
) -> None:
    """Report the weights that are missing, or that contradict the config's model."""
    differences = describe_differences(model, builder.weights)
    builder.expected_names = frozenset(model.shapes)
    builder.was_compared = bool(model.missing) or model.is_head_known
    if differences and not builder.shapes_inferred:  # The config is another model's, so it shows nothing.
        builder.was_compared = False
    examples = format_names(differences.values(), 2)
    missing = [name for name in model.missing if name not in builder.absent]
    if differences and builder.shapes_inferred:
        message = f"The last ranks' files are missing: the shards do not add up to the config's model. {examples}."
        builder.findings.append(catalogue.MISSING(message, path))
        for name, tensor in list(builder.weights.items()):
            shape = model.shapes.get(name, ())
            if shape and shape[1:] == tensor.shape[1:] and shape[0] >= tensor.shape[0]:  # only rows are missing
                builder.weights[name] = tensor._replace(shape=shape)
            else:
                del builder.weights[name]
                builder.absent.append(name)
    elif differences:
        message = f"The config describes another model than the one that was saved: {examples}."
        has_wrong_shapes = bool(differences.keys() & model.shapes.keys() & builder.weights.keys())
        severity: Severity = "error" if is_export and has_wrong_shapes else "warning"
        builder.findings.append(catalogue.SHAPE_MISMATCH(message, config_path, tensors=differences, severity=severity))
    elif (builder.omits_frozen or builder.may_omit_frozen) and not is_export and builder.all_names_known:
        _record_omitted(builder, path, missing, "the model in config.json")
    elif missing:
        builder.absent += missing
        if builder.all_names_known:
            message = f"The model in config.json needs {format_names(missing)}, which no file holds."
            builder.findings.append(catalogue.MISSING_TENSORS(message, path, tensors=missing))


def find_base_match(names: Collection[str], base_names: Collection[str], config: Config | None) -> BaseMatch | None:
    """Return the first occurrence of a base model among a checkpoint's names, or None if there is none."""
    return next(iter(match_base(names, base_names, str((config or {}).get("model_type")))), None)


def compare_with_base(builder: MetadataBuilder, path: str, base: Mapping[str, Shape], config: Config | None) -> None:
    """Use the base model to name the frozen weights that the save left out."""
    if match := find_base_match(builder.weights, base, config):
        builder.was_compared = True
        omitted = [name for name in match.missing if not is_rebuilt_buffer(name) and name not in builder.absent]
        _record_omitted(builder, path, omitted, "the base model")


def _record_omitted(builder: MetadataBuilder, path: str, omitted: list[str], reference: str) -> None:
    """Replace the warning that frozen weights may have been left out by one that names them, if there are any."""
    builder.omitted = omitted
    builder.findings = without_omission_warnings(builder.findings)
    if omitted:
        message = f"The checkpoint was saved without its frozen weights. It lacks {format_names(omitted)}"
        message += f", which {reference} has."
        finding = catalogue.MISSING_TENSORS(message, path, tensors=omitted, severity="warning", heuristic=True)
        builder.findings.append(finding)


def without_omission_warnings(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings without those that say that frozen weights were left out."""
    return [finding for finding in findings if not (finding.id == catalogue.MISSING_TENSORS.id and finding.heuristic)]


def check_inferred_shapes(
    builder: MetadataBuilder, path: str, config: Config | None, base: Mapping[str, Shape]
) -> None:
    """Test whether the last ranks' files are missing. Where no full shapes are stored, tensors then look smaller."""
    lacks_rows = _lacks_rows(builder.weights, config, base)
    if lacks_rows:
        message = "The last ranks' files are missing: the tensors have fewer rows than the model needs."
        builder.findings.append(catalogue.MISSING(message, path))
    if lacks_rows or not builder.all_names_known:
        builder.absent += builder.weights
        builder.weights = {}
    elif lacks_rows is None:
        message = (
            "Neither these files nor a config.json give the tensors' full shapes. If the run had more than "
            f"{format_count(builder.world_size or 1, 'rank')}, files are missing and the tensors are incomplete."
        )
        builder.findings.append(catalogue.POSSIBLY_INCOMPLETE(message, path, heuristic=True))


def _lacks_rows(weights: Mapping[str, Tensor], config: Config | None, base: Mapping[str, Shape]) -> bool | None:
    """Compare the tensors with the vocabulary's size or with a base model. Return None if neither is known."""
    vocab_size = (config or {}).get("vocab_size")
    rows = [tensor.shape[0] for name, tensor in weights.items() if is_embedding_name(name) and tensor.shape]
    if isinstance(vocab_size, int) and rows:
        return max(rows) < vocab_size
    if match := find_base_match(weights, base, config):
        # Fine-tuning may resize an embedding or a head, but not most tensors.
        smaller = [name for name, base_name in match.names.items() if weights[name].numel < prod(base[base_name])]
        return 2 * len(smaller) > len(match.names)
    return None
