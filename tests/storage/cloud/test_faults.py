"""Whatever the service or the network does, the end is the right output or a clean refusal."""

import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

import shardmend
from cloud.services import ON_BOTH_SERVERS, error, files_in
from shardmend.storage import heap
from shardmend.storage.remote import requests


def throttled(_request, _answer):
    return error(503, "SlowDown")


def dropped(_request, _answer):
    return None


def answer_lost(request, answer):
    """The service has acted, and the client does not learn it. Of a new upload it would never learn the id."""
    return None if "uploads" in request.query else answer() and None


def silent(_request, _answer):
    time.sleep(1.5)


def cut_off(request, answer):
    reply = answer()
    return replace(reply, cut_at=len(reply.body) // 2) if request.method == "GET" else reply


def short(request, answer):
    """Well-formed, with fewer bytes than were asked for."""
    reply = answer()
    if request.is_read:
        reply.body = reply.body[: len(reply.body) // 2]
        reply.headers["Content-Length"] = len(reply.body)
    return reply


FAULTS = [throttled, dropped, answer_lost, silent, cut_off, short]


def on_first_try(fault, most):
    """Spoil the first try of so many different requests of each kind."""
    tries, kinds = Counter(), Counter()

    def spoil(request, answer):
        identity = request.method, request.target, request.headers.get("range")
        kind = request.method, *request.query, len(request.headers.get("range", "")) > 18
        tries[identity] += 1
        kinds[kind] += tries[identity] == 1
        return fault(request, answer) if tries[identity] == 1 and kinds[kind] <= most else answer()

    return spoil


@pytest.fixture(scope="module")
def expected(chunked, tmp_path_factory):
    out = tmp_path_factory.mktemp("expected")
    shardmend.merge(chunked, out)
    return files_in(out)


@pytest.mark.parametrize(("fault", "whole"), [*((fault, False) for fault in FAULTS), (cut_off, True), (short, True)])
def test_a_passing_fault_is_overcome(fault, whole, chunked, expected, bucket, monkeypatch):
    url = bucket.upload(chunked, "in")
    monkeypatch.setattr(heap, "is_shared", whole)
    if fault is silent:  # the time-out is short, and the retries last as long as ever
        monkeypatch.setenv("SHARDMEND_TIMEOUT", "1")
        monkeypatch.setattr(requests, "_retry_seconds", lambda _: 60)
    bucket.service.spoil = on_first_try(fault, 1 if fault is silent else 99)
    shardmend.merge(url, f"{bucket.url}/out")
    bucket.service.reset()
    assert (bucket.files("out") == expected, bucket.open_uploads()) == (True, [])


@pytest.mark.parametrize("fault", [throttled, dropped, silent, cut_off, short])
def test_a_lasting_fault_is_no_verdict_on_the_checkpoint(fault, chunked, bucket, impatient, cli, monkeypatch):
    url = bucket.upload(chunked, "in")
    monkeypatch.setenv("SHARDMEND_TIMEOUT", "1" if fault is silent else "30")

    def spoil(request, answer):
        first, last = map(int, re.findall(r"\d+", request.headers.get("range", "0-0")))
        return fault(request, answer) if last - first > 1 << 20 else answer()

    bucket.service.spoil = spoil
    answer = cli("merge", url, f"{bucket.url}/out")
    assert (answer.code, "the service failed on every attempt" in answer.err) == (2, True)
    assert (bucket.files("out"), bucket.open_uploads()) == ({}, [])


@pytest.mark.parametrize(("status", "code"), [(503, "SlowDown"), (400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_a_failing_service_never_makes_latest_pass_over_a_checkpoint(status, code, live, bucket, impatient, cli):
    url = bucket.upload(live / "zero2/run", "run")
    bucket.service.spoil = lambda r, answer: error(status, code) if "step2" in r.query.get("prefix", "") else answer()
    answer = cli("latest", url, "--quick")
    assert answer.code == 2
    assert answer.out == ""
    assert f"HTTP {status} {code}" in answer.err


@pytest.mark.parametrize(
    ("bucket", "honours_if_match"), [("moto", True), ("moto", False), ("seaweed", True)], indirect=["bucket"]
)
def test_an_object_that_changes_while_it_is_read(honours_if_match, bucket, cli, live, tmp_path):
    url = bucket.upload(live / "hf/run/checkpoint-2", "in")
    name = "model-00002-of-00003.safetensors"
    older = (live / "hf/run/checkpoint-1" / name).read_bytes()

    def spoil(request, answer):
        if request.is_read and request.path.endswith(name):
            bucket.put(f"in/{name}", older)
            request.headers = {n: v for n, v in request.headers.items() if honours_if_match or n != "if-match"}
        return answer()

    bucket.service.spoil = spoil
    answer = cli("merge", url, tmp_path / "out")
    assert (answer.code, f"{url}/{name} changed while" in answer.err, (tmp_path / "out").exists()) == (2, True, False)


@ON_BOTH_SERVERS
def test_ctrl_c_aborts_the_uploads_while_the_service_is_failing(large, bucket):
    sending = threading.Event()

    def spoil(request, answer):
        if "partNumber" not in request.query:
            return answer()
        sending.set()
        return None

    bucket.service.spoil = spoil
    command = [sys.executable, "-m", "shardmend", "merge", large, f"{bucket.url}/out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert sending.wait(60)
        assert bucket.open_uploads() == ["out/model.safetensors"]
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20)[1].strip() == "Interrupted. No unfinished output was kept."
    assert (process.returncode, bucket.files("out"), bucket.open_uploads()) == (130, {}, [])
