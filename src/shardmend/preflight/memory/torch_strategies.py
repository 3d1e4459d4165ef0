"""What PyTorch allocates on one GPU, under DDP and under FSDP2. Trained weights and their moments are fp32."""

from collections.abc import Iterator
from math import prod

from shardmend.preflight.memory.model import Layer
from shardmend.preflight.memory.step import Step
from shardmend.preflight.memory.usage import Usage


def replicated(step: Step) -> Iterator[Usage]:
    setup, trained = step.setup, step.trained_numel
    # DDP copies every gradient into buckets that it keeps.
    buckets = 4 * trained if setup.strategy == "ddp" else 0
    resting = Usage(weights=4 * trained + 2 * step.frozen_numel, optimizer=8 * trained, buffers=buckets)
    for point in step.points():
        yield resting.at(point, gradients=4 * ((trained if setup.accumulation > 1 else point.done) + point.pending))
    yield resting.during("optimizer's step", gradients=4 * trained)


def _padded(layer: Layer, ranks: int) -> int:
    """FSDP2 cuts along the first dimension, padded to a multiple of the ranks. For experts that is their count."""
    return sum(-(-shape[0] // ranks) * ranks * prod(shape[1:]) for shape in layer.shapes.values())


def fully_sharded(step: Step) -> Iterator[Usage]:
    """Each layer is a unit. The rest is the root unit, which stays gathered from the forward pass to the end."""
    model, setup, ranks = step.model, step.setup, step.setup.gpus
    padded = {layer: _padded(layer, ranks) for layer in set(model.layers)}
    adapters = [sum(step.trained_in(layer)) if setup.lora_rank else 0 for layer in model.layers]
    units = [padded[layer] + own for layer, own in zip(model.layers, adapters, strict=True)]
    root = sum(model.first) + sum(model.head)
    reduced, root_trained, head_trained = (adapters, 0, 0) if setup.lora_rank else (units, root, sum(model.head))
    trained = root_trained + sum(reduced)
    frozen = root + sum(units) - trained
    resting = Usage(weights=(4 * trained + 2 * frozen) // ranks, optimizer=8 * trained // ranks)

    def sharded(numel: int) -> int:
        return 4 * (trained if setup.accumulation > 1 else numel) // ranks

    # The root is gathered into a buffer, and copied out of that.
    yield resting.during("forward pass", gradients=sharded(0), buffers=4 * root + 2 * units[0])
    for point in step.points():
        whole = point.pending + min(point.done, head_trained)
        if point.layer >= 0:
            # This layer and the next, this layer's gradients, and the buffer in which the last one's are reduced.
            buffers, done = 2 * units[point.layer] + reduced[point.layer], sum(reduced[point.layer + 1 :])
            whole += sum(step.trained_in(model.layers[point.layer]))
        else:
            buffers, done = (reduced[0], sum(reduced)) if point.done else (units[-1], 0)  # the last layer is prefetched
        yield resting.at(point, gradients=sharded(done) + 2 * whole, buffers=2 * (root + buffers))
    # The root's gradients are copied into a buffer. The head's outlives that, and the reduced shard is cast to fp32.
    yield resting.during("gradient reduction", gradients=sharded(sum(reduced)), buffers=4 * root_trained)
    buffers = 2 * (root_trained + head_trained + root_trained // ranks)
    yield resting.during("gradient reduction", gradients=sharded(trained), buffers=buffers)
