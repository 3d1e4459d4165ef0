"""The arithmetic of a global batch, which is micro batch x gradient accumulation steps x data-parallel ranks."""

from dataclasses import dataclass
from math import isqrt

_MAX_SAMPLES = 10**9
_MAX_SUGGESTED_MICRO_BATCH = 4096


@dataclass(frozen=True)
class Batch:
    """A global batch whose three factors are all known."""

    micro_batch: int
    accumulation: int
    ranks: int

    @staticmethod
    def parse(micro_batch: object, accumulation: object, ranks: object) -> "Batch | None":
        """Return the batch for values read from a file, or None unless they are all plausible counts."""
        batch = Batch(as_count(micro_batch) or 0, as_count(accumulation) or 0, as_count(ranks) or 0)
        return batch if 0 < batch.samples <= _MAX_SAMPLES else None

    @property
    def samples(self) -> int:
        """Return the number of samples in one optimizer step."""
        return self.micro_batch * self.accumulation * self.ranks

    def on(self, ranks: int) -> "Batch":
        """Return the batch for another number of ranks, with the nearest number of samples that they divide.

        The micro batch never grows, so that it still fits in memory.
        """
        return _split(max(round(self.samples / ranks), 1), self.micro_batch, ranks)

    def with_micro_batch_at_most(self, limit: int) -> "Batch":
        """Return a batch of the same samples on the same ranks, with the largest micro batch up to `limit`."""
        return _split(self.micro_batch * self.accumulation, min(limit, _MAX_SUGGESTED_MICRO_BATCH), self.ranks)

    def to_json(self) -> dict[str, object]:
        """Return the three factors and their product."""
        return {**vars(self), "samples": self.samples}


@dataclass(frozen=True)
class PartialBatch:
    """A global batch as a config states it. None stands for a figure that is not known."""

    samples: int | None
    micro_batch: int | None
    accumulation: int | None
    ranks: int | None

    @property
    def factors(self) -> tuple[int | None, ...]:
        """Return the micro batch, the accumulation steps and the ranks."""
        return self.micro_batch, self.accumulation, self.ranks

    @property
    def known_product(self) -> int:
        """Return the product of the factors that are known."""
        return (self.micro_batch or 1) * (self.accumulation or 1) * (self.ranks or 1)

    @property
    def is_consistent(self) -> bool:
        """Return whether whole numbers for the unknown figures can make the factors multiply to `samples`."""
        if self.samples is None:
            return True
        if None in self.factors:
            return self.samples % self.known_product == 0
        return self.samples == self.known_product

    @property
    def formula(self) -> str:
        """Return the product of the factors as text, such as "2 micro batch x accumulation x 4 ranks"."""
        factors = zip(self.factors, ("micro batch", "accumulation", "ranks"), strict=True)
        return " x ".join(name if factor is None else f"{factor} {name}" for factor, name in factors)

    def nearest(self) -> Batch | None:
        """Return the batch with the known factors that comes closest to `samples`, or None if too little is known."""
        if not self.samples or not self.ranks:
            return None
        micro_batch = self.micro_batch or max(round(self.samples / self.known_product), 1)
        accumulation = self.accumulation or max(round(self.samples / (micro_batch * self.ranks)), 1)
        return Batch(micro_batch, accumulation, self.ranks)

    def solve(self) -> "PartialBatch":
        """Return the batch with its unknown figure filled in, if there is exactly one and the others determine it."""
        figures = (self.samples, *self.factors)
        if figures.count(None) != 1 or not self.is_consistent:
            return self
        missing = self.known_product if self.samples is None else self.samples // self.known_product
        return PartialBatch(*(figure or missing for figure in figures))

    def resolve(self) -> Batch | None:
        """Return the batch that DeepSpeed derives from these figures, or None if they are too few.

        DeepSpeed rounds down, and refuses to start if the result differs from `samples`.
        """
        if not self.ranks:
            return None
        samples_per_rank = (self.samples or 0) // self.ranks
        micro_batch = self.micro_batch or samples_per_rank // (self.accumulation or 1)
        if not micro_batch:
            return None
        return Batch.parse(micro_batch, self.accumulation or samples_per_rank // micro_batch or 1, self.ranks)


def as_count(value: object) -> int | None:
    """Return a value from a file as a positive integer, or None for "auto" and anything else that is not a count."""
    return int(value) if isinstance(value, (int, float)) and 1 <= value <= _MAX_SAMPLES else None


def describe_batch_fix(samples: int, batch: Batch) -> str:
    """Return advice for a DeepSpeed config whose `train_batch_size` is `samples`, while its factors make `batch`."""
    fix = f"Set train_batch_size to {batch.samples}, or remove it."
    if not samples or samples % batch.ranks:
        return fix
    samples_per_rank = samples // batch.ranks
    if batch.micro_batch and samples_per_rank % batch.micro_batch == 0:
        return f"{fix} To keep {samples}, set gradient_accumulation_steps to {samples_per_rank // batch.micro_batch}."
    kept = Batch(samples_per_rank, 1, batch.ranks).with_micro_batch_at_most(max(batch.micro_batch, 1))
    return f"{fix} To keep {samples}, use a micro batch of {kept.micro_batch} and {kept.accumulation} for accumulation."


def _split(samples_per_rank: int, max_micro_batch: int, ranks: int) -> Batch:
    """Return the batch with the largest micro batch, up to the limit, that divides `samples_per_rank`."""
    candidates = range(1, min(isqrt(samples_per_rank), max_micro_batch) + 1)
    divisors = [low for low in candidates if samples_per_rank % low == 0]
    divisors += [samples_per_rank // low for low in divisors]
    micro_batch = max(divisor for divisor in divisors if divisor <= max_micro_batch)
    return Batch(micro_batch, samples_per_rank // micro_batch, ranks)
