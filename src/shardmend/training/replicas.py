"""Checks that the ranks which hold the same shard of a parameter agree on its values and its optimizer state."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from isal.isal_zlib import crc32

from shardmend.findings import training as rules
from shardmend.findings.finding import Finding, Severity
from shardmend.findings.formatting import format_names
from shardmend.training import live, ranks

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK_ELEMENTS = 1 << 22


def _fingerprint(value: object) -> Any:
    """Return the integer sum of a tensor's bits, which does not depend on the order of addition."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, (int, float)) else None
    part = live.local(value).detach()
    # A quantised tensor is a subclass with no bits of its own.
    if type(part) is not torch.Tensor or part.is_sparse or part.element_size() not in _INTEGERS:
        return None
    bits = part.reshape(-1).view(_INTEGERS[part.element_size()])
    return sum(chunk.sum(dtype=torch.int64) for chunk in bits.split(_CHUNK_ELEMENTS))


def current_state(model: Any, optimizers: list[Any]) -> dict[str, dict[str, Any]]:
    """Return the optimizer state that this rank keeps up to date, by parameter. Every rank calls it.

    Some optimizers, such as the distributed form of Muon, update each parameter's state on one rank only. `resume`
    loads all of it on every rank, so state that only other ranks have changed since then is left out.
    """
    names = {id(parameter): name for name, parameter in live.parameters_of(model).items()}
    states = {
        names[id(parameter)]: state
        for optimizer in optimizers
        for parameter, state in live.state_holder(optimizer).state.items()
        if id(parameter) in names and state
    }
    loaded = live.history_of(model).loaded_states
    unchanged = {name for name, state in states.items() if loaded.get(name) == live.state_version(state)}
    stale = unchanged - set.intersection(*ranks.gather(unchanged))
    return {name: state for name, state in states.items() if name not in stale}


def _is_replicated(model: Any, optimizers: list[Any], zero: Any) -> bool:
    """Return whether the framework keeps the model equal on all ranks. Local SGD lets it differ on purpose."""
    wrappers = [module for module in model.modules() if live.is_a(module, "DistributedDataParallel")]
    if any(live.is_a(optimizer, "PostLocalSGDOptimizer") for optimizer in optimizers):
        return False
    if wrappers:
        return all(
            ddp.require_backward_grad_sync and ddp.process_group.size() == ranks.world_size() for ddp in wrappers
        )
    parameters = live.parameters_of(model).values()
    return zero is not None or all(
        live.is_dtensor(p) and p.device_mesh.size() == ranks.world_size() for p in parameters
    )


def _fingerprints(model: Any, states: dict[str, dict[str, Any]]) -> dict[tuple[str, object], tuple[object, object]]:
    """Return the fingerprints of each shard of a parameter, and of its optimizer state."""
    slices = live.rank_local_parameters(model)
    parameters = {n: p for n, p in live.parameters_of(model).items() if n not in slices}
    # All sums are queued on the device before any result is read.
    started = {
        n: (_fingerprint(p), {k: _fingerprint(v) for k, v in states.get(n, {}).items()}) for n, p in parameters.items()
    }

    def plain(fingerprint: Any) -> object:
        return fingerprint.item() if isinstance(fingerprint, torch.Tensor) else fingerprint

    return {
        (name, live.region(parameters[name])): (
            plain(weight),
            tuple(sorted((key, plain(fingerprint)) for key, fingerprint in state.items())),
        )
        for name, (weight, state) in started.items()
    }


def find_diverged_replicas(model: Any, optimizers: list[Any], zero: Any = None) -> Iterator[Finding]:
    """Report replicas that differ. Every rank calls it. `zero` is DeepSpeed's optimizer, or None.

    A difference is an error only where the framework keeps replicas. Elsewhere the ranks may hold their own slices.
    """
    if ranks.world_size() == 1:
        return
    unsharded = [optimizer for optimizer in optimizers if live.state_holder(optimizer) is optimizer]
    fingerprints = _fingerprints(model, current_state(model, unsharded))
    summaries = ranks.gather((crc32(repr(list(fingerprints)).encode()), crc32(repr(fingerprints).encode())))
    if len(set(summaries)) == len(dict(summaries)):
        return
    weights: dict[tuple[str, object], dict[int, object]] = defaultdict(dict)
    states: dict[tuple[str, object], dict[int, object]] = defaultdict(dict)
    for rank, rank_fingerprints in enumerate(ranks.gather(fingerprints)):
        has_any_state = any(state for _, state in rank_fingerprints.values())
        for part, (weight, state) in rank_fingerprints.items():
            weights[part][rank] = weight
            if state or not has_any_state:  # the ranks may have divided the state among them
                states[part][rank] = state
    severity: Severity = "error" if all(ranks.gather(_is_replicated(model, optimizers, zero))) else "warning"
    for what, by_part in (("weights", weights), ("optimizer state", states)):
        diverged = {name: outliers for (name, _), by_rank in by_part.items() if (outliers := _outliers(by_rank))}
        if diverged:
            outliers = sorted({rank for by_rank in diverged.values() for rank in by_rank})
            message = (
                f"The ranks disagree on the {what} of {format_names(diverged)}. "
                f"Differing from the majority: rank {format_names(list(map(str, outliers)))}."
            )
            yield rules.REPLICAS_DIVERGED(message, rank=outliers[0], tensors=diverged, severity=severity)


def _outliers(fingerprints: dict[int, object]) -> list[int]:
    usual = Counter(fingerprints.values()).most_common(1)[0][0]
    return [rank for rank, fingerprint in fingerprints.items() if fingerprint != usual]
