"""Which ranks share each flat group of parameters.

All do, but for a group of experts. With expert parallelism E, each rank holds one of E slices of the experts,
numbered from 0 in its own files, and shares that slice's state with the other ranks that hold it.
"""

import re
from collections.abc import Iterator, KeysView
from typing import NamedTuple

from shardmend.checkpoints.formats.deepspeed.files import Model
from shardmend.checkpoints.formats.deepspeed.partitions import Group
from shardmend.checkpoints.formats.deepspeed.ranks import Ranks
from shardmend.findings.errors import unsupported_layout_error
from shardmend.tensors.chunks import Shape

EXPERT = re.compile(r"((?:.*\.)?deepspeed_moe\.experts\.deepspeed_experts\.)(\d{1,6})(\..+)", re.DOTALL)


class Share(NamedTuple):
    flat: int
    """Which flat tensor of each rank's file it is."""
    group: Group
    holders: range
    """The rank of each part."""

    @property
    def names(self) -> KeysView[str]:
        return self.group.shapes.keys()


def shares_of(ranks: Ranks, model: Model) -> list[Share]:
    """The groups, after rejecting each optimizer file that was cut from other parameters."""
    counts, held = [len(shapes) for shapes in model.groups], ranks.optimizer_states
    paddings = next((s.paddings for s in held.values() if s.paddings and list(map(len, s.paddings)) == counts), None)
    partitions = next((s.partitions for s in held.values() if len(s.partitions) == len(counts)), None)
    partitions = partitions or [ranks.world_size] * len(counts)
    shares = [
        Share(index, Group(shapes, paddings[index] if paddings else None, ranks.stage or 2, len(holders)), holders)
        for index, parts in enumerate(partitions)
        for shapes, holders in _slices(ranks, model, index, parts)
    ]
    for rank, states in list(held.items()):
        fitting = (s.group.fits(s.holders.index(rank), states.masters[s.flat]) for s in shares if rank in s.holders)
        if (states.partitions, states.paddings) != (partitions, paddings) or not all(fitting):
            message = f"The file's weights are not rank {rank}'s share of the parameters that the model states list."
            ranks.reject(held, rank, message)
    return shares


def _slices(ranks: Ranks, model: Model, index: int, parts: int) -> Iterator[tuple[dict[str, Shape], range]]:
    shapes, world_size = model.groups[index], ranks.world_size
    if parts == world_size:
        yield shapes, range(world_size)
        return
    experts = [match for match in map(EXPERT.fullmatch, shapes) if match]
    if len(experts) < len(shapes) or world_size % parts:
        path = ranks.first.path if ranks.first else ""
        raise unsupported_layout_error(
            path, "part of a checkpoint with expert parallelism outside DeepSpeed's own MoE layer"
        )
    local: dict[str, int] = {}
    for match in filter(None, map(EXPERT.fullmatch, [*(n for group in model.groups for n in group), *model.frozen])):
        local[match[1]] = max(local.get(match[1], 0), int(match[2]) + 1)
    slices, data_first = world_size // parts, model.config.get("use_data_before_expert_parallelism") is True
    if ranks.first and not {count * slices for layer, count in local.items() if layer == experts[0][1]} <= {
        *ranks.first.experts
    }:
        raise unsupported_layout_error(
            ranks.first.path, "part of a mixture-of-experts checkpoint with only some experts trained"
        )
    for number in range(slices):
        named = {f"{m[1]}{number * local[m[1]] + int(m[2])}{m[3]}": shapes[m[0]] for m in experts}
        yield named, range(number * parts, (number + 1) * parts) if data_first else range(number, world_size, slices)
