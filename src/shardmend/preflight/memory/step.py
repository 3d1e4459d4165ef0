"""One forward and backward pass, as the places at which its memory can peak. No strategy is known here."""

from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from shardmend.preflight.memory.activations import Activations
from shardmend.preflight.memory.model import Layer, Model
from shardmend.preflight.memory.setup import Setup

Place = Literal["forward pass", "loss", "head's backward pass", "layers' backward pass", "embedding's backward pass"]


class Point(NamedTuple):
    place: Place
    activations: int
    logits: int
    copies: int
    """Bytes of weights that the pass made for itself: autocast's, and experts merged with their adapters."""
    done: int = 0
    """Elements of the gradients that autograd has handed over."""
    pending: int = 0
    """Elements of the gradients that it still holds."""
    layer: int = -1


class Step:
    def __init__(self, model: Model, setup: Setup) -> None:
        self.model, self.setup = model, setup
        self._activations = activations = Activations(model, setup)
        kinds = set(model.layers)
        self._trained = {each: each.adapters(setup.lora_rank) if setup.lora_rank else each.sizes for each in kinds}
        self._saved = {each: setup.tokens * activations.saved(each) for each in kinds}
        self._in_flight = {each: setup.tokens * activations.in_flight(each) for each in kinds}

    def trained_in(self, layer: Layer) -> list[int]:
        return self._trained[layer]

    @cached_property
    def trained(self) -> list[int]:
        """The size of each parameter that is trained, in the model's order."""
        if not self.setup.lora_rank:
            return self.model.sizes
        return [size for layer in self.model.layers for size in self.trained_in(layer)]

    @cached_property
    def trained_numel(self) -> int:
        return sum(self.trained)

    @property
    def frozen_numel(self) -> int:
        return self.model.parameters if self.setup.lora_rank else 0

    def _copies(self, layer: Layer) -> int:
        setup = self.setup
        if setup.lora_rank:
            return setup.compute_bytes * layer.expert_numel + 2 * sum(self.trained_in(layer)) * setup.autocast
        return 2 * layer.linear_numel * setup.autocast

    def points(self) -> Iterator[Point]:
        model, setup, activations = self.model, self.setup, self._activations
        kept = [self._saved[layer] for layer in model.layers]
        copies = [self._copies(layer) for layer in model.layers]
        if setup.checkpointing:
            held, held_copies = [setup.tokens * activations.stream * model.width] * len(kept), [0] * len(kept)
        else:
            held, held_copies = kept, copies
        # Autocast caches its casts until the forward pass ends, with checkpointing too.
        cached = sum(copies) if setup.autocast and not setup.lora_rank else sum(held_copies)
        yield from self._at_the_head(sum(held) + setup.tokens * activations.after_layers(), cached, sum(held_copies))
        # A tied head's gradient waits in autograd for the embedding's.
        waiting = model.embedding if model.is_tied and not setup.lora_rank else 0
        done, below, copies_below = 0 if setup.lora_rank else sum(model.head), sum(held), sum(held_copies)
        for index, layer in reversed(list(enumerate(model.layers))):
            below, copies_below = below - held[index], copies_below - held_copies[index]
            alive = below + kept[index] + self._in_flight[layer]
            trained = self.trained_in(layer)
            newest = layer.expert_numel if setup.lora_rank and layer.expert_numel else max(trained)
            place: Place = "layers' backward pass"
            yield Point(place, alive, 0, copies_below + copies[index], done, waiting + newest, index)
            done += sum(trained)
            yield Point(place, below, 0, copies_below, done, waiting, index)
        if not setup.lora_rank:
            # The head's is a view, so their sum is a third tensor. Autocast and ZeRO-3 give one that can be added to.
            summed = 0 if setup.autocast or setup.zero_stage == 3 else waiting
            yield Point("embedding's backward pass", 0, 0, 0, done, waiting + model.embedding + summed)

    def _at_the_head(self, activations: int, cached: int, copies: int) -> Iterator[Point]:
        model, setup = self.model, self.setup
        logits = setup.tokens * model.config["vocab_size"]
        capped = setup.compute_bytes * logits * bool(model.config.get("final_logit_softcapping"))
        head_copy = 2 * model.embedding * (setup.autocast and not setup.lora_rank)
        # The logits, their fp32 copy and their log-softmax. Then that, and the gradients after and before it.
        yield Point("forward pass", activations, (8 if setup.fp32 else 10) * logits + capped, cached + head_copy)
        yield Point("loss", activations, 12 * logits + capped, copies + head_copy)
        pending = 0 if setup.lora_rank else model.embedding
        yield Point("head's backward pass", activations, setup.compute_bytes * logits, copies + head_copy, 0, pending)
