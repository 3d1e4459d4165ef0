"""A file that is nothing but names and whole tensors, in either container."""

from collections.abc import Container, Mapping

from shardmend.containers import checked
from shardmend.containers.inert_pickle import entries_of
from shardmend.containers.safetensors import read_safetensors
from shardmend.containers.torch_file import TorchOpener, is_tensor, is_torch_file
from shardmend.findings import catalogue
from shardmend.formats import manifest
from shardmend.storage.base import Storage
from shardmend.storage.text import size_of
from shardmend.tensors.description import Description, stored_whole
from shardmend.tensors.pieces import Array


def read_weights_file(storage: Storage, path: str, description: Description) -> dict[str, Array]:
    """Raises `FileFault` if not even the names can be read."""
    if is_torch_file(storage.read(path, 0, min(size_of(storage, path), 32))) or path.endswith(".bin"):
        return _read_torch(storage, path, description)
    file = read_safetensors(storage, path)
    description.findings += file.findings
    checksums = manifest.recall_model(storage, path, file.header_crc, description)
    arrays = {
        name: array._replace(record=array.record._replace(crc=None if array.record.cut_at else checksums.get(name)))
        for name, array in file.arrays.items()
    }
    # `safetensors.torch.save_model` drops all but one of a set of tied names, and notes which one it kept.
    dropped = {name: kept for name, kept in file.metadata.items() if kept in arrays and name not in arrays}
    with checked.parsing(path):
        return arrays | {checked.tensor_name(name): arrays[kept] for name, kept in dropped.items() if "." in name}


def _read_torch(storage: Storage, path: str, description: Description) -> dict[str, Array]:
    file = TorchOpener(storage).open(path)
    with checked.parsing(path):
        entries = {checked.tensor_name(name): value for name, value in entries_of(file.value).items()}
        arrays: dict[str, Array] = {n: file.array(value) for n, value in entries.items() if is_tensor(value)}
        description.records += file.records()
    description.findings += file.findings()
    if others := [name for name in entries if name not in arrays]:
        description.findings.append(catalogue.not_tensors(others, path))
    return arrays


def add_arrays(description: Description, arrays: Mapping[str, Array], parameters: Container[str] = ()) -> None:
    """Add weights. Names for the very same bytes are tied."""
    first_names: dict[Array, str] = {}
    for name, array in arrays.items():
        first = first_names.setdefault(array, name) if array.numel and array.record.cut_at is None else name
        tensor = stored_whole(array, "parameter" if name in parameters else "unknown")
        description.weights[name] = tensor._replace(tied_to=None if first == name else first)
