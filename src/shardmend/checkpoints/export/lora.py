"""`--as lora-merged`: the base model with `scale * B @ A` added to each matrix that the adapter changes.

The checkpoint's own tensors replace the base model's wherever they differ: trained biases, `modules_to_save` and
resized embeddings.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from shardmend.checkpoints.export.adapter_config import LORA_FACTOR, Adapter, AdapterOptions, find_adapter, lora_scales
from shardmend.checkpoints.export.config_matching import LAYER_INDEX
from shardmend.checkpoints.export.conversion import ExportPlan, LoraUpdate, stored_source
from shardmend.checkpoints.export.model import are_equal, plan_transformers_model
from shardmend.checkpoints.loading.base_model import BaseModel
from shardmend.checkpoints.loading.load import LoadedCheckpoint, LoadOptions, load_checkpoint
from shardmend.checkpoints.recovery.comparator import measure_distance
from shardmend.checkpoints.recovery.damage import ReadPlan, plan_reads
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, only_errors
from shardmend.findings.formatting import format_names, shorten
from shardmend.models.config_match import is_rebuilt_buffer
from shardmend.models.families import Config, expected_model, model_classes
from shardmend.models.names import canonical_name, is_adapter_name
from shardmend.models.ties import input_embedding, ties_embeddings
from shardmend.models.wrappers import HEAD_MODULES
from shardmend.tensors.dtypes import DType
from shardmend.tensors.tensor import Tensor

_VARIANT_SETTINGS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens"),
)
_PLAIN_SUB_CONFIGS = ("eva_config", "runtime_config")
"""Every other `*_config` sets up a variant of LoRA, or an initialization that changes the base model."""
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
_PRETRAINING_HEADS = ("lm_head", "embed_out", "cls")
_PEFT_HINT = "`--as adapter` gives a folder that PEFT can merge with merge_and_unload()."


def refuse_damaged_base(base_files: Collection[str], findings: Iterable[Finding]) -> None:
    """Raise `ShardmendError` if any of the findings is an error in one of the base model's files."""
    for error in only_errors(findings):
        if error.file in base_files:
            message = f"The base model is damaged. {error.file}: {error.message}"
            raise ShardmendError(message, "Download it again.", findings=[error])


def plan_merged_lora(
    checkpoint: LoadedCheckpoint,
    read_plans: Mapping[str, ReadPlan],
    options: AdapterOptions,
    base: BaseModel | None,
    dtype: DType | None,
) -> ExportPlan:
    """Return the plan that writes the base model with the checkpoint's adapter merged into it."""
    adapter = find_adapter(checkpoint, options)
    _refuse_variants(checkpoint.paths.path, adapter)
    lost = list(checkpoint.metadata.completeness.absent)
    lost += [name for name, read_plan in read_plans.items() if read_plan.label == "lost"]
    if lost:
        raise ShardmendError(f"{format_names(lost)} is lost, so no merged model would be the trained one.", exit_code=3)
    return LoraMerger(checkpoint, read_plans, adapter, base).plan(dtype)


def without_base_layer(name: str) -> str:
    """Return the name that a frozen tensor had before PEFT wrapped its layer."""
    return name.replace(".base_layer.", ".")


def _refuse_variants(path: str, adapter: Adapter) -> None:
    config = adapter.config
    features = [
        key
        for key, value in config.items()
        if value and (key in _VARIANT_SETTINGS or key.endswith("_config")) and key not in _PLAIN_SUB_CONFIGS
    ]
    if config["peft_type"] != "LORA":
        features.append(f"peft_type {config['peft_type']}")
    if config.get("init_lora_weights") not in _PLAIN_INITIALIZATIONS:
        features.append(f"init_lora_weights {config['init_lora_weights']}")
    for name in adapter.names:
        if ("lora_" in name or "token_adapter" in name) and not LORA_FACTOR.fullmatch(name):
            features.append(name)
            break
    if features:
        message = f"The adapter in {path} is not plain LoRA, so it cannot be merged: it has {format_names(features)}."
        raise ShardmendError(message, _PEFT_HINT)


def _without_backbone(name: str, config: Config) -> tuple[str, ...]:
    """Return the parts of a name that are the same with or without a head, however Transformers nests the backbone."""
    model = expected_model(config, next(iter(model_classes(config)), None))
    backbones = ("model", "transformer", model.body.removesuffix(".") if model else "")
    return tuple(part for part in canonical_name(name).split(".") if part not in backbones)


def _top_module(name: str) -> str:
    return name.partition(".")[0]


class LoraMerger:
    """Builds the merged model's weights from those of a base model and a checkpoint. Each instance is used once."""

    def __init__(
        self, checkpoint: LoadedCheckpoint, read_plans: Mapping[str, ReadPlan], adapter: Adapter, base: BaseModel | None
    ) -> None:
        self._checkpoint, self._damage, self._path = checkpoint, checkpoint.damage, checkpoint.paths.path
        self._adapter, self._base = adapter, base
        self._tensors, self._read_plans = dict(checkpoint.metadata.weights), dict(read_plans)
        """Both are by key. They gain the base model's tensors, under keys that no checkpoint has."""
        self._keys: dict[str, str] = {}
        """For each name of the merged model, the key of its tensor."""
        self._updates: dict[str, LoraUpdate] = {}
        self._base_files: set[str] = set()
        self._config: Config = checkpoint.config or {}
        if base and base.shapes:
            self._load_base(base)
        elif not any(name.endswith(".base_layer.weight") and ".0." in name for name in adapter.names):
            raise self._missing_base_error()
        short_names = {_without_backbone(name, self._config): name for name in self._keys}
        self._by_short_name = short_names if len(short_names) == len(self._keys) else {}

    def plan(self, dtype: DType | None) -> ExportPlan:
        """Return the plan of the merged model."""
        self._use_trained_tensors()
        for module, scale in lora_scales(self._path, self._adapter, self._tensors).items():
            self._add_update(module, scale)
        weights = {name: self._tensors[key] for name, key in self._keys.items()}
        plan = plan_transformers_model(
            self._checkpoint, weights, dtype, self._base, self._are_equal, from_save_pretrained=False
        )
        for stem, names in plan.keys_by_stem.items():
            plan.keys_by_stem[stem] = {name: self._keys[merged_name] for name, merged_name in names.items()}
        plan.findings += self._adapter.findings
        stored = self._checkpoint.metadata.weights
        plan.extra_tensors = {key: tensor for key, tensor in self._tensors.items() if key not in stored}
        plan.lora_updates, plan.base_files, plan.storage = self._updates, self._base_files, self._checkpoint.storage
        return plan

    def find_changed_weights(self) -> set[str]:
        """Return the stored names of the checkpoint's tensors that the base model has too, with different values."""
        intact = {name: key for name, key in self._adapter.names.items() if self._read_plans[key].label != "lost"}
        keys = {without_base_layer(name): key for name, key in intact.items()}
        shared = {name: key for name, key in keys.items() if self._merged_name(name) in self._keys}
        return {key for name, key in shared.items() if self._use_if_changed(name, key)}

    def _load_base(self, base: BaseModel) -> None:
        model = load_checkpoint(self._checkpoint.storage, base.folder.path, LoadOptions(), self._damage)
        self._base_files = set(model.metadata.files.paths)
        refuse_damaged_base(self._base_files, [*model.metadata.findings, *self._damage.findings])
        if any(map(is_adapter_name, model.metadata.weights)) or (model.config or {}).get("quantization_config"):
            message = f"--base {base.folder.path} is an adapter, or is quantized."
            raise ShardmendError(message, "Name the model in its full precision.")
        self._checkpoint = replace(self._checkpoint, storage=model.storage)
        self._config = model.config or self._config
        for name, tensor in model.metadata.weights.items():
            self._add_tensor(name, tensor, "the base model")

    def _add_tensor(self, name: str, tensor: Tensor, owner: str) -> None:
        key = self._keys[name] = f"{name} of {owner}"
        self._tensors[key] = tensor._replace(tied_to=None)
        self._read_plans[key] = plan_reads(tensor, self._damage)

    def _merged_name(self, name: str) -> str:
        """Return the merged model's name for one of the adapter's. The base model may nest its backbone differently."""
        return name if name in self._keys else self._by_short_name.get(_without_backbone(name, self._config), name)

    def _use_trained_tensors(self) -> None:
        frozen, others = {}, {}
        for name, key in self._adapter.names.items():
            if LORA_FACTOR.fullmatch(name) or is_rebuilt_buffer(name):
                continue
            if ".base_layer." in name:
                frozen[without_base_layer(name)] = key
            else:
                others[name] = key
        changed_matrices = []
        for name, key in frozen.items():
            if self._use_if_changed(name, key) and len(self._tensors[key].shape) > 1:
                changed_matrices.append(name)
        adapted = [f"{match['module']}.weight" for match in map(LORA_FACTOR.fullmatch, self._adapter.names) if match]
        self._untie_head({self._merged_name(name) for name in [*adapted, *others]})
        new_modules = {_top_module(name) for name in others if self._merged_name(name) not in self._keys}
        for name, key in others.items():
            self._use_if_changed(name, key)
        if new_modules & (HEAD_MODULES - {"lm_head"}):  # a classifier has replaced the base model's head
            self._keys = {name: key for name, key in self._keys.items() if _top_module(name) not in _PRETRAINING_HEADS}
        if self._base_files and (in_layers := [name for name in changed_matrices if ".0." in name]):
            message = f"The frozen {format_names(in_layers, 2)} differ from those of --base. The checkpoint's are used."
            self._adapter.findings.append(catalogue.ADJUSTED(message, self._path, severity="warning"))

    def _untie_head(self, changed: set[str]) -> None:
        """Give a tied head its own tensor, since an adapter on one of two tied weights leaves the other unchanged."""
        embedding = input_embedding(self._keys)
        head = self._merged_name("lm_head.weight")
        is_language_model = self._adapter.config.get("task_type") in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
        has_tied_head = is_language_model and ties_embeddings(self._config) and head not in self._keys
        if embedding and has_tied_head and {embedding, head} & changed:
            self._keys[head] = self._keys[embedding]
            self._by_short_name[_without_backbone(head, self._config)] = head

    def _use_if_changed(self, name: str, key: str) -> bool:
        """Use the checkpoint's tensor, and return True, unless the base model's is the same or is QLoRA's original."""
        merged_name, tensor = self._merged_name(name), self._tensors[key]
        base_key = self._keys.get(merged_name, "")
        base_tensor = self._tensors[base_key] if base_key else None
        is_quantized = ".weight." in name or (base_tensor and base_tensor.dtype.castable and not tensor.dtype.castable)
        if self._base_files and is_quantized:
            return False
        if self._base_files and base_tensor is None and LAYER_INDEX.search(name):
            if tensor.role == "buffer" or key in (self._checkpoint.metadata.training.frozen or ()):
                return False
            # Transformers 5 renames and fuses some weights in memory. Written under that name, one would be ignored.
            raise self._wrong_base_error(f"it has no {shorten(name)}, or Transformers saves that under another name")
        if base_tensor and base_tensor.shape == tensor.shape and base_tensor.dtype.castable:
            storage = self._damage.patch(self._checkpoint.storage)
            sources = (stored_source(each, self._tensors, self._read_plans) for each in (base_key, key))
            if measure_distance(storage, *sources).kind != "different":
                return False
        self._keys[merged_name] = key
        return True

    def _add_update(self, module: str, scale: float) -> None:
        names = self._adapter.names
        a, b = names.get(f"{module}.lora_embedding_A"), names.get(f"{module}.lora_embedding_B")
        is_embedding = a is not None or b is not None
        if not is_embedding:
            a, b = names.get(f"{module}.lora_A.weight"), names.get(f"{module}.lora_B.weight")
        if a is None or b is None:
            raise ShardmendError(f"{self._path} holds only one of the two LoRA factors of {shorten(module)}.")
        name = self._merged_name(f"{module}.weight")
        if name not in self._keys:
            raise self._wrong_base_error(f"it has no {shorten(name)}")
        matrix, a_shape, b_shape = self._tensors[self._keys[name]], self._tensors[a].shape, self._tensors[b].shape
        if len(a_shape) != 2 or len(b_shape) != 2 or not matrix.dtype.castable:
            message = f"{shorten(module)} is a convolution or is quantized, so it cannot be merged."
            raise ShardmendError(message, _PEFT_HINT)
        outputs, inputs = b_shape[0], a_shape[1]
        is_transposed = is_embedding or self._is_transposed(name, matrix, outputs, inputs)
        expected_shape = (inputs, outputs) if is_transposed else (outputs, inputs)
        if matrix.shape != expected_shape:
            raise self._wrong_base_error(f"its {shorten(name)} is {list(matrix.shape)}, not {list(expected_shape)}")
        self._add_tensor(name, matrix, "the merged model")
        self._updates[self._keys[name]] = LoraUpdate(a, b, scale, is_transposed)

    def _is_transposed(self, name: str, matrix: Tensor, outputs: int, inputs: int) -> bool:
        """Return whether a matrix is inputs by outputs. PEFT overrules `fan_in_fan_out` by the layer's class."""
        if _top_module(name) in HEAD_MODULES:
            return False
        if model := expected_model(self._config):
            return any(tensor.module_kind == "Conv1D" for tensor in model.tensors.values())
        if outputs == inputs:
            return bool(self._adapter.config.get("fan_in_fan_out"))
        return matrix.shape != (outputs, inputs)

    def _are_equal(self, first: str, second: str) -> bool:
        keys = self._keys[first], self._keys[second]
        if any(key in self._updates for key in keys):
            return False
        return are_equal(self._damage.patch(self._checkpoint.storage), self._tensors, self._read_plans, *keys)

    def _missing_base_error(self) -> ShardmendError:
        message, fix = f"{self._path} holds only the adapter", "Name the model that it was trained on with --base."
        if self._base:
            message += f", and --base {self._base.folder.path} has no complete weights"
        base_name = self._adapter.config.get("base_model_name_or_path")
        if base_name and isinstance(base_name, str):
            fix += f" The adapter's config says {shorten(base_name)!r}."
        return ShardmendError(f"{message}.", fix)

    def _wrong_base_error(self, reason: str) -> ShardmendError:
        base = f"--base {self._base.folder.path}" if self._base else "The frozen model"
        return ShardmendError(
            f"{base} is not the model that the adapter was trained on: {reason}.",
            f"Name that model with --base. {_PEFT_HINT}",
        )
