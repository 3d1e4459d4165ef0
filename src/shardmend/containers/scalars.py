"""One number out of a file, such as an optimizer's count of steps."""

import math
import struct

from isal.isal_zlib import crc32

from shardmend.storage.base import Storage
from shardmend.tensors.pieces import Array

_FORMATS = {"float32": "<f", "float64": "<d", "int64": "<q", "int32": "<i"}


def read_scalar(storage: Storage, array: Array) -> float:
    """NaN if it is damaged, or no single number."""
    record = array.record
    if array.numel != 1 or array.dtype.name not in _FORMATS or record.cut_at is not None:
        return math.nan
    data = storage.read(record.file, array.offset_bytes, array.dtype.itemsize)
    if record.size_bytes == len(data) and record.crc not in (None, crc32(data)):
        return math.nan
    value = float(struct.unpack(_FORMATS[array.dtype.name], data)[0])
    return value if math.isfinite(value) else math.nan
