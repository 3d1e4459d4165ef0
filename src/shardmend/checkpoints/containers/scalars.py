"""Reading a few numbers from a file without NumPy, such as an optimizer's step count."""

import math
import struct

from isal.isal_zlib import crc32

from shardmend.storage.base import Storage
from shardmend.tensors.chunks import StoredArray
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

_FORMATS = {"float32": "<f", "float64": "<d", "int64": "<q", "int32": "<i"}
_LEADING_NUMEL = 16


def read_scalar(storage: Storage, array: StoredArray) -> float:
    """Return the value of a one-element tensor, or NaN if it is damaged or is not one finite number."""
    checksum_range = array.checksum_range
    if array.numel != 1 or array.dtype.name not in _FORMATS or checksum_range.truncated_at is not None:
        return math.nan
    data = storage.read(checksum_range.file, array.offset_bytes, array.dtype.itemsize)
    if checksum_range.size_bytes == len(data) and checksum_range.crc not in (None, crc32(data)):  # None: no CRC stored
        return math.nan
    value = float(struct.unpack(_FORMATS[array.dtype.name], data)[0])
    return value if math.isfinite(value) else math.nan


def leading_bytes(storage: Storage, array: StoredArray, dtype: DType) -> bytes | None:
    """Return the first elements in `dtype`, as a fingerprint that an fp32 master shares with its 16-bit copy."""
    if array.strides is not None or array.checksum_range.truncated_at is not None:
        return None
    count = min(array.numel, _LEADING_NUMEL)
    data = storage.read(array.file, array.offset_bytes, count * array.dtype.itemsize)
    if (array.dtype, dtype) == (FLOAT32, BFLOAT16):  # round to nearest, ties to even
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF for bits in struct.unpack(f"<{count}I", data))
        return struct.pack(f"<{count}H", *rounded)
    if (array.dtype, dtype) == (FLOAT32, FLOAT16):
        try:
            return struct.pack(f"<{count}e", *struct.unpack(f"<{count}f", data))
        except OverflowError:
            return None
    return data
