"""Parses the URLs `s3://bucket/key`, `gs://`, `az://` and `hf://owner/model/file`."""

import os
import posixpath
import re
from urllib.parse import quote

from shardmend.findings.errors import ShardmendError, UnreadableError

_PREFIXES = ("s3://", "gs://", "az://", "hf://")
# `pathlib.Path("s3://bucket")` drops a slash, and would otherwise name a local folder called `s3:`.
_URL = re.compile(r"(?i)([a-z][a-z0-9+]+(?=://)|(?:s3|gs|az|hf)(?=:/)):/+(.*)", re.DOTALL)
_SECRET = re.compile(r"[^/]*[@:]|.*\?.*=", re.DOTALL)
_HUB_KINDS = ("datasets", "spaces")
_HUB_REF = re.compile(r"(?<=@)refs/(pr/\d+|convert/[\w.-]+)(?=/|$)")
"""The revisions that huggingface_hub accepts with their slashes unescaped."""


def is_url(path: str) -> bool:
    """Return whether a normalized path is a URL."""
    return path.startswith(_PREFIXES)


def parse_url(path: str) -> str | None:
    """Return the normal form of a URL that a user typed, or None for a local path. Errors never show credentials."""
    match = _URL.fullmatch(path)
    if match is None:
        return None
    prefix, rest = f"{match[1].lower()}://", match[2]
    if prefix not in _PREFIXES:
        raise ShardmendError(f"{prefix} paths are not supported.", f"Name a local path, or use {', '.join(_PREFIXES)}.")
    if _SECRET.match(rest):
        raise ShardmendError(
            f"The {prefix} path contains a user, a port or a query. It is not shown, as it may hold a secret.",
            f"Give only {prefix}NAME/PATH. Credentials and endpoints go in the environment.",
        )
    rest = posixpath.normpath(f"/{rest}")[1:]
    if not re.fullmatch(r"[\w.-]+", rest.partition("/")[0], re.ASCII) or not rest.isprintable():
        raise ShardmendError(f"{prefix}{rest} is not a valid URL.", f"Give {prefix}NAME/PATH.")
    if prefix == "hf://":
        return _hub_url(rest)
    return prefix + rest


def _hub_url(path: str) -> str:
    """Return the URL of a path on the Hub, with its revision in one path segment."""
    parts = path.removeprefix("models/").split("/")
    if parts[0] in ("buckets", "kernels"):
        raise ShardmendError(f"hf://{parts[0]}/ paths are not supported.", "Download the folder first.")
    owner_parts = 2 if parts[0] in _HUB_KINDS else 1
    if len(parts) <= owner_parts:
        raise ShardmendError(f"hf://{path} does not name both an owner and a repository.", "Give hf://OWNER/MODEL.")
    rest = "/".join(parts[owner_parts:])
    if "@" in parts[owner_parts]:
        rest = _HUB_REF.sub(lambda ref: quote(ref[0], safe=""), rest, count=1)
    return "hf://" + "/".join([*parts[:owner_parts], rest])


def missing_extra(url: str) -> ShardmendError:
    """Return the error for a URL whose libraries are not installed."""
    return UnreadableError(
        f"{url} needs the extra `cloud`, which is not installed or is incomplete.",
        "Run: pip install obstore botocore google-auth requests huggingface_hub",
    )


def normalize_path(path: str) -> str:
    """Normalize a path as `os.path.normpath` does, and keep the `//` of a URL."""
    return path[:5] + posixpath.normpath(path[5:]) if is_url(path) else os.path.normpath(path)


def root_and_key(url: str) -> tuple[str, str]:
    """Split a URL into that of its bucket or repository, and the key within it."""
    parts = normalize_path(url)[5:].split("/")
    depth = 1
    if url.startswith("hf://"):
        depth = 3 if parts[0] in _HUB_KINDS else 2
    return url[:5] + "/".join(parts[:depth]), "/".join(parts[depth:])


def hub_name(path: str) -> str | None:
    """Return `owner/model` if the path is a whole repository on the Hub, and otherwise None."""
    return path[5:].partition("@")[0] if path.startswith("hf://") and not root_and_key(path)[1] else None


def refuse_url(path: str, fix: str) -> None:
    """Raise an error if a path is a URL. The error does not show the URL, which may be a signed one."""
    if match := _URL.fullmatch(path):
        raise ShardmendError(f"{match[1].lower()}://... is not a local path.", fix)
