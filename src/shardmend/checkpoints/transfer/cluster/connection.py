"""Joining a Ray cluster, or starting one on this machine that reaches nothing outside it."""

import contextlib
import logging
import os
import re
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from shardmend.checkpoints.transfer.cluster.node import REAL_HOME
from shardmend.findings.errors import UnreadableError
from shardmend.findings.formatting import shorten

_CONNECT_SECONDS = 10
_STORE_BYTES = 256 << 20
"""The size of Ray's object store, which holds only plans and checksums. The default is a third of the memory."""
_THROWAWAY_TOKEN = os.urandom(32).hex()
_HOST_AND_PORT = re.compile(r"(?:ray://)?(?:([\w.-]+)|\[([0-9a-fA-F:]+)\]):(\d{1,5})")


def _check_reachable(address: str) -> None:
    """Refuse an address at which nothing answers. Ray would keep trying it for many minutes."""
    match = _HOST_AND_PORT.fullmatch(address)
    if match is None or int(match[3]) > 65535:
        raise UnreadableError("--ray takes HOST:PORT of a cluster's head, `auto` on one of its nodes, or `local`.")
    try:
        socket.create_connection((match[1] or match[2], int(match[3])), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UnreadableError(
            f"No Ray cluster answers at {address}: {error.strerror or error}.",
            "Give the address that `ray start --head` printed, or use --ray local.",
        ) from None


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _keep_sigterm_handler() -> Iterator[None]:
    """Restore the handler of SIGTERM afterwards, because Ray's would skip our clean-up."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Unwrap the `SystemError` in which a call to Ray wraps whatever a signal handler raises."""
    try:
        yield
    except SystemError as error:
        cause = error.__cause__
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        raise (cause or error) from None


def _token_variables() -> dict[str, str]:
    """Return the variables that give Ray a token. Newer releases would otherwise leave one in the home folder.

    A process can only ever use one token.
    """
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return {}
    path = os.path.expanduser("~/.ray/auth_token")
    return {"RAY_AUTH_TOKEN_PATH": path} if os.path.isfile(path) else {"RAY_AUTH_TOKEN": _THROWAWAY_TOKEN}


def _start_local(stack: contextlib.ExitStack, options: dict[str, Any]) -> None:
    """Start Ray on this machine, with a temporary home folder. The workers get the real one back.

    Even with its statistics off, Ray asks the clouds' metadata services where it runs, unless a file in its home
    folder says so.
    """
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardmend-ray-"))
    with open(os.path.join(home, "ray_bootstrap_config.yaml"), "w") as file:
        file.write("provider: {type: local}\n")
    homes = {"HOME": home, REAL_HOME: os.path.expanduser("~"), "PYTHONUSERBASE": site.getuserbase()}
    with _environment(homes | _token_variables() | {"RAY_USAGE_STATS_ENABLED": "0"}):
        ray.init("local", include_dashboard=False, object_store_memory=_STORE_BYTES, **options)


def connect(address: str, stack: contextlib.ExitStack) -> None:
    """Join the cluster until `stack` is closed. A program that has already joined a cluster stays in that one."""
    if ray.is_initialized():
        return
    if address not in ("local", "auto"):
        _check_reachable(address)
    options = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    try:
        with _keep_sigterm_handler(), interruptible():
            try:
                if address == "local":
                    _start_local(stack, options)
                else:
                    ray.init(address, **options)
            finally:
                stack.callback(ray.shutdown)
    except Exception as error:  # Ray has no closed set of errors
        reason = shorten(" ".join(str(error).split()), 300)
        raise UnreadableError(f"Cannot use Ray at {address}: {reason}", "Try `ray status` on this machine.") from None
