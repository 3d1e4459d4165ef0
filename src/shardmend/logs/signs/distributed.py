"""Errors between ranks that name their own cause. Those that only say "timed out" are for `hangs`."""

import re
from dataclasses import replace

from shardmend.findings.causes import distributed
from shardmend.logs import collectives
from shardmend.logs.notices import NO_ANSWER
from shardmend.logs.parse.events import Event, Kind, ParsedRun
from shardmend.logs.signs.sign import Sign
from shardmend.logs.verdict import Verdict
from shardmend.logs.wording import says

_SETTING_UP = ("rendezvous", "init_process_group", "init_distributed", "_create_c10d_store", "tcpstore(")
_NCCL_FAILED = ("NCCL error", "ncclSystemError", "ncclInternalError", "ncclRemoteError", "watchdog caught", "gloo")
_UNOPENED = ("ibv_open_device failed", "NET/IB*Unable to open device")
_UNROUTABLE = re.compile(r"(?i)(?:connect to|connect \[|remote=\[) ?(127\.|172\.17\.|169\.254\.|fe80:|192\.168\.122\.)")


def _port(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict:
    match = re.search(r"(?:port: |\]:|\d:)(\d{4,5})\b(?![:.])", event.text)
    if not match:
        return verdict
    fix = f"Launch with another port, such as `--master_port {int(match[1]) + 1}`, or stop what holds {match[1]}."
    return replace(verdict, message=f"The rendezvous port {match[1]} is taken.", fix=fix)


def _before_training(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    """Once steps have been taken, a store that cannot be reached is a first node that has died."""
    return None if run.has_trained else verdict


def _unroutable(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    is_unroutable = _UNROUTABLE.search(event.text) or re.search(r"No route to host|is unreachable", event.text)
    bridges = [
        found.line for found in run.of_kind(Kind.NETWORK) if re.search(r"\[0\](docker|virbr|br-|veth|lo:)", found.text)
    ]
    if run.has_trained or not (is_unroutable or bridges or "timed out" in event.text):
        return None
    return replace(verdict, evidence=(*verdict.evidence, *bridges[:1]))


def _fingerprints(verdict: Verdict, _: Event, run: ParsedRun) -> Verdict:
    found = collectives.first_difference(collectives.from_fingerprints(run))
    return replace(found, event=verdict.event) if found else verdict


def _past_probing(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    """NCCL passes over an adapter that it cannot open."""
    return verdict if event.name or not says(event.text, *_UNOPENED) else None


def _answered(verdict: Verdict, event: Event, _: ParsedRun) -> Verdict | None:
    return None if says(event.text, NO_ANSWER) else verdict


def _empty_vocabulary(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    """A script that takes the vocabulary's size from the shape of a partitioned embedding gets 0."""
    stage = run.number("zero_stage")
    is_possible = stage is None and any(error.passes_through("deepspeed/") for error in run.of_kind(Kind.EXCEPTION))
    return verdict if stage == 3 or is_possible else None


def _under_zero3(verdict: Verdict, event: Event, run: ParsedRun) -> Verdict | None:
    """A layer's own weight is empty or one-dimensional only if it has been partitioned."""
    is_layer = event.passes_through("nn/modules/linear.py", "zero/linear.py", "peft/tuners/")
    return verdict if is_layer or run.number("zero_stage") == 3 else None


SIGNS = (
    Sign(
        distributed.PORT_IN_USE,
        (
            "Address already in use",
            "EADDRINUSE",
            "port*but it is already in use",
            "Only one usage of each socket address",
        ),
        refine=_port,
    ),
    Sign(
        distributed.LAUNCHER_SSH,
        (
            "Permission denied (publickey",
            "Host key verification failed",
            "ssh: connect to host",
            "ssh: Could not resolve hostname",
            "ssh exited with exit code 255",
            "'ssh'*returned non-zero exit status 255",
            "ssh -o PasswordAuthentication*returned non-zero",
            "launcher 'pdsh' not installed",
            "passwordless ssh",
            "_exchange_identification: ",
            "pdsh@*connect: ",
            "rcmd: socket: Permission denied",
            "No such file or directory: 'ssh'",
        ),
    ),
    Sign(
        distributed.GPU_COUNT_MISMATCH,
        (
            "invalid device ordinal",
            "Duplicate GPU detected",
            "device >= 0 && device < num_gpus",
            "You requested gpu*But your machine only has",
            "No slot*specified on host",
            "Invalid device id",
            "is out of range. Please use a device index less than",
        ),
    ),
    Sign(
        distributed.NCCL_WRONG_INTERFACE,
        (
            "no socket interface found",
            "NET/Socket : no interface found",
            "Unable to find address for",
            "No interface found in the same subnet",
        ),
    ),
    Sign(
        distributed.NCCL_WRONG_INTERFACE,
        ("socketStartConnect", "socketPollConnect", "NCCL WARN Connect to", "connectFullMesh failed", "gloo*connect ["),
        refine=_unroutable,
    ),
    Sign(
        distributed.NCCL_WRONG_INTERFACE,
        ("Using [0]docker", "Using [0]virbr", "Using docker0", "Using virbr"),
        explains=_NCCL_FAILED[:4],
        refine=_before_training,
    ),
    Sign(
        distributed.RENDEZVOUS_UNREACHABLE,
        ("IPv4 network addresses of*cannot be retrieved", "gai error: -2", "gai error: -3"),
        explains=("socket*timed out", "Socket Timeout", "DistNetworkError", "CANCELLED AT"),
        refine=_before_training,
    ),
    Sign(
        distributed.NCCL_INFINIBAND,
        (
            "Call to ibv_*failed",
            "NET/IB*Got completion",
            "NET/IB*Got async*fatal",
            "IBV_WC_RETRY_EXC_ERR",
            "ibv_reg_mr*Cannot allocate memory",
            "NET/IB*Unable to open device",
        ),
        refine=_past_probing,
    ),
    Sign(distributed.NCCL_INFINIBAND, ("RLIMIT_MEMLOCK is", "NCCL WARN NET/IB", *_UNOPENED), explains=_NCCL_FAILED),
    Sign(
        distributed.NCCL_P2P,
        (
            "peer access is not supported",
            "peer mapping resources exhausted",
            "failed to peer with device",
            "failed to open CUDA IPC handle",
            "transport/p2p.cc*Cuda failure",
            "doesn't support faster communication broadband via P2P",
        ),
    ),
    Sign(distributed.COLLECTIVE_MISMATCH, ("Detected mismatch between collectives",), refine=_fingerprints),
    Sign(
        distributed.COLLECTIVE_MISMATCH,
        (
            "op.preamble.length <= op.nbytes",
            "Received data size doesn't match expected size",
            "DistributedOperationException",
            "All shapes across devices must be valid",
            "disagreement between rank0 and rank",
            "Forward order differs across ranks",
            "DDP expects same model across all ranks",
            "appears not to match sizes of the same param in process 0",
        ),
        refine=_answered,
    ),
    Sign(distributed.DDP_READY_TWICE, ("mark a variable ready only once", "has been marked as ready twice")),
    Sign(
        distributed.DDP_UNUSED_PARAMS,
        (
            "Expected to have finished reduction in the prior iteration",
            "parameters that were not used in producing",
            "which did not receive grad for rank",
        ),
    ),
    Sign(
        distributed.ZERO3_PARAM_NOT_GATHERED,
        (
            "'weight' must be 2-D",
            "weight should have at least three dimensions",
            "'status': 'NOT_AVAILABLE'",
            "size mismatch, got*vec (0)",
            "but got weight of shape [0]",
        ),
    ),
    Sign(
        distributed.ZERO3_PARAM_NOT_GATHERED,
        (
            "mat2 must be a matrix, got 1-D tensor",
            "size of tensor a (0) must",
            "size of tensor b (0) at",
            "multiplied (*x0)",
        ),
        refine=_under_zero3,
    ),
    Sign(distributed.ZERO3_PARAM_NOT_GATHERED, ("shape '[-1, 0]' is invalid",), refine=_empty_vocabulary),
    Sign(
        distributed.FSDP_WRAP_CLASS,
        ("Could not find the transformer layer class",),
    ),
    Sign(
        distributed.RENDEZVOUS_UNREACHABLE,
        (
            "client socket has timed out",
            "client socket has failed to connect to any",
            "waiting for clients",
            "RendezvousTimeoutError",
            "connection to the C10d store has failed",
            "TCP client failed to connect",
            "connect() timed out",
        ),
        refine=_before_training,
    ),
    Sign(
        distributed.RENDEZVOUS_UNREACHABLE,
        (
            "Name or service not known",
            "Temporary failure in name resolution",
            "Connection refused",
            "No route to host",
            "timed out",
            "timeout",
        ),
        places=_SETTING_UP,
        is_vague=True,
        refine=_before_training,
    ),
)
