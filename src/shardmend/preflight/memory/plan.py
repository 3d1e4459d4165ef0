"""`plan`: whether a setup fits, which setups do, and what would if none does."""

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
from shardmend.preflight.memory.setup import Offload, Setup, Strategy

DEFAULT_GPU_BYTES = 80 * GIB
MAX_MICRO_BATCH = 1024
_MAX_GPUS = 1024
_SUGGESTED_RANK = 16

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
"""Gradients once a step; gradients every micro batch; weights too; and then the traffic to the host."""
_ON_ONE_GPU: tuple[tuple[Strategy, Offload], ...] = (("single", "none"), ("zero2", "optimizer"), ("zero3", "all"))


@dataclass(frozen=True)
class PlanRequest:
    """None leaves a choice to the DeepSpeed config, or else to the plan."""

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
    """A setup, and the largest micro batch with which it fits: 0 if none."""

    estimate: Estimate
    largest_micro_batch: int

    def to_json(self) -> dict[str, object]:
        setup = self.estimate.setup
        names = ("strategy", "gpus", "micro_batch", "seq_len", "accumulation", "checkpointing", "lora_rank", "offload")
        return {name: getattr(setup, name) for name in names} | {
            "largest_micro_batch": self.largest_micro_batch,
            "peak_allocated_bytes": self.estimate.peak.total,
            "needed_bytes": self.estimate.needed_bytes,
            "host_bytes": self.estimate.host_bytes,
        }


class Plan(NamedTuple):
    model: Model
    gpu_bytes: int
    chosen: Option
    """The one that was asked for, else the first that fits, else the one that comes closest."""
    ranked: tuple[Option, ...]
    """Where no strategy was asked for: those that fit."""
    remedies: tuple[Option, ...]
    """Where the chosen one does not fit: setups that would, each a small change away."""
    findings: tuple[Finding, ...]

    @property
    def fits(self) -> bool:
        return self.chosen.estimate.needed_bytes <= self.gpu_bytes

    def to_json(self) -> dict[str, object]:
        chosen = self.chosen.estimate
        return {
            "model_type": self.model.kind,
            "parameters": self.model.parameters,
            "trained_parameters": chosen.trained,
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


class _Card(NamedTuple):
    """One model on one size of GPU."""

    model: Model
    gpu_bytes: int

    def holds(self, setup: Setup) -> bool:
        return estimate(self.model, setup).needed_bytes <= self.gpu_bytes

    def option(self, setup: Setup) -> Option:
        fitting, too_large = 0, 1
        while too_large <= MAX_MICRO_BATCH and self.holds(replace(setup, micro_batch=too_large)):
            fitting, too_large = too_large, 2 * too_large
        while too_large - fitting > 1 and fitting < MAX_MICRO_BATCH:
            middle = (fitting + too_large) // 2
            holds = self.holds(replace(setup, micro_batch=middle))
            fitting, too_large = (middle, too_large) if holds else (fitting, middle)
        return Option(estimate(self.model, setup), fitting)


def _setup(model: Model, request: PlanRequest) -> Setup:
    """With the first candidate's strategy, where none is asked for."""
    config, strategy = request.deepspeed, request.strategy
    if config and strategy and not strategy.startswith("zero"):
        raise ShardmendError(f"A DeepSpeed config does not go with --strategy {strategy}.")
    strategy = strategy or (config.strategy if config else "single" if request.gpus == 1 else "ddp")
    if strategy == "single" and request.gpus > 1:
        raise ShardmendError(f"--strategy single is for one GPU, not {request.gpus}.", "Use --strategy ddp.")
    is_overridden = request.micro_batch and request.accumulation
    micro, steps = config.batch(request.gpus) if config and not is_overridden else (None, None)
    micro, steps = request.micro_batch or micro or 1, request.accumulation or steps or 1
    setup = Setup(strategy, request.gpus, micro, request.seq_len, request.checkpointing, request.lora_rank, steps)
    setup = config.apply_to(setup, model.width) if config else setup
    setup = replace(setup, offload=request.offload or setup.offload)
    if (request.strategy or config) and setup.zero_stage < {"none": 0, "optimizer": 1, "all": 3}[setup.offload]:
        needed = "zero3" if setup.offload == "all" else "zero1, zero2 or zero3"
        raise ShardmendError(f"--offload {setup.offload} needs --strategy {needed}.")
    return setup


def _candidates(setup: Setup, offload: Offload | None) -> list[Setup]:
    table = _ON_ONE_GPU if setup.gpus == 1 else _BY_COMMUNICATION
    return [
        replace(setup, strategy=name, offload=place, fp32=setup.fp32 and name.startswith("zero"))
        for name, place in table
        if offload in (None, place)
    ]


def _first_fit(card: _Card, setups: Iterable[Setup]) -> list[Setup]:
    return next(([setup] for setup in setups if card.holds(setup)), [])


def _remedies(card: _Card, setup: Setup) -> list[Setup]:
    """Of each kind of change, the smallest that is enough. The later kinds come on top of the first two."""
    largest = card.option(setup).largest_micro_batch
    lean = replace(setup, checkpointing=True, micro_batch=1)
    found = _first_fit(card, [replace(setup, micro_batch=largest)] if largest else [])
    found += _first_fit(card, [replace(setup, checkpointing=True), lean])
    base = setup if found else lean
    found += _first_fit(card, _candidates(base, None))
    more = (replace(base, gpus=base.gpus << power) for power in range(1, 11) if base.gpus << power <= _MAX_GPUS)
    found += _first_fit(card, (each for wider in more for each in _candidates(wider, "none")))
    if not setup.lora_rank:
        found += _first_fit(card, _candidates(replace(base, lora_rank=_SUGGESTED_RANK), "none"))
    shorter = (replace(lean, seq_len=lean.seq_len >> power) for power in range(1, 21) if lean.seq_len >> power >= 128)
    return list(dict.fromkeys(found or _first_fit(card, (each for one in shorter for each in _candidates(one, None)))))


def _findings(model: Model, request: PlanRequest, setup: Setup) -> Iterator[Finding]:
    if model.doubt:
        yield rules.ROUGH(model.doubt)
    if request.deepspeed:
        yield from request.deepspeed.findings()
    if request.gpu_bytes is None:
        yield rules.ASSUMED("The GPU is taken to have 80 GiB.", fix="Give its size with --gpu-memory.")
    if model.config.get("attn_logit_softcapping", model.kind == "gemma2"):
        more = eager_scores_bytes(model, setup) / GIB
        message = f"Attention is counted as fused. Transformers 5.27 runs it eagerly, with up to {more:,.1f} GiB more."
        yield rules.ROUGH(message, fix='Load the model with attn_implementation="flash_attention_2".')


def plan(model: Model, request: PlanRequest) -> Plan:
    card, setup = _Card(model, request.gpu_bytes or DEFAULT_GPU_BYTES), _setup(model, request)
    ranked: list[Option] = []
    if not request.strategy and not request.deepspeed:
        candidates = _candidates(setup, request.offload)
        # Recomputing costs a third more arithmetic, and no communication.
        fitting = [
            found for each in candidates for found in _first_fit(card, [each, replace(each, checkpointing=True)])
        ]
        ranked = [card.option(each) for each in fitting]
        setup = fitting[0] if fitting else min(candidates, key=lambda each: estimate(model, each).needed_bytes)
    chosen, findings, remedies = card.option(setup), list(_findings(model, request, setup)), []
    if setup.offload != "none":
        ram = f"{chosen.estimate.host_bytes / GIB:,.0f} GiB"
        findings.append(
            rules.ASSUMED(f"Each node is taken to have {ram} of RAM.", fix="`shardmend env` shows a node's.")
        )
    if not card.holds(setup):
        lacking = (chosen.estimate.needed_bytes - card.gpu_bytes) / GIB
        remedies = [card.option(each) for each in _remedies(card, setup)]
        message = f"{setup.label} on {format_count(setup.gpus, 'GPU')} needs {lacking:,.1f} GiB more than each has."
        findings.append(rules.NO_FIT(message, fix=None if remedies else "It takes larger GPUs, or tensor parallelism."))
    return Plan(model, card.gpu_bytes, chosen, tuple(ranked), tuple(remedies), sort_by_severity(findings))
