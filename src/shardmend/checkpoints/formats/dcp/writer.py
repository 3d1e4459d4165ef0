"""Writing a DCP checkpoint, which loads on any number of ranks however it was sharded.

`.metadata` names the classes of torch 2.1, which every later release still loads.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from shardmend.checkpoints.containers.inert_pickle import MAX_DEPTH, Global, Instance, Size
from shardmend.checkpoints.containers.pickling import call, dumps, instance
from shardmend.checkpoints.containers.torch_writer import ALIGNMENT, Archive, Pickled, Stored
from shardmend.checkpoints.formats.optimizer_kinds import is_adam
from shardmend.checkpoints.formats.torch_targets import extra_files, extras_of, fsdp_weights, optimizer_by_name
from shardmend.checkpoints.formats.training_state import Files, TrainingState, scalar
from shardmend.frameworks.saved_state import find_scheduler_state
from shardmend.tensors.chunks import FlatRange, Shape
from shardmend.tensors.optimizer import ParamGroup
from shardmend.tensors.slicing import FlatSlice
from shardmend.tensors.tensor import Tensor

_METADATA = "torch.distributed.checkpoint.metadata"
_PROPERTIES = "torch.distributed._shard.sharded_tensor.metadata"
_STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
_MIN_CHUNK_BYTES = 4 << 20
"""A rank reads every chunk that it needs a part of. Below this size, more chunks cost more than they save."""
_MAX_ENTRIES = 5_000_000
_TORCH_ADAM_DEFAULTS: dict[str, object] = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": None,
}
"""The values for settings that another library's Adam did not save. Its kind of weight decay is unknown, and with
`decoupled_weight_decay=None` torch's AdamW stays AdamW and its Adam stays Adam."""

_KeyPath = tuple[str | int, ...]


def write_dcp(training: TrainingState, ranks: int) -> Files:
    """Return the files of one DCP folder or, for the Trainer and Accelerate, of the two that they expect."""
    optimizer = optimizer_by_name(_with_required_keys(training), "DCP")
    model = fsdp_weights(training)
    if training.loop is None:
        extras = {key: value for key, value in extras_of(training).items() if key not in ("model", "optimizer")}
        return _FolderWriter("", ranks).files({"model": model, "optimizer": optimizer} | extras)
    files = _FolderWriter("optimizer_0/", ranks).files({"optimizer": optimizer}) | extra_files(training)
    return files | _FolderWriter("pytorch_model_fsdp_0/", ranks).files({"model": model})


def _with_required_keys(training: TrainingState) -> TrainingState:
    """Add what `dcp.load` will ask for. It demands every key of the live optimizer, and a tensor for a tensor.

    `Optimizer.load_state_dict` makes these same changes to the state of another Adam, but runs after `dcp.load`.
    """
    groups, state = [], dict(training.state)
    for group in training.groups:
        required: dict[str, object] = {}
        if is_adam(group, state):
            required |= _TORCH_ADAM_DEFAULTS
            for name in map(str, group.members):
                step = state.get(name, {}).get("step")
                if isinstance(step, (int, float)):
                    state[name] = state[name] | {"step": scalar(step)}
        if group.settings:
            required["param_names"] = list(group.members)  # an optimizer has them if it was given `named_parameters()`
            if find_scheduler_state(training.extras):
                required["initial_lr"] = None
        missing = {key: value for key, value in required.items() if key not in group.settings}
        groups.append(ParamGroup(group.settings | missing, group.members))
    return replace(training, groups=groups, state=state)


def _flatten(value: object, path: _KeyPath) -> Iterator[tuple[_KeyPath, object]]:
    """Yield the leaves as DCP does: it enters every dictionary, and the lists that hold dictionaries or tensors."""
    if len(path) > MAX_DEPTH:
        raise ValueError("a value holds itself")
    if isinstance(value, Instance) and value.name == "Counter" and value.args:  # MultiStepLR's milestones
        value = value.args[0]
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, (*path, str(key)))
    elif isinstance(value, list) and any(isinstance(item, (dict, Tensor)) for item in value):
        for index, item in enumerate(value):
            yield from _flatten(item, (*path, index))
    else:
        yield path, value


class _FolderWriter:
    """Lays out one `.distcp` file for each rank, and their `.metadata`."""

    def __init__(self, prefix: str, ranks: int) -> None:
        self._prefix = prefix
        self._contents: list[list[Archive | bytes]] = [[] for _ in range(ranks)]
        self._file_bytes = [0] * ranks
        self._storage_data: dict[object, object] = {}

    def files(self, state: dict[str, object]) -> Files:
        """Return the files that hold this nested state."""
        entries: dict[str, object] = {}
        paths: dict[str, _KeyPath] = {}
        for path, value in _flatten(state, ()):
            key = ".".join(map(str, path))
            if paths.setdefault(key, path) is not path or len(paths) > _MAX_ENTRIES:
                raise ValueError(f"DCP would give two entries the same key, {key[:80]!r}")
            if isinstance(value, Tensor):
                entries[key] = self._add_tensor(key, value)
            else:
                entries[key] = instance(f"{_METADATA}.BytesStorageMetadata", None)
                self._append_zip(0, value, {"fqn": key, "index": None})
        fields = {"state_dict_metadata": entries, "planner_data": paths, "storage_data": self._storage_data}
        files = {f"{self._prefix}__{rank}_0.distcp": content for rank, content in enumerate(self._contents) if content}
        return files | {f"{self._prefix}.metadata": [dumps(instance(f"{_METADATA}.Metadata", fields))]}

    def _append_zip(self, rank: int, value: object, index: dict[str, object]) -> None:
        archive = Archive("archive", Pickled(value))
        padding = -self._file_bytes[rank] % ALIGNMENT
        offset, length = self._file_bytes[rank] + padding, archive.size_bytes()
        info = {"relative_path": f"__{rank}_0.distcp", "offset": offset, "length": length}
        self._storage_data[instance(f"{_METADATA}.MetadataIndex", index)] = instance(_STORAGE_INFO, info)
        self._contents[rank] += [bytes(padding), archive]
        self._file_bytes[rank] = offset + length

    def _add_tensor(self, key: str, tensor: Tensor) -> object:
        """Append a tensor's chunks to the files, and return its `TensorStorageMetadata`."""
        chunks = list(_split_rows(tensor, len(self._file_bytes)))
        extents = []
        for number, (offsets, chunk) in enumerate(chunks):
            rank = number
            if len(chunks) == 1 and tensor.shape:  # an unsplit tensor goes to the shortest file, a scalar to rank 0
                rank = self._file_bytes.index(min(self._file_bytes))
            self._append_zip(rank, chunk, {"fqn": key, "index": number, "offset": Size(offsets)})
            extent = {"offsets": Size(offsets), "sizes": Size(chunk.shape)}
            extents.append(instance(f"{_METADATA}.ChunkStorageMetadata", extent))
        layout = call("torch.serialization._get_layout", "torch.strided")
        memory_format = call(f"{_PROPERTIES}.MEM_FORMAT_ENCODING", 0)
        requires_grad = pin_memory = False
        properties = Global("torch", tensor.dtype.name), layout, requires_grad, memory_format, pin_memory
        fields = {"properties": instance(f"{_PROPERTIES}.TensorProperties", properties), "size": Size(tensor.shape)}
        return instance(f"{_METADATA}.TensorStorageMetadata", fields | {"chunks": extents})


def _split_rows(tensor: Tensor, ranks: int) -> Iterator[tuple[Shape, Stored]]:
    """Yield the offsets and content of each chunk. They split the first axis, as FSDP2 will want them."""
    if not tensor.shape or not tensor.numel:
        yield (0,) * len(tensor.shape), _chunk(tensor, tensor.shape, 0)
        return
    rows, row_shape = tensor.shape[0], tensor.shape[1:]
    chunk_rows = -(-rows // max(min(ranks, tensor.size_bytes // _MIN_CHUNK_BYTES), 1))
    for row in range(0, rows, chunk_rows):
        shape = (min(chunk_rows, rows - row), *row_shape)
        yield (row, *(0,) * len(row_shape)), _chunk(tensor, shape, row * prod(row_shape))


def _chunk(tensor: Tensor, shape: Shape, start: int) -> Stored:
    return Stored(tensor.dtype, shape, lambda _rank: [FlatSlice(tensor, FlatRange(start, start + prod(shape)))])
