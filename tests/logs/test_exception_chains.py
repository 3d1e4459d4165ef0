"""The error of an exception chain is neither one that was handled nor one that the clean-up raised."""

import pytest
from log_builders import BAD_ID, DURING, PEER_CLOSED, diagnose_text, prefixed, steps, traceback

BUG = "ZeroDivisionError: float division by zero"
NO_GROUP = "ValueError: Default process group has not been initialized"
KEYWORD = "TypeError: to() got an unexpected keyword argument 'non_blocking'"
REFUSED = "_pickle.UnpicklingError: Weights only load failed."
PREFIX = 'RuntimeError: Missing key(s) in state_dict: "a.bias". Unexpected key(s) in state_dict: "module.a.bias".'
SHAPES = "RuntimeError: size mismatch for a.bias: copying a param with shape [8] from checkpoint, the model has [9]"
OOM = "torch.OutOfMemoryError: CUDA out of memory."
NO_WORKER = "RuntimeError: DataLoader worker (pid(s) 71) exited unexpectedly"
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n"
MAIN, SEND = "/job/train.py main", "accelerate/utils/operations.py send_to_device"
LOAD, FORWARD = "torch/serialization.py load", "/job/model.py forward"
BARRIER = "torch/distributed/distributed_c10d.py barrier"


def chain(handler, tried, instead):
    """Return a chain. `tried` and `instead` are the handler's code, the error, and the frames below the handler."""
    caught, later = (traceback(error, f"{handler} {code}", *frames) for code, error, *frames in (tried, instead))
    header, _, _, *rest = caught.splitlines(keepends=True)
    return "".join([header, *rest]) + DURING + later


CHAINS = {
    "an optional import": (
        chain(MAIN, ("import apex", "ModuleNotFoundError: No module named 'apex'"), ("norm = plain()", BUG)),
        "unknown",
    ),
    "an import under its old name": (
        chain(
            "deepspeed/runtime/utils.py <module>",
            ("from torch._six import inf", "ModuleNotFoundError: No module named 'torch._six'"),
            ("from torch import inf", "OSError: [Errno 5] Input/output error"),
        ),
        "unknown",
    ),
    "an import that is absent under both names": (
        chain(
            MAIN,
            ("import lightning", "ModuleNotFoundError: No module named 'lightning'"),
            ("import pl", "ModuleNotFoundError: No module named 'pl'"),
        ),
        "package-missing",
    ),
    "an import that is there, and broken": (
        chain(MAIN, ("import fast", "ImportError: fast.so: undefined symbol: _ZN3c10"), ("norm = plain()", BUG)),
        "binary-abi-mismatch",
    ),
    "an import whose failure is raised in other words": (
        chain(MAIN, ("import apex", "ModuleNotFoundError: No module named 'apex'"), ("raise Stop()", "ValueError: no")),
        "package-missing",
    ),
    "a second try without a keyword": (
        chain(SEND, ("return tensor.to(device, non_blocking=True)", KEYWORD), ("return tensor.to(device)", BUG)),
        "unknown",
    ),
    "a second try at a load": (
        chain(MAIN, ("torch.load(path)", REFUSED, LOAD), ("torch.load(path, weights_only=False)", BUG, LOAD)),
        "unknown",
    ),
    "a second try with a known error of its own": (
        chain(MAIN, ("torch.load(path)", REFUSED, LOAD), ("torch.load(path, weights_only=False)", SHAPES, LOAD)),
        "ckpt-shape-mismatch",
    ),
    "a second try with other names": (
        chain(MAIN, ("net.load_state_dict(saved)", PREFIX), ("net.load_state_dict(strip(saved))", BUG)),
        "unknown",
    ),
    "a second try after running out of memory": (
        chain(MAIN, ("step(batch)", OOM, FORWARD), ("step(half)", BUG, FORWARD)),
        "oom-activations",
    ),
    "a second try that changes nothing": (
        chain(MAIN, ("torch.load(path)", REFUSED, LOAD), ("torch.load(path)", BUG, LOAD)),
        "ckpt-weights-only",
    ),
    "a second try at another checkpoint": (
        chain(
            MAIN,
            ("torch.load(last)", "RuntimeError: PytorchStreamReader failed reading zip archive", LOAD),
            ("torch.load(backup)", "FileNotFoundError: backup.pt", LOAD),
        ),
        "ckpt-truncated",
    ),
    "a handler with a bug": (
        chain(MAIN, ("torch.load(path)", REFUSED, LOAD), ("report(path)", BUG)),
        "ckpt-weights-only",
    ),
    "a clean-up with a known error": (
        chain(MAIN, ("train()", BUG, FORWARD), ("dist.destroy_process_group()", NO_GROUP)),
        "unknown",
    ),
    "a known error, and a clean-up with one that ranks higher": (
        chain(MAIN, ("train()", BAD_ID, FORWARD), ("trainer._teardown()", OOM)),
        "index-out-of-range",
    ),
    "closing a file tells why a write failed": (
        chain(
            MAIN,
            ("out.write(rows)", "RuntimeError: short write"),
            ("with Writer() as out:", "OSError: [Errno 28] No space left on device", "/job/io.py __exit__"),
        ),
        "disk-full",
    ),
    "a loader that waited for a killed worker": (
        chain("torch/utils/data/dataloader.py _try_get_data", ("get()", "_queue.Empty"), ("raise E from e", NO_WORKER))
        + OOM_KILL,
        "host-oom-kill",
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_gets_the_cause_of_its_relevant_exception(tmp_path, name):
    text, cause = CHAINS[name]
    assert diagnose_text(tmp_path, text).cause == cause


@pytest.mark.parametrize("name", ["an optional import", "a second try at a load", "a clean-up with a known error"])
def test_an_unknown_error_is_quoted_from_the_link_that_counts(tmp_path, name):
    assert [line.text for line in diagnose_text(tmp_path, CHAINS[name][0]).verdict.evidence] == [BUG]


@pytest.mark.parametrize(("caught", "rank"), [("StopIteration", 1), ("KeyError: 'x'", 0)])
def test_a_secondary_error_stays_secondary_after_the_end_of_an_iterator(tmp_path, caught, rank):
    waiting = chain(MAIN, ("batch = next(batches)", caught), ("dist.barrier()", PEER_CLOSED, BARRIER))
    assert diagnose_text(tmp_path, steps() + prefixed("[rank0]: ", waiting) + traceback(BAD_ID, rank=1)).rank == rank
