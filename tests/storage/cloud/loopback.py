"""A network namespace that has only loopback, for the calling thread and all that it starts."""

import contextlib
import ctypes
import fcntl
import functools
import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CLONE_NEWNET = 0x4000_0000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_OWN = Path("/proc/thread-self")


@functools.cache
def _namespace():
    """One for the whole process: the clients' threads stay in the one that they were started in."""

    def make():
        if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_NEWNET):
            return None
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return os.open(_OWN / "ns/net", os.O_RDONLY)

    with ThreadPoolExecutor(1) as aside:
        return aside.submit(make).result()


def is_allowed():
    """It takes Linux, and root."""
    return _namespace() is not None


@contextlib.contextmanager
def only_loopback():
    if not is_allowed():
        yield
        return
    libc, before = ctypes.CDLL(None), os.open(_OWN / "ns/net", os.O_RDONLY)
    try:
        assert libc.setns(_namespace(), _CLONE_NEWNET) == 0
        yield
    finally:
        assert libc.setns(before, _CLONE_NEWNET) == 0
        os.close(before)


def tries_to_leave():
    """How often anything in this namespace has wanted an address that is not loopback, as the kernel counts."""
    names, counts = (line.split() for line in (_OWN / "net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])
