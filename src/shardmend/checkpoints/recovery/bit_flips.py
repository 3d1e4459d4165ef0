"""Finding the one flipped bit that explains a wrong CRC-32.

A CRC is linear: flipping a bit changes it by a value that depends only on how far from the end that bit is.
Other damage leaves a random difference, which one of n bits explains by chance n times in 2**32.
"""

from math import isqrt

from isal.isal_zlib import crc32, crc32_combine

MAX_FALSE_MATCH = 1e-4
"""With only the CRC to go by, a bit is put back only below this chance: in records of up to 53 kB."""


def false_match_chance(size_bytes: int) -> float:
    return 8 * size_bytes / 2**32


def flipped_bit(difference: int, size_bytes: int) -> tuple[int, int] | None:
    """The offset and mask of the bit whose flip changes the CRC of `size_bytes` bytes by `difference`."""
    # Meet in the middle: shift the difference by up to one stride, and each bit's effect by whole strides.
    stride = isqrt(size_bytes) + 1
    shifted = {crc32_combine(difference, 0, step) if step else difference: step for step in range(stride)}
    for bit in range(8):
        effect = crc32(bytes([1 << bit])) ^ crc32(b"\0")
        for distance in range(0, size_bytes + stride, stride):
            if effect in shifted and 0 <= distance - shifted[effect] < size_bytes:
                return size_bytes - 1 - (distance - shifted[effect]), 1 << bit
            effect = crc32_combine(effect, 0, stride)
    return None
