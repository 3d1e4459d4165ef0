"""A flat state dict, with only names and whole tensors, in a safetensors or `torch.save` file."""

import os
from collections.abc import Callable, Container, Mapping

from shardmend.checkpoints.containers import checked
from shardmend.checkpoints.containers.inert_pickle import entries_of
from shardmend.checkpoints.containers.safetensors import read_safetensors
from shardmend.checkpoints.containers.torch_file import TorchFile, TorchOpener, is_tensor, is_torch_file, read_magic
from shardmend.checkpoints.formats import manifest
from shardmend.checkpoints.formats.builder import MetadataBuilder
from shardmend.findings import catalogue
from shardmend.storage.base import Storage
from shardmend.tensors.chunks import StoredArray
from shardmend.tensors.tensor import unsharded_tensor

_ReadManifest = Callable[[Storage, str], manifest.Manifest]


def read_weights_file(
    storage: Storage, path: str, metadata: MetadataBuilder, read_manifest: _ReadManifest = manifest.read_manifest
) -> dict[str, StoredArray]:
    """Return a file's arrays by name, and add its findings to `metadata`.

    Raise `DamagedFileError` if not even the names can be read.
    """
    if is_torch_file(read_magic(storage, path)) or path.endswith(".bin"):
        torch_file = TorchOpener(storage).open(path)
        with checked.parsing(path):
            arrays = read_state_dict(metadata, torch_file)
            metadata.checksum_ranges += torch_file.checksum_ranges()
        metadata.findings += torch_file.findings()
        return arrays
    file = read_safetensors(storage, path)
    metadata.findings += file.findings
    folder, file_name = os.path.split(path)
    # safetensors has no checksums, so only a manifest beside the file can give them.
    crcs = read_manifest(storage, folder).apply_to_weight_file(file_name, file.header_crc, metadata)
    arrays = {}
    for name, array in file.arrays.items():
        crc = None if array.checksum_range.truncated_at else crcs.get(name)
        arrays[name] = array._replace(checksum_range=array.checksum_range._replace(crc=crc))
    # `safetensors.torch.save_model` drops all but one of a set of tied names, and notes which one it kept.
    dropped = {name: kept for name, kept in file.metadata.items() if kept in arrays and name not in arrays}
    with checked.parsing(path):
        return arrays | {checked.tensor_name(name): arrays[kept] for name, kept in dropped.items() if "." in name}


def read_state_dict(metadata: MetadataBuilder, file: TorchFile) -> dict[str, StoredArray]:
    """Return the tensors of a pickled state dict, and report its other entries. Call this under `checked.parsing`."""
    entries = {checked.tensor_name(name): value for name, value in entries_of(file.value).items()}
    arrays = {name: file.array(value) for name, value in entries.items() if is_tensor(value)}
    if non_tensors := [name for name in entries if name not in arrays]:
        metadata.findings.append(catalogue.not_tensors(non_tensors, file.path))
    return arrays


def add_weights(metadata: MetadataBuilder, arrays: Mapping[str, StoredArray], parameters: Container[str] = ()) -> None:
    """Add each array as a weight. Names for the very same bytes are tied to the first of them."""
    first_names: dict[StoredArray, str] = {}
    for name, array in arrays.items():
        has_data = array.numel and array.checksum_range.truncated_at is None
        first = first_names.setdefault(array, name) if has_data else name
        tensor = unsharded_tensor(array, "parameter" if name in parameters else "unknown")
        metadata.weights[name] = tensor._replace(tied_to=None if first == name else first)
