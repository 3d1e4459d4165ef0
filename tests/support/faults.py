"""Faults to inject into a checkpoint. Those in `FINDING_BY_FAULT` take a file's path and the true weights."""

import struct
import zipfile
import zlib

import torch


def weight_at(data, truth):
    """Return the offset of a row of the true weights in a file's bytes."""
    for tensor in truth.values():
        if tensor.ndim == 2 and tensor.dtype == torch.float32:
            for row in tensor:
                if (offset := data.find(row[:4].numpy().tobytes())) >= 0:
                    return offset
    raise AssertionError("the file holds no weight")


def patch(path, offset, new):
    """Overwrite bytes of a file, and leave its checksums as they are."""
    data = path.read_bytes()
    path.write_bytes(data[:offset] + new + data[offset + len(new) :])


def delete(path, _=None):
    path.unlink()


def empty(path, _=None):
    path.write_bytes(b"")


def truncate(path, _=None):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])


def lfs_pointer(path, _=None):
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n")


def zero_range(path, truth):
    patch(path, weight_at(path.read_bytes(), truth), bytes(16))


def flip_bit(path, truth):
    at = weight_at(path.read_bytes(), truth) + 1
    patch(path, at, bytes([path.read_bytes()[at] ^ 0x10]))


def patch_with_checksum(path, offset, new):
    """Overwrite bytes and update their zip record's checksum, as if a diverged run had saved them."""
    data = path.read_bytes()
    header, descriptor = data.rfind(b"PK\x03\x04", 0, offset), data.find(b"PK\x07\x08", offset)
    patch(path, offset, new)
    if header >= 0:
        start = header + 30 + sum(struct.unpack_from("<HH", data, header + 26))
        crc = struct.pack("<I", zlib.crc32(path.read_bytes()[start:descriptor]))
        patch(path, descriptor + 4, crc)
        patch(path, data.index(data[descriptor + 4 : descriptor + 8], descriptor + 8), crc)


def nan(path, truth):
    patch_with_checksum(path, weight_at(path.read_bytes(), truth), struct.pack("<f", float("nan")))


def infinity(path, truth):
    patch_with_checksum(path, weight_at(path.read_bytes(), truth), struct.pack("<f", float("-inf")))


def older_step(path, _=None):
    """Replace a file with the same file of the previous checkpoint."""
    path.write_bytes(
        type(path)(str(path).replace("checkpoint-2", "checkpoint-1").replace("step2", "step1")).read_bytes()
    )


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def resave(path, change=lambda state: None):
    """Save a torch file again through a stream, which leaves no trace of its name."""
    state = torch.load(path, weights_only=False)
    change(state)
    with path.open("wb") as stream:
        torch.save(state, stream)


def write_zip(path, pickle, **storages):
    """Write a torch file from the bytes of its pickle and of its storages."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x/data.pkl", pickle)
        for key, data in storages.items():
            archive.writestr(f"x/data/{key}", data)
    return path


SHARDS = {
    "zero2": "global_step2/*optim_states.pt",
    "zero3": "global_step2/*optim_states.pt",
    "dcp": "pytorch_model_fsdp_0/*.distcp",
    "hf": "*.safetensors",
}


def shards_of(checkpoint, case):
    """Return the files that hold the weights of a live case, in rank order."""
    return sorted(checkpoint.glob(SHARDS[case.split("-")[0]]))


FINDING_BY_FAULT = {
    delete: "ckpt-missing-shards",
    empty: "ckpt-truncated",
    truncate: "ckpt-truncated",
    lfs_pointer: "ckpt-lfs-pointer",
    zero_range: "ckpt-bad-checksum",
    nan: "ckpt-non-finite",
    infinity: "ckpt-non-finite",
    older_step: "ckpt-mixed-steps",
}
_NO_EVIDENCE = {("hf", zero_range), ("hf", older_step), ("dcp", older_step)}
DETECTABLE_FAULTS = [
    (case, fault) for case in SHARDS for fault in FINDING_BY_FAULT if (case, fault) not in _NO_EVIDENCE
]
