"""The arithmetic of a global batch: micro batch, gradient accumulation and ranks."""

from dataclasses import dataclass
from math import isqrt


@dataclass(frozen=True)
class Batch:
    micro_batch: int
    accumulation: int
    ranks: int

    @property
    def samples(self) -> int:
        """In one optimizer step."""
        return self.micro_batch * self.accumulation * self.ranks

    def on(self, ranks: int) -> "Batch":
        """The same samples, or the nearest number that divides. A rank's batch never grows, so that it still fits."""
        each = max(round(self.samples / ranks), 1)
        divisors = {d for low in range(1, isqrt(each) + 1) if each % low == 0 for d in (low, each // low)}
        micro_batch = max(divisor for divisor in divisors if divisor <= self.micro_batch)
        return Batch(micro_batch, each // micro_batch, ranks)

    def to_json(self) -> dict[str, object]:
        return {**vars(self), "samples": self.samples}
