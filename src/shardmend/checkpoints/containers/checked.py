"""Turning the untyped values of a header or a pickle into ones that can be trusted."""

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
    """Report any surprise in the structure of a file as a fault of that file."""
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
        raise malformed(path, "its structure is not the one that this kind of file has") from None


def malformed(path: str, reason: str) -> DamagedFileError:
    return DamagedFileError(catalogue.MALFORMED(f"The file cannot be read: {shorten(reason, 300)}.", path))


def expect(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise ValueError(f"{what} is not a {kind.__name__}")
    return value


def count(value: object, what: str) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{what} is not a count")
    return value


def counts(value: object, what: str) -> Shape:
    """Offsets or strides."""
    if not isinstance(value, (tuple, list)) or len(value) > MAX_DIMENSIONS:
        raise ValueError(f"{what} is not a list of at most {MAX_DIMENSIONS} sizes")
    for size in value:
        if type(size) is not int or not 0 <= size < 2**63:
            raise ValueError(f"{what} holds something that is no size")
    return tuple(value)


def shape(value: object, what: str) -> Shape:
    sizes = counts(value, what)
    if prod(filter(None, sizes)) >= 2**60:
        raise ValueError(f"{what} is impossibly large")
    return sizes


def tensor_name(value: object) -> str:
    name = expect(value, str, "a tensor's name")
    if len(name) > MAX_NAME_LENGTH or name == "__metadata__" or name.encode("utf-8", "replace").decode() != name:
        raise ValueError(f"a tensor has the impossible name {shorten(name, 40)!a}")
    return name


def outside(path: str, name: str) -> ShardmendError:
    return ShardmendError(f"{path} is refused: it names {shorten(name)!r}, which is outside the checkpoint.")
