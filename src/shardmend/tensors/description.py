"""A checkpoint as logical tensors. Readers build this, and nothing after them knows a format."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Literal, NamedTuple

from shardmend.findings.finding import Finding
from shardmend.tensors.dtypes import DType
from shardmend.tensors.geometry import whole
from shardmend.tensors.pieces import Array, Piece, Record, Shape
from shardmend.tensors.training import Engine, Optimizer

Role = Literal["parameter", "buffer", "moment", "unknown"]
Origin = Literal["own", "other rank", "filler"]
Label = Literal["verified", "unchecked", "reduced", "filled", "lost"]


class Copy(NamedTuple):
    """One stored copy of a tensor. Its pieces do not overlap, and leave gaps where files are missing."""

    dtype: DType
    pieces: Iterable[Piece]
    """May be a rule that makes the pieces each time it is iterated, so that 512 ranks cost no more than 2."""
    origin: Origin = "own"
    """other rank: a buffer, which may differ from the one that rank 0 had. filler: from another step or model."""
    recorded_label: Label | None = None
    """The label that the copy was written with, if it is the output of a repair."""


class Tensor(NamedTuple):
    shape: Shape
    copies: tuple[Copy, ...]
    """The first is the authority. The others equal it after rounding to their own type."""
    role: Role = "unknown"
    tied_to: str | None = None
    """The name under which the files store this tensor, if it is a second name for it."""

    @property
    def dtype(self) -> DType:
        return self.copies[0].dtype

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.numel * self.dtype.itemsize


def stored_whole(array: Array, role: Role = "unknown") -> Tensor:
    return Tensor(array.shape, (Copy(array.dtype, whole(array)),), role)


@dataclass
class Description:
    """All that the metadata says, as far as damage lets it be read."""

    layout: str
    weights: dict[str, Tensor] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    """Weights known by name only: no readable file gives their shape or their values."""
    names_complete: bool = True
    """False if there may be weights that not even `absent` lists."""
    omits_frozen: bool = False
    """True if frozen weights were left out on purpose."""
    may_omit_frozen: bool = False
    """True if the files would look the same had frozen weights been left out."""
    omitted: list[str] = field(default_factory=list)
    """The weights that were left out on purpose, where a config or a base model names them."""
    expected_names: frozenset[str] = frozenset()
    """The weights that the config's model has, if its architecture is known."""
    was_compared: bool = False
    """True if the names were compared with those of a known architecture or of a base model."""
    wrapped_names: dict[str, str] = field(default_factory=dict)
    """For each exported file whose names had a wrapper's prefix, one of those names as it is stored."""
    recorded_labels: dict[str, Label] = field(default_factory=dict)
    """The weights that an earlier repair labelled `reduced` or `filled`."""
    stale_files: set[str] = field(default_factory=set)
    """Files that a heuristic takes to be from another step. They count as damaged unless that is accepted."""
    shapes_inferred: bool = False
    """True if the shapes are only the extent of the pieces that were found."""
    in_order: bool = False
    """True if `weights` lists the parameters as the model does."""
    flat_pieces: Literal["parameters", "local state"] | None = None
    """Set if each weight is the ranks' flat pieces of it, joined, and has lost its shape. FSDP loads a local state."""
    frozen: set[str] | None = None
    """The parameters that were not trained, where the files say so."""
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    """Every tensor of optimizer state, under names that serve only for messages."""
    has_optimizer: bool = False
    optimizers: list[Optimizer] = field(default_factory=list)
    """The same state by parameter. This and the next two are there only if the reader was asked to carry them."""
    extras: dict[str, object] = field(default_factory=dict)
    """What else the script saved in the same files: its scheduler, its counters."""
    engine: Engine | None = None
    optimizer_step: int | None = None
    """How often the optimizer has stepped, where its state is kept apart from the weights."""
    records: list[Record] = field(default_factory=list)
    """The records to verify in a full check, those that hold no weight included."""
    files: list[str] = field(default_factory=list)
    ranks: dict[str, int] = field(default_factory=dict)
    """The rank that wrote each file, where one did."""
    restored: dict[str, bytes | str | None] = field(default_factory=dict)
    """How to put the layout right: each path's true content, the file that has it now, or None for a leftover."""
    fillers: dict[str, str] = field(default_factory=dict)
    """The files of other steps or models that were added as a last resort, each with its checkpoint's path."""
    undated: bool = False
    """Whether the weights lie in several files that say nothing of their step."""
    suspect_files: set[str] = field(default_factory=set)
    """Files that seem to be the older ones, and so are the ones to distrust if copies disagree."""
    spare_files: set[str] = field(default_factory=set)
    """Files that hold only further copies, and that resuming does not read."""
    side_files: set[str] = field(default_factory=set)
    """Configs and tokenizer files that resuming does not read."""
    findings: list[Finding] = field(default_factory=list)
    step: int | None = None
    world_size: int | None = None
    written_by: str | None = None

    def take_in(self, other: "Description") -> None:
        """Add what another part of the checkpoint says about its files."""
        self.records += other.records
        self.files += other.files
        self.ranks |= other.ranks
        self.restored |= other.restored
        self.wrapped_names |= other.wrapped_names
        self.stale_files |= other.stale_files
        self.findings += other.findings

    def apply_recorded_labels(self) -> None:
        """Mark the copies of the weights that an earlier repair filled or reduced, so that outputs keep the label."""
        for name, label in self.recorded_labels.items():
            if tensor := self.weights.get(name):
                copies = tuple(copy._replace(recorded_label=label) for copy in tensor.copies)
                self.weights[name] = tensor._replace(copies=copies)

    def share_copies_with_ties(self) -> None:
        """After copies were added: give each second name those of the weight that it stands for."""
        for name, tensor in self.weights.items():
            if tensor.tied_to:
                self.weights[name] = tensor._replace(copies=self.weights[tensor.tied_to].copies)

    def stored_weights(self) -> dict[str, Tensor]:
        """Each weight once, without its second names."""
        return {name: tensor for name, tensor in self.weights.items() if tensor.tied_to is None}
