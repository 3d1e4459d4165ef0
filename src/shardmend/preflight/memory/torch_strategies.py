"""Model what PyTorch allocates on one GPU under DDP and FSDP2. Trained weights and their moments are fp32."""

from collections.abc import Iterator
from math import prod

from shardmend.preflight.memory.model import Layer
from shardmend.preflight.memory.step import Step, Usage


def ddp_usage(step: Step) -> Iterator[Usage]:
    """Yield the usage at each possible peak of a step on one GPU or under DDP."""
    setup, trained = step.setup, step.trained_numel
    # DDP copies every gradient into buckets that it keeps.
    buckets = 4 * trained if setup.strategy == "ddp" else 0
    persistent = Usage(weights=4 * trained + 2 * step.frozen_numel, optimizer=8 * trained, buffers=buckets)
    for point in step.peak_candidates():
        stored = trained if setup.accumulation > 1 else point.finished_grads
        yield persistent.at(point, gradients=4 * (stored + point.pending_grads))
    yield persistent.during("optimizer's step", gradients=4 * trained)


def _padded_numel(layer: Layer, ranks: int) -> int:
    """FSDP2 pads the first dimension to a multiple of the ranks. For experts, that dimension is their count."""
    return sum(-(-shape[0] // ranks) * ranks * prod(shape[1:]) for shape in layer.shapes.values())


def fsdp2_usage(step: Step) -> Iterator[Usage]:
    """Yield the usage at each possible peak of a step under FSDP2.

    Each layer is a unit. The rest is the root unit, which stays gathered from the forward pass to the end.
    """
    model, setup, ranks = step.model, step.setup, step.setup.gpus
    padded = {layer: _padded_numel(layer, ranks) for layer in set(model.layers)}
    adapters = [sum(step.trained_sizes_in(layer)) if setup.lora_rank else 0 for layer in model.layers]
    units = [padded[layer] + adapter for layer, adapter in zip(model.layers, adapters, strict=True)]
    root = sum(model.outer_sizes) + sum(model.head_sizes)
    reduced, root_trained, head_trained = (adapters, 0, 0) if setup.lora_rank else (units, root, sum(model.head_sizes))
    trained = root_trained + sum(reduced)
    frozen = root + sum(units) - trained
    persistent = Usage(weights=(4 * trained + 2 * frozen) // ranks, optimizer=8 * trained // ranks)

    def shard_bytes(numel: int) -> int:
        return 4 * (trained if setup.accumulation > 1 else numel) // ranks

    # The root is gathered into a buffer, and copied out of that.
    yield persistent.during("forward pass", gradients=shard_bytes(0), buffers=4 * root + 2 * units[0])
    for point in step.peak_candidates():
        unsharded = point.pending_grads + min(point.finished_grads, head_trained)
        if point.layer >= 0:
            # This layer and the next are gathered, and the previous layer's gradients are being reduced in a buffer.
            buffers, reduced_numel = 2 * units[point.layer] + reduced[point.layer], sum(reduced[point.layer + 1 :])
            unsharded += sum(step.trained_sizes_in(model.layers[point.layer]))
        elif point.finished_grads:
            buffers, reduced_numel = reduced[0], sum(reduced)
        else:  # The last layer is being prefetched.
            buffers, reduced_numel = units[-1], 0
        yield persistent.at(point, gradients=shard_bytes(reduced_numel) + 2 * unsharded, buffers=2 * (root + buffers))
    # The root's gradients are copied into a buffer. The head's outlives that, and the reduced shard is cast to fp32.
    yield persistent.during("gradient reduction", gradients=shard_bytes(sum(reduced)), buffers=4 * root_trained)
    buffers = 2 * (root_trained + head_trained + root_trained // ranks)
    yield persistent.during("gradient reduction", gradients=shard_bytes(trained), buffers=buffers)
