"""`--as lora-merged`: the base model with `scale * B @ A` added to each matrix that the adapter changes.

The checkpoint's own tensors take the base model's place wherever they differ from it: trained biases,
`modules_to_save`, resized embeddings.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from shardmend.checkpoints.export.adapter_config import FACTOR, Adapter, AdapterOptions, find_adapter
from shardmend.checkpoints.export.lora_scale import scales_of
from shardmend.checkpoints.export.model import Export, Update, as_transformers
from shardmend.checkpoints.export.weight_writer import are_equal
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.recovery.damage import ReadPlan, plan_reads
from shardmend.checkpoints.recovery.distance import measure
from shardmend.checkpoints.transfer.plan import TensorSource
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.families import FAMILIES, Config
from shardmend.models.fit import is_rebuilt_buffer
from shardmend.models.names import canonical_name, is_adapter_name
from shardmend.models.ties import input_embedding, ties_embeddings
from shardmend.models.wrappers import HEADS
from shardmend.tensors.dtypes import DType
from shardmend.tensors.tensor import Tensor

_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens"),
)
_PLAIN_CONFIGS = ("eva_config", "runtime_config")
"""Every other `*_config` sets up a variant, or a start that changes the base model."""
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "gpt-sw3")
"""Their layers keep a matrix as inputs by outputs."""
_BODIES = frozenset({"model", *(family.backbone for family in FAMILIES.values())})
_IN_A_LAYER = re.compile(r"\.\d+\.")
_WITH_PEFT = "`--as adapter` gives a folder that PEFT can merge with merge_and_unload()."


def refuse_damaged_base(files: Collection[str], findings: Iterable[Finding]) -> None:
    if found := next((finding for finding in only_errors(findings) if finding.file in files), None):
        raise ShardmendError(
            f"The base model is damaged. {found.file}: {found.message}", "Fetch it again.", findings=[found]
        )


def as_merged(
    checkpoint: LoadedCheckpoint,
    read_plans: dict[str, ReadPlan],
    options: AdapterOptions,
    base: BaseModel | None,
    dtype: DType | None,
) -> Export:
    adapter = find_adapter(checkpoint, options)
    _refuse_variants(checkpoint.paths.path, adapter)
    if lost := [
        *checkpoint.metadata.completeness.absent,
        *(name for name, read_plan in read_plans.items() if read_plan.label == "lost"),
    ]:
        raise ShardmendError(f"{format_names(lost)} is lost, so no merged model would be the trained one.", exit_code=3)
    merger = _Merger(checkpoint, read_plans, adapter, base)
    merger.take_own_tensors()
    merger.add_updates()
    return merger.export(dtype)


def changed_from_base(
    checkpoint: LoadedCheckpoint, read_plans: dict[str, ReadPlan], adapter: Adapter, base: BaseModel
) -> set[str]:
    """The checkpoint's names of the tensors that the base model has too, with other values."""
    return _Merger(checkpoint, read_plans, adapter, base).changed()


def _refuse_variants(path: str, adapter: Adapter) -> None:
    config = adapter.config
    used = [key for key, value in config.items() if value and (key in _VARIANTS or key.endswith("_config"))]
    used = [key for key in used if key not in _PLAIN_CONFIGS]
    used += [f"peft_type {config['peft_type']}"] * (config["peft_type"] != "LORA")
    used += [f"init_lora_weights {config.get('init_lora_weights')}"] * (
        config.get("init_lora_weights") not in _PLAIN_STARTS
    )
    used += [
        name for name in adapter.names if ("lora_" in name or "token_adapter" in name) and not FACTOR.fullmatch(name)
    ][:1]
    if used:
        raise ShardmendError(
            f"The adapter in {path} is not plain LoRA, and is not merged here: it has {format_names(used)}.", _WITH_PEFT
        )


def _key(name: str) -> tuple[str, ...]:
    """What stays of a name whether or not the model has a head, and however Transformers nests its body."""
    return tuple(part for part in canonical_name(name).split(".") if part not in _BODIES)


class _Merger:
    def __init__(
        self, checkpoint: LoadedCheckpoint, read_plans: dict[str, ReadPlan], adapter: Adapter, base: BaseModel | None
    ) -> None:
        self._source, self._damage = checkpoint, checkpoint.damage
        self._covers, self._adapter, self._base, self._path = read_plans, adapter, base, self._source.paths.path
        self._own = self._source.metadata.weights
        self._tensors: dict[str, Tensor] = {}
        """The base model's, under keys that none of the checkpoint's has."""
        self._names: dict[str, str] = {}
        """For each name of the merged model, the key of its tensor."""
        self._updates: dict[str, Update] = {}
        self._base_files: set[str] = set()
        self._config: Config = self._source.config or {}
        if base and base.shapes:
            self._read_base(base)
        elif not any(name.endswith(".base_layer.weight") and ".0." in name for name in adapter.names):
            stated = adapter.config.get("base_model_name_or_path")
            raise ShardmendError(
                f"{self._path} holds only the adapter"
                + (f", and --base {base.folder.path} has no whole weights." if base else "."),
                "Name the model that it was trained on with --base"
                + (f". Its config says {shorten(stated)!r}." if isinstance(stated, str) and stated else "."),
            )
        keys = {_key(name): name for name in self._names}
        self._by_key = keys if len(keys) == len(self._names) else {}

    def _read_base(self, base: BaseModel) -> None:
        found = load_checkpoint(self._source.storage, base.folder.path, LoadOptions(), self._damage)
        self._base_files = {*found.metadata.files.paths}
        refuse_damaged_base(self._base_files, [*found.metadata.findings, *self._damage.findings])
        if any(map(is_adapter_name, found.metadata.weights)) or (found.config or {}).get("quantization_config"):
            raise ShardmendError(
                f"--base {base.folder.path} is an adapter, or is quantised.", "Name the model in its full precision."
            )
        self._source, self._config = replace(self._source, storage=found.storage), found.config or self._config
        for name, tensor in found.metadata.weights.items():
            self._set(name, tensor, "the base model")

    def _set(self, name: str, tensor: Tensor, whose: str) -> None:
        key = self._names[name] = f"{name} of {whose}"
        self._tensors[key], self._covers[key] = tensor._replace(tied_to=None), plan_reads(tensor, self._damage)

    def _tensor(self, name: str) -> Tensor:
        key = self._names[name]
        return self._tensors.get(key) or self._own[key]

    def _place_of(self, name: str) -> str:
        return name if name in self._names else self._by_key.get(_key(name), name)

    def _untie(self, changed: Collection[str]) -> None:
        """An adapter on one of two tied weights leaves the other as it was."""
        embedding = input_embedding(self._names)
        family = FAMILIES.get(str(self._config.get("model_type")))
        head = self._place_of((family and family.head) or "lm_head.weight")
        is_language_model = self._adapter.config.get("task_type") in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
        if (
            embedding
            and ties_embeddings(self._config)
            and head not in self._names
            and is_language_model
            and {embedding, head} & {*changed}
        ):
            self._names[head] = self._names[embedding]
            self._by_key[_key(head)] = head

    def changed(self) -> set[str]:
        whole = {name: key for name, key in self._adapter.names.items() if self._covers[key].label != "lost"}
        plain = {name.replace(".base_layer.", "."): key for name, key in whole.items()}
        return {key for name, key in plain.items() if self._place_of(name) in self._names and self._take(name, key)}

    def take_own_tensors(self) -> None:
        own = {
            name: key
            for name, key in self._adapter.names.items()
            if not FACTOR.fullmatch(name) and not is_rebuilt_buffer(name)
        }
        frozen = {name.replace(".base_layer.", "."): key for name, key in own.items() if ".base_layer." in name}
        rest = {name: key for name, key in own.items() if ".base_layer." not in name}
        differing = [name for name, key in frozen.items() if self._take(name, key) and len(self._own[key].shape) > 1]
        targets = [f"{match[1]}.weight" for match in map(FACTOR.fullmatch, self._adapter.names) if match]
        self._untie([self._place_of(name) for name in [*targets, *rest]])
        new_heads = {name.partition(".")[0] for name in rest if self._place_of(name) not in self._names} & HEADS - {
            "lm_head"
        }
        for name, key in rest.items():
            self._take(name, key)
        if new_heads:  # a classifier has taken the place of the base model's head
            self._names = {
                n: key for n, key in self._names.items() if n.partition(".")[0] not in {"lm_head", "embed_out", "cls"}
            }
        if self._base_files and (in_layers := [name for name in differing if ".0." in name]):
            message = f"Its frozen {format_names(in_layers, 2)} are not those of --base. The checkpoint's own are used."
            self._adapter.findings.append(catalogue.ADJUSTED(message, self._path, severity="warning"))

    def _take(self, name: str, key: str) -> bool:
        """Use the checkpoint's tensor, unless the base model's is the same or, from QLoRA, its original."""
        place, tensor = self._place_of(name), self._own[key]
        theirs = self._tensor(place) if place in self._names else None
        if self._base_files and (
            ".weight." in name or (theirs and theirs.dtype.castable and not tensor.dtype.castable)
        ):
            return False
        if self._base_files and theirs is None and _IN_A_LAYER.search(name):
            if tensor.role == "buffer" or key in (self._source.metadata.training.frozen or ()):
                return False
            # Transformers 5 renames and fuses some weights in memory. Added beside the base's own, it would be ignored.
            raise self._another_base(f"it has no {shorten(name)}, or Transformers saves that under another name")
        if theirs and theirs.shape == tensor.shape and theirs.dtype.castable:
            pair = [
                TensorSource(k, t.shape, t.dtype, self._covers[k].chunks)
                for k, t in ((self._names[place], theirs), (key, tensor))
            ]
            if measure(self._damage.mend(self._source.storage), *pair).kind != "different":
                return False
        self._names[place] = key
        return True

    def add_updates(self) -> None:
        names = self._adapter.names
        for module, scale in scales_of(self._path, self._adapter, self._own).items():
            is_embedding = f"{module}.lora_embedding_A" in names or f"{module}.lora_embedding_B" in names
            a, b = (
                names.get(f"{module}.lora_embedding_{side}" if is_embedding else f"{module}.lora_{side}.weight")
                for side in "AB"
            )
            place = self._place_of(f"{module}.weight")
            if a is None or b is None:
                raise ShardmendError(f"{self._path} holds only one of the two factors of {shorten(module)}.")
            if place not in self._names:
                raise self._another_base(f"it has no {shorten(place)}")
            shapes = self._own[a].shape, self._own[b].shape
            if any(len(shape) != 2 for shape in shapes) or not self._tensor(place).dtype.castable:
                raise ShardmendError(
                    f"{shorten(module)} is a convolution, or is quantised, and is not merged here.", _WITH_PEFT
                )
            is_transposed = is_embedding or self._is_transposed(place, (shapes[1][0], shapes[0][1]))
            needed = (shapes[1][0], shapes[0][1])[:: -1 if is_transposed else 1]
            if self._tensor(place).shape != needed:
                raise self._another_base(
                    f"its {shorten(place)} is {list(self._tensor(place).shape)}, not {list(needed)}"
                )
            self._set(place, self._tensor(place), "the merged model")
            self._updates[self._names[place]] = Update(a, b, scale, is_transposed)

    def _is_transposed(self, place: str, outputs_by_inputs: tuple[int, ...]) -> bool:
        """PEFT overrules `fan_in_fan_out` by the layer's class, which the model's family tells."""
        kind = self._config.get("model_type")
        if place.partition(".")[0] in HEADS or (kind in FAMILIES and kind not in _WITH_CONV1D):
            return False
        if kind in _WITH_CONV1D or outputs_by_inputs[0] == outputs_by_inputs[1]:
            return kind in _WITH_CONV1D or bool(self._adapter.config.get("fan_in_fan_out"))
        return self._tensor(place).shape != outputs_by_inputs

    def _another_base(self, how: str) -> ShardmendError:
        base = f"--base {self._base.folder.path}" if self._base else "The frozen model"
        return ShardmendError(
            f"{base} is not the model that the adapter was trained on: {how}.",
            f"Name that model with --base. {_WITH_PEFT}",
        )

    def export(self, dtype: DType | None) -> Export:
        source, tensors = self._source, {**self._own, **self._tensors}
        metadata = replace(source.metadata, weights={name: tensors[key] for name, key in self._names.items()})

        def equal(first: str, second: str) -> bool:
            keys = self._names[first], self._names[second]
            return not self._updates.keys() & keys and are_equal(
                self._damage.mend(source.storage), tensors, self._covers, *keys
            )

        paths = source.paths._replace(weights=[part._replace(kind="training") for part in source.paths.weights])
        export = as_transformers(replace(source, metadata=metadata, paths=paths), dtype, self._base, equal)
        export.stems = {
            stem: {name: self._names[own] for name, own in names.items()} for stem, names in export.stems.items()
        }
        export.findings += self._adapter.findings
        export.tensors, export.updates, export.base_files = self._tensors, self._updates, self._base_files
        export.storage = source.storage
        return export
