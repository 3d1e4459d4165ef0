"""Writing torch.distributed.checkpoint, which loads on any number of ranks however it was cut.

`.metadata` names the classes of torch 2.1, which every later release still loads.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from shardmend.checkpoints.containers.inert_pickle import MAX_DEPTH, Global, Instance, Size
from shardmend.checkpoints.containers.pickling import call, dumps, instance
from shardmend.checkpoints.containers.torch_writer import ALIGNMENT, Archive, Pickled, Stored
from shardmend.checkpoints.formats.optimizer_kinds import is_adam
from shardmend.checkpoints.formats.torch_targets import (
    extra_files,
    extras_of,
    optimizer_by_name,
    saved_names,
    saves_only_adapter,
)
from shardmend.checkpoints.formats.training_state import Files, TrainingState, scalar
from shardmend.frameworks.saved_state import find_scheduler_state
from shardmend.tensors.chunks import FlatRange, Shape
from shardmend.tensors.optimizer import ParamGroup
from shardmend.tensors.slicing import FlatSlice
from shardmend.tensors.tensor import Tensor

_METADATA = "torch.distributed.checkpoint.metadata"
_PROPERTIES = "torch.distributed._shard.sharded_tensor.metadata"
_MIN_CHUNK_BYTES = 4 << 20
"""A rank reads every chunk that it needs a part of. Below this size, more chunks cost more than they save."""
_MOST_ENTRIES = 5_000_000
_TORCH_ADAM_SETTINGS: dict[str, object] = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": None,
}
"""An Adam that lacks one of these lacks the feature, except that it may decay weights in either way. Given None for
that, torch's AdamW stays AdamW and its Adam stays Adam."""

_Path = tuple[str | int, ...]


def write_dcp(training_state: TrainingState, ranks: int) -> Files:
    optimizer = optimizer_by_name(_with_requested_keys(training_state), "DCP")
    model = saved_names(training_state.weights) if saves_only_adapter(training_state) else training_state.weights
    if training_state.loop is None:
        extras = {key: value for key, value in extras_of(training_state).items() if key not in ("model", "optimizer")}
        return _Folder("", ranks).files({"model": model, "optimizer": optimizer} | extras)
    files = _Folder("optimizer_0/", ranks).files({"optimizer": optimizer}) | extra_files(training_state)
    return files | _Folder("pytorch_model_fsdp_0/", ranks).files({"model": model})


def _with_requested_keys(training_state: TrainingState) -> TrainingState:
    """Add what `dcp.load` will ask for. It demands every key of the live optimizer, and a tensor for a tensor.

    `Optimizer.load_state_dict` makes these same changes to the state of another Adam, but only sees it afterwards.
    """
    groups, state = [], dict(training_state.state)
    for group in training_state.groups:
        added: dict[str, object] = {}
        if is_adam(group, state):
            added |= _TORCH_ADAM_SETTINGS
            for name in map(str, group.members):
                step = state.get(name, {}).get("step")
                if isinstance(step, (int, float)):
                    state[name] = state[name] | {"step": scalar(step)}
        if group.settings:
            added["param_names"] = list(group.members)  # which an optimizer has if it was given `named_parameters()`
            if find_scheduler_state(training_state.extras):
                added["initial_lr"] = None
        missing = {key: value for key, value in added.items() if key not in group.settings}
        groups.append(ParamGroup(group.settings | missing, group.members))
    return replace(training_state, groups=groups, state=state)


def _entries(value: object, path: _Path) -> Iterator[tuple[_Path, object]]:
    """As DCP takes a state apart: every dictionary, and the lists that hold dictionaries or tensors."""
    if len(path) > MAX_DEPTH:
        raise ValueError("a value holds itself")
    if isinstance(value, Instance) and value.name == "Counter" and value.args:  # MultiStepLR's milestones
        value = value.args[0]
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _entries(item, (*path, str(key)))
    elif isinstance(value, list) and any(isinstance(item, (dict, Tensor)) for item in value):
        for index, item in enumerate(value):
            yield from _entries(item, (*path, index))
    else:
        yield path, value


class _Folder:
    def __init__(self, prefix: str, ranks: int) -> None:
        self._prefix = prefix
        self._contents: list[list[Archive | bytes]] = [[] for _ in range(ranks)]
        self._sizes = [0] * ranks
        self._places: dict[object, object] = {}

    def files(self, state: dict[str, object]) -> Files:
        described, paths = {}, dict[str, _Path]()
        for path, value in _entries(state, ()):
            key = ".".join(map(str, path))
            if paths.setdefault(key, path) is not path or len(paths) > _MOST_ENTRIES:
                raise ValueError(f"DCP would give two of its entries the key {key[:80]!r}")
            if isinstance(value, Tensor):
                described[key] = self._add_tensor(key, value)
            else:
                described[key] = instance(f"{_METADATA}.BytesStorageMetadata", None)
                self._add(0, value, {"fqn": key, "index": None})
        fields = {"state_dict_metadata": described, "planner_data": paths, "storage_data": self._places}
        files = {f"{self._prefix}__{rank}_0.distcp": content for rank, content in enumerate(self._contents) if content}
        return files | {f"{self._prefix}.metadata": [dumps(instance(f"{_METADATA}.Metadata", fields))]}

    def _add(self, rank: int, value: object, index: dict[str, object]) -> None:
        archive, gap = Archive("archive", Pickled(value)), -self._sizes[rank] % ALIGNMENT
        place = {
            "relative_path": f"__{rank}_0.distcp",
            "offset": self._sizes[rank] + gap,
            "length": archive.size_bytes(),
        }
        self._places[instance(f"{_METADATA}.MetadataIndex", index)] = instance(
            "torch.distributed.checkpoint.filesystem._StorageInfo", place
        )
        self._contents[rank] += [bytes(gap), archive]
        self._sizes[rank] += gap + archive.size_bytes()

    def _add_tensor(self, key: str, tensor: Tensor) -> object:
        chunks: list[object] = []
        cut = list(_chunks(tensor, len(self._sizes)))
        for rank, (offsets, chunk) in enumerate(cut):
            # Steps stay in the first file. Another small tensor goes where there is least.
            home = rank if len(cut) > 1 or not tensor.shape else self._sizes.index(min(self._sizes))
            self._add(home, chunk, {"fqn": key, "index": len(chunks), "offset": Size(offsets)})
            chunks.append(
                instance(f"{_METADATA}.ChunkStorageMetadata", {"offsets": Size(offsets), "sizes": Size(chunk.shape)})
            )
        layout = call("torch.serialization._get_layout", "torch.strided")
        properties = (
            Global("torch", tensor.dtype.name),
            layout,
            False,
            call(f"{_PROPERTIES}.MEM_FORMAT_ENCODING", 0),
            False,
        )
        fields = {"properties": instance(f"{_PROPERTIES}.TensorProperties", properties), "size": Size(tensor.shape)}
        return instance(f"{_METADATA}.TensorStorageMetadata", fields | {"chunks": chunks})


def _chunks(tensor: Tensor, ranks: int) -> Iterator[tuple[Shape, Stored]]:
    """Along the first axis, as FSDP2 will want them."""
    if not tensor.shape or not tensor.numel:
        yield (0,) * len(tensor.shape), _rows(tensor, tensor.shape, 0)
        return
    rows, rest = tensor.shape[0], tensor.shape[1:]
    step = -(-rows // max(min(ranks, tensor.size_bytes // _MIN_CHUNK_BYTES), 1))
    for start in range(0, rows, step):
        yield (start, *(0,) * len(rest)), _rows(tensor, (min(step, rows - start), *rest), start * prod(rest))


def _rows(tensor: Tensor, shape: Shape, skip: int) -> Stored:
    return Stored(tensor.dtype, shape, lambda _: [FlatSlice(tensor, FlatRange(skip, skip + prod(shape)))])
