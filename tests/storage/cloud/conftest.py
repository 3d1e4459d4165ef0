"""Nothing here reaches beyond loopback: every endpoint is named, every probe is off, and there is no other network."""

import itertools
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from cloud import loopback, seaweedfs
from cloud.services import KEYS, Bucket, Moto, Relay
from shardmend.storage.remote import requests

_FOREIGN = ("AWS_", "AZURE_", "GOOGLE_", "GCE_", "HF_TOKEN", "RAY_")
_numbers = itertools.count()


@pytest.fixture(scope="package", autouse=True)
def moto(tmp_path_factory):
    nowhere = str(tmp_path_factory.mktemp("no-settings") / "absent")
    with loopback.only_loopback(), pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(_FOREIGN) or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        variables = {
            **KEYS,
            "AWS_CONFIG_FILE": nowhere,
            "AWS_SHARED_CREDENTIALS_FILE": nowhere,
            "AWS_EC2_METADATA_DISABLED": "true",
            "CLOUDSDK_CONFIG": nowhere,
            "HF_TOKEN_PATH": nowhere,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # use 127.0.0.1, and do not look for the machine's address
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        # These two libraries read their variables once, on import.
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setattr("google.auth.compute_engine._metadata._NO_GCE_CHECK", True)
        patch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", nowhere)
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        with Moto() as service:
            patch.setenv("AWS_ENDPOINT_URL", service.endpoint)
            yield service


@pytest.fixture(autouse=True)
def stays_on_loopback(moto):
    count = loopback.tries_to_leave if loopback.is_allowed() else lambda: 0
    before = count()
    yield
    assert count() == before


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """One server for the session, because it stalls writes for its first 15 s.

    It is requested only from within a test, so it starts in the network namespace that `moto` has entered.
    """
    program = seaweedfs.find_program()
    if program is None:
        pytest.skip("SeaweedFS is not installed. Run `make seaweedfs`, or put `weed` on the PATH.")
    with seaweedfs.server(program, tmp_path_factory.mktemp("seaweedfs")) as port, Relay(port) as service:
        yield service


@pytest.fixture
def bucket(request, monkeypatch):
    """An empty bucket on moto, or on the server that an indirect parameter names."""
    service = request.getfixturevalue(getattr(request, "param", "moto"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", service.endpoint)
    service.reset()
    yield Bucket(service, f"bucket-{next(_numbers)}")
    service.reset()


@pytest.fixture
def keyless(monkeypatch):
    for name in KEYS:
        monkeypatch.delenv(name)


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """A model of one small file, for tests that are about the connection."""
    folder = tmp_path_factory.mktemp("small")
    save_file(
        {"a.weight": torch.rand(64, 64, generator=torch.Generator().manual_seed(0))}, folder / "model.safetensors"
    )
    return folder


@pytest.fixture
def impatient(monkeypatch):
    """Give up after the least number of tries. A slow answer is still waited for."""
    monkeypatch.setattr(requests, "_retry_seconds", lambda _: 0)


@pytest.fixture(scope="package")
def large(tmp_path_factory):
    """40 MB, so several tasks and parts. The transposed matrix is gathered in bands that cross their edges."""
    folder, random = tmp_path_factory.mktemp("large"), torch.Generator().manual_seed(0)
    shapes = {"a.weight": (1500, 2001), "b.weight": (1801, 1999), "c.weight": (1700, 2003), "c.bias": (7,)}
    state = {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
    torch.save(state | {"b.weight": state["b.weight"].T}, folder / "pytorch_model.bin")
    return folder


@pytest.fixture(scope="package")
def chunked(tmp_path_factory):
    """DCP with 24 chunks of 1 MB."""
    folder = tmp_path_factory.mktemp("chunked")
    dcp.save({"model": {f"layer{n}.weight": torch.rand(512, 512) for n in range(24)}}, checkpoint_id=folder)
    return folder
