"""The batch: train batch = micro batch x accumulation steps x data-parallel ranks."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from shardmend.findings import configs as rules
from shardmend.findings.shared_causes import batch_size_fix
from shardmend.preflight.configs.deepspeed.job import Job, as_whole
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node


class Batch(NamedTuple):
    """None is a figure that is not known."""

    train: int | None
    micro: int | None
    accumulation: int | None
    ranks: int | None

    @property
    def known_product(self) -> int:
        return prod(factor or 1 for factor in self[1:])

    @property
    def adds_up(self) -> bool:
        if self.train is None:
            return True
        return self.train % self.known_product == 0 if None in self else self.train == self.known_product

    def solved(self) -> "Batch":
        if self.count(None) != 1 or not self.adds_up:
            return self
        missing = self.known_product if self.train is None else self.train // self.known_product
        return Batch(*(figure or missing for figure in self))

    @property
    def factors(self) -> str:
        names = zip(self[1:], ("micro batch", "accumulation", "ranks"), strict=True)
        return " x ".join(name if figure is None else f"{figure} {name}" for figure, name in names)


def _count(node: Node) -> int | None:
    whole = as_whole(node.value)
    return whole if whole and whole > 0 else None


def batch_of(job: Job) -> Batch:
    train, micro = job.config["train_batch_size"], job.config["train_micro_batch_size_per_gpu"]
    accumulation = job.config["gradient_accumulation_steps"]
    # DeepSpeed derives the steps from the other two. Accelerate, and so the Trainer, writes 1 before it can.
    is_one = accumulation.is_unset and (job.route != "raw" or train.is_unset or micro.is_unset)
    return Batch(_count(train), _count(micro), 1 if is_one else _count(accumulation), job.data_parallel_size)


def check_batch(job: Job) -> Iterator[Issue]:
    train, batch = job.config["train_batch_size"], batch_of(job)
    if train.is_unset and job.config["train_micro_batch_size_per_gpu"].is_unset:
        message = "Neither train_batch_size nor train_micro_batch_size_per_gpu is set, and DeepSpeed needs one."
        yield train.issue(rules.BATCH_MISSING, message)
    elif not batch.adds_up:
        result = "has no whole solution" if None in batch else f"is {batch.known_product}"
        message = f"train_batch_size is {batch.train}, and {batch.factors} {result}. DeepSpeed refuses to start."
        yield train.issue(rules.BATCH_MISMATCH, message, _remedy(batch))


def _remedy(batch: Batch) -> str | None:
    """An open factor is taken as near as it comes, so that the global batch changes least."""
    train, micro, steps, ranks = batch
    if not (train and ranks):
        return None
    micro = micro or max(round(train / batch.known_product), 1)
    return batch_size_fix(train, micro, steps or max(round(train / (micro * ranks)), 1), ranks)
