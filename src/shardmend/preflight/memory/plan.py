"""Decide whether a setup fits on the GPUs, rank the setups that do, and suggest changes if it does not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmend.findings import plans as rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding, sort_by_severity
from shardmend.findings.formatting import format_count
from shardmend.preflight.memory.activations import eager_scores_bytes
from shardmend.preflight.memory.deepspeed_setup import DeepSpeedConfig
from shardmend.preflight.memory.estimate import GIB, Estimate, estimate
from shardmend.preflight.memory.model import Model
from shardmend.preflight.memory.setup import ZERO_STAGES, Offload, Setup, Strategy

DEFAULT_GPU_BYTES = 80 * GIB
MAX_MICRO_BATCH = 1024
_MAX_SUGGESTED_GPUS = 1024
_MIN_SUGGESTED_SEQ_LEN = 128
_SUGGESTED_LORA_RANK = 16

_BY_COMMUNICATION: tuple[tuple[Strategy, Offload], ...] = (
    ("ddp", "none"),
    ("zero1", "none"),
    ("zero2", "none"),
    ("fsdp2", "none"),
    ("zero3", "none"),
    ("zero2", "optimizer"),
    ("zero3", "optimizer"),
    ("zero3", "all"),
)
"""The order is by traffic: gradients once per step, gradients per micro batch, weights too, and then offload."""
_ON_ONE_GPU: tuple[tuple[Strategy, Offload], ...] = (("single", "none"), ("zero2", "optimizer"), ("zero3", "all"))


@dataclass(frozen=True)
class PlanRequest:
    """The options of `plan`. None leaves a choice to the DeepSpeed config, or else to the planner."""

    gpus: int
    seq_len: int
    gpu_bytes: int | None = None
    strategy: Strategy | None = None
    micro_batch: int | None = None
    accumulation: int | None = None
    checkpointing: bool = False
    lora_rank: int = 0
    offload: Offload | None = None
    deepspeed: DeepSpeedConfig | None = None


class Option(NamedTuple):
    """A setup's estimate, and the largest micro batch with which it fits, which is 0 if none does."""

    estimate: Estimate
    largest_micro_batch: int

    def to_json(self) -> dict[str, object]:
        """Return the setup and its memory as JSON fields."""
        setup = self.estimate.setup
        names = ("strategy", "gpus", "micro_batch", "seq_len", "accumulation", "checkpointing", "lora_rank", "offload")
        return {name: getattr(setup, name) for name in names} | {
            "largest_micro_batch": self.largest_micro_batch,
            "peak_allocated_bytes": self.estimate.peak.total,
            "needed_bytes": self.estimate.needed_bytes,
            "host_bytes": self.estimate.host_bytes,
        }


class Plan(NamedTuple):
    """The result of `plan`."""

    model: Model
    gpu_bytes: int
    chosen: Option
    """The requested setup. Without a request, it is the first that fits, or else the one that comes closest."""
    ranked: tuple[Option, ...]
    """The setups that fit, if no strategy was requested."""
    remedies: tuple[Option, ...]
    """Small changes to the chosen setup that would fit, if it does not."""
    findings: tuple[Finding, ...]

    @property
    def fits(self) -> bool:
        """Return whether the chosen setup fits on the GPUs."""
        return self.chosen.estimate.needed_bytes <= self.gpu_bytes

    def to_json(self) -> dict[str, object]:
        """Return the fields of `plan --json`."""
        chosen = self.chosen.estimate
        return {
            "model_type": self.model.model_type,
            "parameters": self.model.parameters,
            "trained_parameters": chosen.trained_parameters,
            "fits": self.fits,
            "gpu_memory_bytes": self.gpu_bytes,
            **self.chosen.to_json(),
            "peak_phase": chosen.peak.phase,
            "peak_parts_bytes": chosen.peak.parts,
            "allowance_bytes": chosen.allowance,
            "checkpoint_bytes": chosen.checkpoint_bytes,
            "ranked": [option.to_json() for option in self.ranked],
            "remedies": [option.to_json() for option in self.remedies],
            "findings": [finding.to_json() for finding in self.findings],
        }


class _Fitter(NamedTuple):
    """Tests setups for one model on one size of GPU."""

    model: Model
    gpu_bytes: int

    def fits(self, setup: Setup) -> bool:
        return estimate(self.model, setup).needed_bytes <= self.gpu_bytes

    def first_fit(self, setups: Iterable[Setup]) -> list[Setup]:
        """Return a list of the first setup that fits, which is empty if none does."""
        return next(([setup] for setup in setups if self.fits(setup)), [])

    def option(self, setup: Setup) -> Option:
        """Estimate a setup, and find its largest micro batch by doubling and then bisecting."""
        fitting, too_large = 0, 1
        while too_large <= MAX_MICRO_BATCH and self.fits(replace(setup, micro_batch=too_large)):
            fitting, too_large = too_large, 2 * too_large
        while too_large - fitting > 1 and fitting < MAX_MICRO_BATCH:
            middle = (fitting + too_large) // 2
            if self.fits(replace(setup, micro_batch=middle)):
                fitting = middle
            else:
                too_large = middle
        return Option(estimate(self.model, setup), fitting)


def _requested_setup(model: Model, request: PlanRequest) -> Setup:
    """Combine the options with the DeepSpeed config. If neither names a strategy, use the first candidate."""
    config, strategy = request.deepspeed, request.strategy
    if config and strategy and strategy not in ZERO_STAGES:
        raise ShardmendError(f"--config cannot be combined with --strategy {strategy}.")
    default: Strategy = "single" if request.gpus == 1 else "ddp"
    strategy = strategy or (config.strategy if config else default)
    if strategy == "single" and request.gpus > 1:
        raise ShardmendError(f"--strategy single is for one GPU, not {request.gpus}.", "Use --strategy ddp.")
    is_overridden = request.micro_batch and request.accumulation
    micro_batch, accumulation = config.batch(request.gpus) if config and not is_overridden else (None, None)
    micro_batch, accumulation = request.micro_batch or micro_batch or 1, request.accumulation or accumulation or 1
    setup = Setup(strategy, request.gpus, micro_batch, request.seq_len, request.checkpointing, request.lora_rank)
    setup = config.apply_to(setup, model.hidden_size) if config else setup
    setup = replace(setup, accumulation=accumulation, offload=request.offload or setup.offload)
    if (request.strategy or config) and setup.zero_stage < {"none": 0, "optimizer": 1, "all": 3}[setup.offload]:
        needed = "zero3" if setup.offload == "all" else "zero1, zero2 or zero3"
        raise ShardmendError(f"--offload {setup.offload} needs --strategy {needed}.")
    return setup


def _candidates(setup: Setup, offload: Offload | None) -> list[Setup]:
    table = _ON_ONE_GPU if setup.gpus == 1 else _BY_COMMUNICATION
    return [
        replace(setup, strategy=name, offload=its_offload, fp32=setup.fp32 and name in ZERO_STAGES)
        for name, its_offload in table
        if offload in (None, its_offload)
    ]


def _find_remedies(fitter: _Fitter, setup: Setup) -> list[Setup]:
    """Return the smallest sufficient change of each kind: micro batch, checkpointing, strategy, GPUs and LoRA."""
    largest = fitter.option(setup).largest_micro_batch
    smallest = replace(setup, checkpointing=True, micro_batch=1)
    remedies = fitter.first_fit([replace(setup, micro_batch=largest)] if largest else [])
    remedies += fitter.first_fit([replace(setup, checkpointing=True), smallest])
    base = setup if remedies else smallest
    remedies += fitter.first_fit(_candidates(base, None))
    gpus, scaled_up = 2 * base.gpus, []
    while gpus <= _MAX_SUGGESTED_GPUS:
        scaled_up += _candidates(replace(base, gpus=gpus), "none")
        gpus *= 2
    remedies += fitter.first_fit(scaled_up)
    if not setup.lora_rank:
        remedies += fitter.first_fit(_candidates(replace(base, lora_rank=_SUGGESTED_LORA_RANK), "none"))
    seq_len = setup.seq_len // 2
    while not remedies and seq_len >= _MIN_SUGGESTED_SEQ_LEN:  # Shorter sequences are the last resort.
        remedies = fitter.first_fit(_candidates(replace(smallest, seq_len=seq_len), None))
        seq_len //= 2
    return list(dict.fromkeys(remedies))


def _caveats(model: Model, request: PlanRequest, setup: Setup) -> Iterator[Finding]:
    if model.caveat:
        yield rules.ROUGH(model.caveat)
    if request.deepspeed:
        yield from request.deepspeed.findings()
    if request.gpu_bytes is None:
        yield rules.ASSUMED("Each GPU is assumed to have 80 GiB.", fix="Give its size with --gpu-memory.")
    if model.config["attn_logit_softcapping"]:
        more = eager_scores_bytes(model, setup) / GIB
        message = f"Fused attention is assumed. Transformers 5.27 runs it eagerly, with up to {more:,.1f} GiB more."
        yield rules.ROUGH(message, fix='Load the model with attn_implementation="flash_attention_2".')


def plan(model: Model, request: PlanRequest) -> Plan:
    """Return the plan for training `model` as `request` describes."""
    fitter, setup = _Fitter(model, request.gpu_bytes or DEFAULT_GPU_BYTES), _requested_setup(model, request)
    ranked: list[Option] = []
    if not request.strategy and not request.deepspeed:
        candidates = _candidates(setup, request.offload)
        fitting = []
        for candidate in candidates:  # Checkpointing costs a third more arithmetic, but no communication.
            fitting += fitter.first_fit([candidate, replace(candidate, checkpointing=True)])
        ranked = [fitter.option(each) for each in fitting]
        setup = fitting[0] if fitting else min(candidates, key=lambda each: estimate(model, each).needed_bytes)
    chosen, findings, remedies = fitter.option(setup), list(_caveats(model, request, setup)), []
    if setup.offload != "none":
        message = f"Each node is assumed to have the {chosen.estimate.host_bytes / GIB:,.0f} GiB of RAM that it needs."
        findings.append(rules.ASSUMED(message, fix="Run `shardmend env` on a node to see its RAM."))
    if not fitter.fits(setup):
        excess_gib = (chosen.estimate.needed_bytes - fitter.gpu_bytes) / GIB
        remedies = [fitter.option(each) for each in _find_remedies(fitter, setup)]
        message = f"{setup.label} on {format_count(setup.gpus, 'GPU')} needs {excess_gib:,.1f} GiB too much per GPU."
        findings.append(rules.NO_FIT(message, fix=None if remedies else "Use larger GPUs, or tensor parallelism."))
    return Plan(model, fitter.gpu_bytes, chosen, tuple(ranked), tuple(remedies), sort_by_severity(findings))
