"""Choosing the form of an output, and refusing a model that may not be the trained one."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shardmend.checkpoints.export.adapter import as_adapter
from shardmend.checkpoints.export.adapter_config import AdapterOptions
from shardmend.checkpoints.export.config_matching import AS_STATE_DICT
from shardmend.checkpoints.export.lora import as_merged
from shardmend.checkpoints.export.model import AreEqual, Export, add_auxiliary_files, as_state_dict, as_transformers
from shardmend.checkpoints.export.weight_writer import are_equal
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.recovery.damage import ReadPlan, plan_reads
from shardmend.findings import catalogue
from shardmend.findings.acceptance import accept_options, apply_accepted, unaccepted_heuristics
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.models.names import is_adapter_name
from shardmend.tensors.dtypes import DType


class ExportOptions(NamedTuple):
    form: str = "auto"
    """As `--as` names it."""
    dtype: DType | None = None
    base: BaseModel | None = None
    adapter: AdapterOptions = AdapterOptions()


def plan_export(checkpoint: LoadedCheckpoint, read_plans: dict[str, ReadPlan], options: ExportOptions) -> Export:
    """Return what the output holds. Raises `ShardmendError` if it would not be the trained model."""
    damage = checkpoint.damage
    if options.form == "state-dict":
        return as_state_dict(checkpoint.metadata.weights)
    equal = partial(are_equal, damage.mend(checkpoint.storage), checkpoint.metadata.weights, read_plans)
    export = _plan_weights(checkpoint, read_plans, options, equal)
    _refuse_doubts([*checkpoint.metadata.findings, *export.findings])
    base = None if _is_written_as_adapter(checkpoint, options) else options.base
    add_auxiliary_files(
        export, replace(checkpoint, storage=export.storage or checkpoint.storage), base, damage.accepted
    )
    return export


def can_export_model(checkpoint: LoadedCheckpoint, base: BaseModel | None) -> bool:
    """Return whether `--as auto` would take these weights, as far as the metadata shows."""
    damage = checkpoint.damage
    read_plans = {name: plan_reads(tensor, damage) for name, tensor in checkpoint.metadata.weights.items()}
    findings = list(checkpoint.metadata.findings)
    if base and checkpoint.metadata.completeness.omitted:  # the base model supplies them
        findings = [found for found in findings if found.id != catalogue.MISSING_TENSORS.id]
    try:
        export = _plan_weights(checkpoint, read_plans, ExportOptions(base=base), lambda _first, _second: True)
        _refuse_doubts([*findings, *export.findings])
    except ShardmendError:
        return False
    return True


def _is_written_as_adapter(checkpoint: LoadedCheckpoint, options: ExportOptions) -> bool:
    has_adapter = any(map(is_adapter_name, checkpoint.metadata.weights))
    return options.form == "adapter" or (options.form == "auto" and has_adapter)


def _plan_weights(
    checkpoint: LoadedCheckpoint, read_plans: dict[str, ReadPlan], options: ExportOptions, equal: AreEqual
) -> Export:
    if options.form == "lora-merged":
        export = as_merged(checkpoint, read_plans, options.adapter, options.base, options.dtype)
    elif _is_written_as_adapter(checkpoint, options):
        export = as_adapter(checkpoint, read_plans, options.adapter, options.base)
    else:
        export = as_transformers(checkpoint, options.dtype, options.base, equal)
    export.findings = [apply_accepted(finding, checkpoint.damage.accepted) for finding in export.findings]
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
