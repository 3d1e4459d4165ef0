"""Builds the pieces of logs that the tests put together."""

from pathlib import Path

from shardmend.logs.diagnosis import diagnose

CAPTURED = Path(__file__).parent / "captured"
NAN, INF = float("nan"), float("inf")
FALLING = [2.9, 2.5, 2.2, 2.0, 1.9, 1.85, 1.8, 1.76]
BAD_ID = "IndexError: index out of range in self"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
PEER_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:6070"


def diagnose_text(folder, text, name="job.log"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return diagnose([str(folder / name)])


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def traceback(error, *frames, rank=None, top="<module>"):
    """Return a traceback. A frame is "file function code". A relative file is in site-packages."""
    text = f'Traceback (most recent call last):\n  File "/job/train.py", line 90, in {top}\n    main()\n'
    for frame in frames:
        file, function, code = [*frame.split(" ", 2), "pass"][:3]
        folder = "" if file.startswith("/") else "/venv/lib/python3.11/site-packages/"
        text += f'  File "{folder}{file}", line 12, in {function}\n    {code}\n'
    return prefixed("" if rank is None else f"[rank{rank}]: ", f"{text}{error}\n")


def steps(losses=FALLING, norms=None, first=1, every=1, extra=""):
    norms = norms or [1.0] * len(losses)
    rows = enumerate(zip(losses, norms, strict=True))
    return "".join(f"step {first + at * every} loss {loss} grad_norm {norm}{extra}\n" for at, (loss, norm) in rows)


def failed_worker(code, rank, agent=70):
    """Return the line in which torchrun reports a failed worker on the first node."""
    return (
        f"E0304 10:00:09.000000 {agent} torch/distributed/elastic/multiprocessing/api.py:869] "
        f"failed (exitcode: {code}) local_rank: {rank} (pid: 71) of binary: /venv/bin/python\n"
    )


def summary(code, rank, local_rank, host):
    return (
        f"Root Cause (first observed failure):\n[0]:\n  host      : {host}\n"
        f"  rank      : {rank} (local_rank: {local_rank})\n  exitcode  : {code} (pid: 71)\n"
    )


def watchdog(rank, sequence=900, operation="ALLREDUCE", elements=64):
    return (
        f"[rank{rank}]:[E304 10:30:00.1 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation "
        f"timeout: WorkNCCL(SeqNum={sequence}, OpType={operation}, NumelIn={elements}, NumelOut={elements}, "
        "Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
    )


def out_of_memory(*frames, request=2.0, allocated=76.0, unused=0.5, free=1.0):
    return traceback(
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request:.2f} GiB. GPU 0 has a total capacity "
        f"of 79.00 GiB of which {free:.2f} GiB is free. Of the allocated memory {allocated:.2f} GiB is allocated by "
        f"PyTorch, and {unused:.2f} GiB is reserved by PyTorch but unallocated.",
        *frames,
    )
