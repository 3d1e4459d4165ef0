"""The memory of one GPU at one moment."""

from typing import NamedTuple

from shardmend.preflight.memory.step import Point

PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")


class Usage(NamedTuple):
    """In bytes. `optimizer` includes fp32 master weights, and `buffers` the weights that are gathered for use."""

    phase: str = ""
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    logits: int = 0
    buffers: int = 0

    @property
    def parts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in PARTS}

    @property
    def total(self) -> int:
        return sum(self[1:])

    def during(self, phase: str, *, gradients: int = 0, buffers: int = 0) -> "Usage":
        return self._replace(phase=phase, gradients=self.gradients + gradients, buffers=self.buffers + buffers)

    def at(self, point: Point, *, gradients: int = 0, buffers: int = 0) -> "Usage":
        return self.during(point.place, gradients=gradients, buffers=buffers)._replace(
            weights=self.weights + point.copies, activations=point.activations, logits=point.logits
        )
