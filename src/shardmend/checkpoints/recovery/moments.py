"""Standing in for optimizer state that is lost.

Zeros are right for momentum, and wrong for a second moment: Adam divides by it, and its bias correction has long
worn off, so the next steps would be about ten times too large. A second moment therefore starts at a few times
the mean of what survives in the same kind of parameter. That errs towards small steps, and decays like any other.
"""

import re
import struct
from collections.abc import Iterable
from itertools import islice

import numpy as np

from shardmend.checkpoints.recovery.damage import Damage, plan_reads
from shardmend.checkpoints.transfer.executor import Executor, produce
from shardmend.checkpoints.transfer.plan import TensorSource
from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count, format_names
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import constant_array
from shardmend.tensors.dtypes import FLOAT32
from shardmend.tensors.geometry import crop, single_chunk, split_into_bands
from shardmend.tensors.optimizer import OptimizerState
from shardmend.tensors.tensor import Copy, Tensor

CAUTION = 4
"""Times the mean. The elements of one tensor differ widely, and the largest should not take large steps."""

_FROM_ZERO = frozenset({"exp_avg", "momentum_buffer", "grad_avg"})
_ESTIMATED = frozenset({"exp_avg_sq", "max_exp_avg_sq", "square_avg", "exp_inf", "sum"})
_SAMPLE_ELEMENTS = 1 << 16
_SAMPLED_PIECES = 4
_NUMBER = re.compile(r"\d+")


def lost_state(optimizers: Iterable[OptimizerState], damage: Damage) -> list[str]:
    """The parameters that lack part of their state."""
    return [
        str(name)
        for optimizer in optimizers
        for name, state in optimizer.state.items()
        if any(isinstance(value, Tensor) and plan_reads(value, damage).label == "lost" for value in state.values())
    ]


def reset_lost(storage: Storage, optimizer: OptimizerState, damage: Damage) -> list[Finding]:
    """Give each tensor that has gaps a copy that fills them. The data has to be audited first."""
    tensors = {
        (str(n), key): t for n, state in optimizer.state.items() for key, t in state.items() if isinstance(t, Tensor)
    }
    lost = [place for place, tensor in tensors.items() if plan_reads(tensor, damage).label == "lost"]
    means: dict[str, dict[str, float]] = {key: {} for _, key in lost if key in _ESTIMATED}
    for (name, key), tensor in tensors.items():
        if key in means and (mean := _mean(storage, tensor, damage)):
            kind = _NUMBER.sub("#", name)
            means[key][kind] = max(means[key].get(kind, 0), mean)
    counts: dict[str, int] = {}
    for name, key in lost:
        tensor = tensors[name, key]
        if key not in _FROM_ZERO and not means.get(key):
            why = "none of it survives to estimate it by" if key in means else "no value is known to be safe for it"
            raise ShardmendError(
                f"{key!r} of {name} is lost in {optimizer.file}, and {why}.",
                "Write a model with `shardmend repair`, and start a new optimizer with a warm-up.",
            )
        value = CAUTION * (means[key].get(_NUMBER.sub("#", name)) or max(means[key].values())) if key in means else 0
        fallback = constant_array(FLOAT32, tensor.numel, struct.pack("<f", min(value, 1e38))).view(0, tensor.shape)
        optimizer.state[name][key] = tensor = tensor._replace(
            copies=(*tensor.copies, Copy(FLOAT32, single_chunk(fallback), "fallback"))
        )
        counts[name] = max(counts.get(name, 0), plan_reads(tensor, damage).borrowed_elements().total())
    if not counts:
        return []
    total = sum({name: tensor.numel for (name, _), tensor in tensors.items() if tensor.shape}.values())
    amount = (
        f"{format_count(sum(counts.values()), 'weight')} ({100 * sum(counts.values()) / max(total, 1):.3g}% of those "
        "trained)"
    )
    message = f"The moments of {amount} are reset, in {format_names(counts, 2)}. These take smaller steps for a while."
    return [catalogue.MOMENTS_RESET(message, tensors=counts)]


def _mean(storage: Storage, tensor: Tensor, damage: Damage) -> float:
    arrays = (chunk.array for chunk in islice(damage.good(tensor.copies[0].chunks), _SAMPLED_PIECES))
    samples = [crop(array, *next(split_into_bands(array.shape, _SAMPLE_ELEMENTS))) for array in arrays]
    if not samples or not tensor.dtype.castable:
        return 0
    data = produce(
        Executor(damage.mend(storage)),
        [TensorSource("", array.shape, FLOAT32, single_chunk(array)) for array in samples],
    )
    return max(float(np.frombuffer(data, np.float32).mean(dtype=np.float64)), 0)
