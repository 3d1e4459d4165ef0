"""Element types, under their safetensors, torch and NumPy names."""

from typing import NamedTuple


class DType(NamedTuple):
    """An element type."""

    name: str
    """The name in torch, NumPy and ml_dtypes."""
    code: str
    """The name in a safetensors header."""
    itemsize: int
    non_finite_from: int = 0
    """For a float, the lowest bit pattern without the sign that is infinite or NaN. For other types, 0."""

    @property
    def castable(self) -> bool:
        """Whether this is a float of at least 16 bits. An 8-bit float needs its scales, so it is copied unchanged."""
        return self.non_finite_from > 0 and self.itemsize > 1


FLOAT64 = DType("float64", "F64", 8, 0x7FF0_0000_0000_0000)
FLOAT32 = DType("float32", "F32", 4, 0x7F80_0000)
FLOAT16 = DType("float16", "F16", 2, 0x7C00)
BFLOAT16 = DType("bfloat16", "BF16", 2, 0x7F80)
UINT8 = DType("uint8", "U8", 1)

_ALL = (
    FLOAT64,
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    DType("float8_e4m3fn", "F8_E4M3", 1, 0x7F),
    DType("float8_e5m2", "F8_E5M2", 1, 0x7C),
    DType("float8_e4m3fnuz", "F8_E4M3FNUZ", 1),
    DType("float8_e5m2fnuz", "F8_E5M2FNUZ", 1),
    DType("float8_e8m0fnu", "F8_E8M0", 1),
    DType("complex64", "C64", 8),
    DType("int64", "I64", 8),
    DType("int32", "I32", 4),
    DType("int16", "I16", 2),
    DType("int8", "I8", 1),
    DType("uint64", "U64", 8),
    DType("uint32", "U32", 4),
    DType("uint16", "U16", 2),
    UINT8,
    DType("bool", "BOOL", 1),
)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_CODE = {dtype.code: dtype for dtype in _ALL}
BY_OPTION = {"fp32": FLOAT32, "bf16": BFLOAT16, "fp16": FLOAT16}
