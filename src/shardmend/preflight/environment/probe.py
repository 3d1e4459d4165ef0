"""Print facts about the Python that runs this script, which may be as old as 3.8 and need not have shardmend.

    python probe.py packages NAME... | torch | collective SECONDS

It prints each fact as soon as it has it, so that a crash or a hang loses only what came after.
"""

from __future__ import annotations

import contextlib
import datetime
import importlib
import json
import os
import platform
import sys
import sysconfig
import time
import warnings
from typing import Any

LINE_PREFIX = "shardmend-probe:"
_ALL_REDUCE_ELEMENTS = 4 << 20
_ALL_REDUCE_ROUNDS = 5


def report(**facts: object) -> None:
    """Print facts as one line of JSON, with a prefix that sets it apart from the libraries' output."""
    print("\n" + LINE_PREFIX + json.dumps(facts), flush=True)


def report_packages(names: list[str]) -> None:
    """Report Python's version, the versions of the named packages, and whether Python.h exists."""
    from importlib import metadata  # It is slow to import, and shardmend itself imports this module too.

    versions = {}
    for name in names:
        with contextlib.suppress(Exception):  # The package is not installed, or its metadata is broken.
            if version := metadata.version(name):
                versions[name] = version
    has_headers = os.path.exists(os.path.join(sysconfig.get_paths()["include"], "Python.h"))
    report(python=platform.python_version(), packages=versions, has_headers=has_headers)


def report_torch() -> None:
    """Import torch, and report its build and the GPUs that it can use."""
    torch = importlib.import_module("torch")
    report(version=str(torch.__version__), cuda=torch.version.cuda, hip=torch.version.hip)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        devices = [[torch.cuda.get_device_name(i), list(torch.cuda.get_device_capability(i))] for i in range(count)]
    architectures = torch.cuda.get_arch_list() if count else []
    report(devices=devices, architectures=architectures, complaint=str(caught[0].message) if caught else None)


def _wait_for_ranks(distributed: Any, rank: int, ranks: int, seconds: float) -> Any:
    """Return the store once every rank has joined it. Unlike a process group, it shows which ranks are missing."""
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    deadline, wait = time.time() + seconds, datetime.timedelta(seconds=seconds)
    report(imported=True)
    any_world_size = -1
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = distributed.TCPStore(address, port, any_world_size, is_server, wait)
    store = distributed.PrefixStore("shardmend" + os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), store)
    report(connected=True)
    store.add(f"rank {rank}", 1)
    store.add("present", 1)
    while store.add("present", 0) < ranks:  # Adding 0 reads a counter without waiting for its key.
        # All ranks give up together, so that they can still ask the master who is missing.
        if store.add("given up", int(time.time() > deadline)):
            report(missing=[other for other in range(ranks) if not store.add(f"rank {other}", 0)])
            time.sleep(2 if is_server else 0)
            sys.exit(1)
        time.sleep(0.1)
    return store


def report_collective(seconds: float) -> None:
    """Join the other ranks, and report the fastest of a few all-reduces."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch = importlib.import_module("torch")
    distributed = importlib.import_module("torch.distributed")
    store = _wait_for_ranks(distributed, rank, ranks, seconds)
    backend, device = ("nccl", "cuda") if torch.cuda.is_available() else ("gloo", "cpu")
    report(backend=backend)
    if device == "cuda":  # A scheduler may show each task only its own GPU.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) if torch.cuda.device_count() > 1 else 0)
    wait = datetime.timedelta(seconds=seconds)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=wait)
    times = []
    for _ in range(_ALL_REDUCE_ROUNDS):
        values, start = torch.ones(_ALL_REDUCE_ELEMENTS, device=device), time.perf_counter()
        distributed.all_reduce(values)
        last = values[-1].item()  # This waits for the GPU.
        times.append(time.perf_counter() - start)
        if last != ranks or not bool((values == ranks).all()):
            raise ArithmeticError("the sum is wrong")
    report(size_bytes=4 * _ALL_REDUCE_ELEMENTS, seconds=min(times))
    distributed.destroy_process_group()


if __name__ == "__main__":
    sys.path = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    if sys.argv[1] == "collective":
        report_collective(float(sys.argv[2]))
    elif sys.argv[1] == "packages":
        report_packages(sys.argv[2:])
    else:
        report_torch()
