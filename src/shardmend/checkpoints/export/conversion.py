"""The step between the read plans and the writer: from tensors as they are stored to the tensors of the output.

Read plans are chosen in stored coordinates, where damage is known, and converted only afterwards. A conversion reads
nothing: it says which stored chunks make each output tensor. It renames, casts, and adds LoRA's update.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from shardmend.checkpoints.recovery.damage import ReadPlan
from shardmend.checkpoints.transfer.plan import TensorSource
from shardmend.findings.finding import Finding
from shardmend.storage.base import Storage
from shardmend.tensors.dtypes import DType
from shardmend.tensors.tensor import Label, Tensor


class LoraUpdate(NamedTuple):
    """LoRA's change to a matrix, `scale * B @ A`. `a` and `b` are the keys of the two factors."""

    a: str
    b: str
    scale: float
    is_transposed: bool


@dataclass
class ExportPlan:
    """What an output folder will hold. A key names a stored tensor: one of the weights or of `extra_tensors`."""

    keys_by_stem: dict[str, dict[str, str]]
    """For each stem of a weight file's name, such as `model`: the output's names, and the key of each."""
    small_files: dict[str, bytes] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    model_class: str | None = None
    library: str = "transformers"
    extra_tensors: dict[str, Tensor] = field(default_factory=dict)
    """The optimizer's state or a base model's weights, by key."""
    lora_updates: dict[str, LoraUpdate] = field(default_factory=dict)
    base_files: set[str] = field(default_factory=set)
    storage: Storage | None = None
    """The storage to read from in place of the checkpoint's. It shows a base model as its seal restores it."""
    config_path: str = ""
    """The config that was used. The model's custom code lies beside it."""
    needs_tokenizer: bool = False


class OutputTensor(NamedTuple):
    """One tensor of the output, and the stored bytes that make it."""

    source: TensorSource
    """It has the output's shape and dtype, and the stored tensor's key."""
    label: Label
    substituted_elements: Counter[str]
    """How many elements came from each file other than those of the primary copy."""
    update: LoraUpdate | None = None
    factors: tuple[TensorSource, ...] = ()
    """The factors A and B of `update`."""


def stored_source(key: str, tensors: Mapping[str, Tensor], read_plans: Mapping[str, ReadPlan]) -> TensorSource:
    """Return the source that produces a stored tensor unchanged."""
    return TensorSource(key, tensors[key].shape, tensors[key].dtype, read_plans[key].chunks)


def convert_tensors(
    plan: ExportPlan, tensors: Mapping[str, Tensor], read_plans: Mapping[str, ReadPlan], dtype: DType | None
) -> dict[str, dict[str, OutputTensor]]:
    """Return the output's tensors by stem and name, including the lost ones. The mappings are by key."""

    def convert(key: str) -> OutputTensor:
        source = stored_source(key, tensors, read_plans)
        if dtype and source.dtype.castable and tensors[key].role != "moment":
            source = source._replace(dtype=dtype)
        update = plan.lora_updates.get(key)
        factor_keys = (update.a, update.b) if update else ()
        # A sum gets the worst label of its terms.
        label = max((read_plans[term].label for term in (key, *factor_keys)), key=get_args(Label).index)
        factors = tuple(stored_source(factor, tensors, read_plans) for factor in factor_keys)
        return OutputTensor(source, label, read_plans[key].borrowed_elements(), update, factors)

    return {stem: {name: convert(key) for name, key in keys.items()} for stem, keys in plan.keys_by_stem.items()}
