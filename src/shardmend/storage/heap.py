"""Makes all threads share one glibc heap, so that large HTTP responses can be buffered in bounded memory.

Buffering is faster than streaming and keeps more connections busy. But glibc gives each thread its own heap, and
each heap would keep the responses that were freed in it. The setting affects the whole process, so only the command
line calls `share`, and the Python API never does.
"""

import ctypes
import platform

_M_ARENA_MAX = -8

is_shared = False


def share() -> None:
    """Limit glibc to one heap. Call this before any thread starts."""
    global is_shared
    is_shared = platform.libc_ver()[0] == "glibc" and ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1) == 1
