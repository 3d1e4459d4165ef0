"""Validating the untyped values of a header or a pickle.

The validators raise `ValueError`, whose text names the value as `what`. `parsing` adds the file's name.
"""

import contextlib
import struct
from collections.abc import Iterator
from math import prod
from typing import TypeVar

from shardmend.checkpoints.containers.inert_pickle import PickleLimit, ShortPickle
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError, ShardmendError, over_limit_error
from shardmend.findings.formatting import shorten
from shardmend.tensors.chunks import Shape

MAX_DIMENSIONS = 32
MAX_NAME_LENGTH = 2048

T = TypeVar("T")


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    """Turn any error that an unexpected structure causes into a `DamagedFileError` for the file at `path`."""
    try:
        yield
    except PickleLimit as error:
        raise over_limit_error(path, str(error)) from None
    except ShortPickle:
        raise DamagedFileError(catalogue.TRUNCATED("The file's pickle ends early.", path)) from None
    except KeyError as error:
        raise malformed(path, f"it has no entry {error}") from None
    except ValueError as error:
        raise malformed(path, str(error)) from None
    except (TypeError, IndexError, AttributeError, OverflowError, struct.error):
        raise malformed(path, "it does not have the structure of this kind of file") from None


def malformed(path: str, reason: str) -> DamagedFileError:
    """Return the error for a file whose structure is broken."""
    return DamagedFileError(catalogue.MALFORMED(f"The file cannot be read: {shorten(reason, 300)}.", path))


def expect(value: object, kind: type[T], what: str) -> T:
    """Return `value` if it has the type `kind`."""
    if not isinstance(value, kind):
        raise ValueError(f"{what} is not a {kind.__name__}")
    return value


def count(value: object, what: str) -> int:
    """Return `value` if it is a non-negative 64-bit integer."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{what} is not a non-negative integer")
    return value


def integers(value: object, what: str) -> Shape:
    """Return a list of offsets or strides as a tuple."""
    if not isinstance(value, (tuple, list)) or len(value) > MAX_DIMENSIONS:
        raise ValueError(f"{what} is not a list of at most {MAX_DIMENSIONS} sizes")
    for size in value:
        if type(size) is not int or not 0 <= size < 2**63:
            raise ValueError(f"{what} holds something other than non-negative integers")
    return tuple(value)


def shape(value: object, what: str) -> Shape:
    """Return a tensor's shape as a tuple."""
    sizes = integers(value, what)
    if prod(filter(None, sizes)) >= 2**60:
        raise ValueError(f"{what} is impossibly large")
    return sizes


def tensor_name(value: object) -> str:
    """Return `value` if a safetensors header could hold it as a tensor's name."""
    name = expect(value, str, "a tensor's name")
    if len(name) > MAX_NAME_LENGTH or name == "__metadata__" or name.encode("utf-8", "replace").decode() != name:
        raise ValueError(f"a tensor has the invalid name {shorten(name, 40)!a}")
    return name


def outside_path_error(path: str, name: str) -> ShardmendError:
    """Return the error for a file that refers to a path outside its checkpoint."""
    return ShardmendError(f"{path} is refused: it names {shorten(name)!r}, which is outside the checkpoint.")
