"""A `Setup` from a DeepSpeed config."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from shardmend.findings import plans as rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_command, shorten
from shardmend.preflight.memory.setup import Offload, Setup, Strategy, Tuning

_STAGES: dict[str, Strategy] = {"1": "zero1", "2": "zero2", "3": "zero3"}
_NOT_MODELLED = (
    "tensor_parallel.autotp_size",
    "sequence_parallel_size",
    "pipeline",
    "torch_autocast.enabled",
    "compile.deepcompile",
    "data_types.grad_accum_dtype",
    "bf16.bf16_master_weights_and_grads",
    "fp16.fp16_master_weights_and_grads",
    "zero_optimization.zero_hpz_partition_size",
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zenflow",
    "zero_optimization.offload_optimizer.ratio",
)


class DeepSpeedConfig:
    def __init__(self, config: Mapping[str, Any], path: str) -> None:
        self._config, self._path = config, path

    def _get(self, format_version: str) -> Any:
        value: Any = self._config
        for key in format_version.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def _refusal(self, cause: str) -> ShardmendError:
        return ShardmendError(
            f"{self._path}: {cause}.", f"See what is wrong with it: {format_command('lint', self._path)}"
        )

    def _count(self, format_version: str, least: int = 1) -> int | None:
        value = self._get(format_version)
        if value is None or value == "auto":
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < 1e18:
            raise self._refusal(f"{format_version} is {shorten(repr(value), 40)}, which is not a size")
        return int(value)

    def _is_on(self, format_version: str) -> bool:
        return str(self._get(format_version)).lower() in ("true", "1", "auto")

    def _device(self, what: str) -> str:
        legacy = "cpu_offload" if what == "optimizer" else "cpu_offload_param"
        device = self._get(f"zero_optimization.offload_{what}.device")
        return "cpu" if self._is_on(f"zero_optimization.{legacy}") else device if device in ("cpu", "nvme") else ""

    @property
    def strategy(self) -> Strategy:
        stage = self._get("zero_optimization.stage")
        if str(stage) not in _STAGES:
            shown = shorten(repr(stage or 0), 40)
            raise ShardmendError(f"{self._path} has ZeRO stage {shown}, and plan knows 1, 2 and 3.", "Use --strategy.")
        return _STAGES[str(stage)]

    def batch(self, gpus: int) -> tuple[int | None, int | None]:
        """The micro batch and the accumulation steps, where the config decides them."""
        train, micro = self._count("train_batch_size"), self._count("train_micro_batch_size_per_gpu")
        steps = self._count("gradient_accumulation_steps")
        if train and self._get("train_micro_batch_size_per_gpu") is None:
            micro = train // (gpus * (steps or 1))
        if train and micro and not steps:
            steps = train // (gpus * micro)
        if train and (micro == 0 or (micro and micro * (steps or 0) * gpus != train)):
            raise self._refusal(f"its batch sizes do not add up on {gpus} GPUs")
        return micro, steps

    def applied_to(self, setup: Setup, width: int) -> Setup:
        """`width` is the model's hidden size, from which the Trainer fills in the sizes that are "auto"."""
        auto = {"reduce_bucket_size": width**2, "prefetch_bucket_size": int(0.9 * width**2)}
        auto["param_persistence_threshold"] = 10 * width
        sizes: dict[str, Any] = {"overlap_comm": self._is_on("zero_optimization.overlap_comm")}
        for name in (field.name for field in fields(Tuning) if field.name != "overlap_comm"):
            for key in (f"zero_optimization.{name}", f"zero_optimization.stage3_{name}"):
                size = auto.get(name) if self._get(key) == "auto" else self._count(key, 0)
                sizes |= {} if size is None else {name: size}
        offload: Offload = "optimizer" if self._device("optimizer") else "none"
        if offload != "none" and self._device("param") and setup.strategy == "zero3":
            offload = "all"
        return replace(setup, offload=offload, fp32=self._is_fp32, tuning=Tuning(**sizes))

    @property
    def _is_fp32(self) -> bool:
        return not any(self._is_on(f"{name}.enabled") for name in ("bf16", "bfloat16", "fp16"))

    def findings(self) -> list[Finding]:
        unknown = [key for key in _NOT_MODELLED if self._get(key) is True or self._get(key) not in (None, 0, 1, {})]
        if str(self._get("optimizer.type") or "adam").lower() not in ("adam", "adamw"):
            unknown.append("optimizer.type")
        if self._device("param") and not self._device("optimizer") and self.strategy == "zero3":
            unknown.append("offload_param without offload_optimizer")
        found = [rules.ROUGH(f"The estimate leaves out {key}.", self._path) for key in unknown]
        if "nvme" in (self._device("optimizer"), self._device("param")):
            found.append(rules.ASSUMED("What goes to NVMe is counted as host RAM.", self._path))
        if self._is_fp32:
            found.append(rules.ASSUMED("Neither bf16 nor fp16 is enabled, so the run is counted in fp32.", self._path))
        return found
