"""A file that is nothing but names and whole tensors, in either container."""

from collections.abc import Container, Mapping

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import entries_of
from shardmend.checkpoints.containers.safetensors import read_safetensors
from shardmend.checkpoints.containers.torch_file import TorchOpener, is_tensor, is_torch_file
from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.findings import catalogue
from shardmend.storage.base import Storage
from shardmend.storage.text import size_of
from shardmend.tensors.chunks import StoredArray
from shardmend.tensors.tensor import unsharded_tensor


def read_weights_file(storage: Storage, path: str, metadata: MetadataBuilder) -> dict[str, StoredArray]:
    """Raises `FileFault` if not even the names can be read."""
    if is_torch_file(storage.read(path, 0, min(size_of(storage, path), 32))) or path.endswith(".bin"):
        return _read_torch(storage, path, metadata)
    file = read_safetensors(storage, path)
    metadata.findings += file.findings
    checksums = manifest.recall_model(storage, path, file.header_crc, metadata)
    arrays = {
        name: array._replace(
            checksum_range=array.checksum_range._replace(
                crc=None if array.checksum_range.cut_at else checksums.get(name)
            )
        )
        for name, array in file.arrays.items()
    }
    # `safetensors.torch.save_model` drops all but one of a set of tied names, and notes which one it kept.
    dropped = {name: kept for name, kept in file.metadata.items() if kept in arrays and name not in arrays}
    with checked.parsing(path):
        return arrays | {checked.tensor_name(name): arrays[kept] for name, kept in dropped.items() if "." in name}


def _read_torch(storage: Storage, path: str, metadata: MetadataBuilder) -> dict[str, StoredArray]:
    file = TorchOpener(storage).open(path)
    with checked.parsing(path):
        entries = {checked.tensor_name(name): value for name, value in entries_of(file.value).items()}
        arrays: dict[str, StoredArray] = {n: file.array(value) for n, value in entries.items() if is_tensor(value)}
        metadata.checksum_ranges += file.records()
    metadata.findings += file.findings()
    if others := [name for name in entries if name not in arrays]:
        metadata.findings.append(catalogue.not_tensors(others, path))
    return arrays


def add_arrays(metadata: MetadataBuilder, arrays: Mapping[str, StoredArray], parameters: Container[str] = ()) -> None:
    """Add weights. Names for the very same bytes are tied."""
    first_names: dict[StoredArray, str] = {}
    for name, array in arrays.items():
        first = first_names.setdefault(array, name) if array.numel and array.checksum_range.cut_at is None else name
        tensor = unsharded_tensor(array, "parameter" if name in parameters else "unknown")
        metadata.weights[name] = tensor._replace(tied_to=None if first == name else first)
