"""Choosing the form of an output, and refusing a model that may not be the trained one."""

from functools import partial
from typing import NamedTuple

from shardmend.checkpoints.adapter import as_adapter
from shardmend.checkpoints.adapter_config import AdapterOptions
from shardmend.checkpoints.base_model import Base
from shardmend.checkpoints.examine import Examined
from shardmend.checkpoints.export import AreEqual, Export, add_companions, as_state_dict, as_transformers
from shardmend.checkpoints.fitting import AS_STATE_DICT
from shardmend.checkpoints.lora import as_merged
from shardmend.checkpoints.write import are_equal
from shardmend.findings import catalogue
from shardmend.findings.acceptance import accept_options, apply_accepted, unaccepted_heuristics
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.recovery.damage import Cover, best_cover
from shardmend.tensors.dtypes import DType
from shardmend.tensors.names import is_adapter_name


class ExportOptions(NamedTuple):
    form: str = "auto"
    """As `--as` names it."""
    dtype: DType | None = None
    base: Base | None = None
    adapter: AdapterOptions = AdapterOptions()


def plan_export(examined: Examined, covers: dict[str, Cover], options: ExportOptions) -> Export:
    """Return what the output holds. Raises `ShardmendError` if it would not be the trained model."""
    source, damage, _ = examined
    if options.form == "state-dict":
        return as_state_dict(source.description.weights)
    equal = partial(are_equal, damage.mend(source.storage), source.description.weights, covers)
    export = _plan_weights(examined, covers, options, equal)
    _refuse_doubts([*source.description.findings, *export.findings])
    base = None if _is_written_as_adapter(examined, options) else options.base
    add_companions(export, source._replace(storage=export.storage or source.storage), base, damage.accepted)
    return export


def can_export_model(examined: Examined, base: Base | None) -> bool:
    """Return whether `--as auto` would take these weights, as far as the metadata shows."""
    source, damage, _ = examined
    covers = {name: best_cover(tensor, damage) for name, tensor in source.description.weights.items()}
    findings = source.description.findings
    if base and source.description.omitted:  # the base model supplies them
        findings = [found for found in findings if found.id != catalogue.MISSING_TENSORS.id]
    try:
        export = _plan_weights(examined, covers, ExportOptions(base=base), lambda _first, _second: True)
        _refuse_doubts([*findings, *export.findings])
    except ShardmendError:
        return False
    return True


def _is_written_as_adapter(examined: Examined, options: ExportOptions) -> bool:
    has_adapter = any(map(is_adapter_name, examined.source.description.weights))
    return options.form == "adapter" or (options.form == "auto" and has_adapter)


def _plan_weights(examined: Examined, covers: dict[str, Cover], options: ExportOptions, equal: AreEqual) -> Export:
    if options.form == "lora-merged":
        export = as_merged(examined, covers, options.adapter, options.base, options.dtype)
    elif _is_written_as_adapter(examined, options):
        export = as_adapter(examined, covers, options.adapter, options.base)
    else:
        export = as_transformers(examined.source, options.dtype, options.base, equal)
    export.findings = [apply_accepted(finding, examined.damage.accepted) for finding in export.findings]
    return export


def _refuse_doubts(findings: list[Finding]) -> None:
    doubts = [finding for finding in unaccepted_heuristics(findings) if finding.severity == "warning"]
    if not doubts:
        return
    first, options = doubts[0], " ".join(accept_options(finding.id for finding in doubts))
    ways = dict.fromkeys(filter(None, [first.fix, AS_STATE_DICT, f"To write the model anyway, add {options}."]))
    raise ShardmendError(
        f"The output may not be the trained model, so nothing was written. {first.file}: {first.message}",
        " ".join(ways),
        findings=doubts,
    )
