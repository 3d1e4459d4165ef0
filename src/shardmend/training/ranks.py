"""Wraps the collectives that keep all ranks in step. Without a process group there is one rank."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_names, printable

T = TypeVar("T")


def world_size() -> int:
    """Return the number of ranks."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def current_rank() -> int:
    """Return this process's rank."""
    return dist.get_rank() if world_size() > 1 else 0


def on_device_of(model: Any) -> AbstractContextManager[Any]:
    """Return a context that makes the model's GPU the current one.

    NCCL passes objects through the current GPU, which is GPU 0 on every rank of a script that never sets it.
    """
    device = next((parameter.device for parameter in model.parameters()), None)
    is_elsewhere = device and device.type == "cuda" and device.index and not torch.cuda.current_device()
    return torch.cuda.device(device) if is_elsewhere and world_size() > 1 else nullcontext()


def assert_same_arguments(arguments: dict[str, object]) -> None:
    """Raise an error on all ranks unless they were all passed the same arguments."""
    first, *others = gather(arguments)
    for rank, other in enumerate(others, 1):
        for name in first:
            if other[name] != first[name]:
                message = f"The ranks differ in {name}: rank 0 has {first[name]}, and rank {rank} has {other[name]}."
                raise ShardmendError(f"{message} Nothing was changed.", "Make the same call on every rank.")


def gather(value: T) -> list[T]:
    """Return every rank's value."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def count_ranks(flags: Iterable[int], device: Any) -> list[int]:
    """Return on how many ranks each flag is set. `device` is the model's, for backends that need it."""
    numbers = list(map(int, flags))
    if world_size() == 1:
        return numbers
    if "gloo" in dist.get_backend():
        device = "cpu"
    elif device.type == "cpu" and torch.cuda.is_available():
        device = torch.cuda.current_device()
    total = torch.tensor(numbers, dtype=torch.int32, device=device)
    dist.all_reduce(total)
    return list(total.tolist())


class _Failure(NamedTuple):
    message: str
    fix: str | None
    exit_code: int
    findings: tuple[Finding, ...]


def run_on_all_ranks(work: Callable[[], T], *, outcome: str = "") -> T:
    """Run a function that does not communicate. If it fails on any rank, all ranks raise the same error.

    `outcome` is a sentence for that error, which tells the user what state the failure leaves.
    """
    results: list[T] = []
    cause, failure = None, None
    try:
        results.append(work())
    except ShardmendError as error:
        failure = _Failure(str(error), error.fix, error.exit_code, error.findings)
    except Exception as error:
        cause, failure = error, _Failure(f"{type(error).__name__}: {error}", None, 2, ())
    failures = {rank: failed for rank, failed in enumerate(gather(failure)) if failed}
    if not failures:
        return results[0]
    first = failures[min(failures)]
    text = " ".join(filter(None, [first.message, outcome, first.fix]))
    failed_ranks = [str(rank) for rank, failed in failures.items() if failed.message == first.message]
    if len(failed_ranks) < world_size():
        text = f"On rank {format_names(failed_ranks)}: {text}"
    raise ShardmendError(printable(text), first.fix, exit_code=first.exit_code, findings=first.findings) from cause


def run_on_rank_zero(work: Callable[[], T]) -> T:
    """Run a function on rank 0, and give all ranks its result or its error."""
    return gather(run_on_all_ranks(lambda: [work()] if current_rank() == 0 else []))[0][0]
