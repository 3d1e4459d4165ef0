"""gs://, with the real google-auth, a mock of Google's token services, and moto as the XML API."""

import gzip
import json
import os
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import shardmend
from cloud.services import SECRET, Reply, Service, error, refusal

JSON = {"Content-Type": "application/json", "Metadata-Flavor": "Google"}


class Tokens(Service):
    """Gives out `token`, as the OAuth service and as a virtual machine's metadata server."""

    def __init__(self):
        self.token = "token-1"
        super().__init__(self._answer)

    def _answer(self, request):
        if not request.path.endswith("/token"):
            return Reply(200, json.dumps({"email": "vm@project.test", "scopes": []}).encode(), JSON)
        return Reply(200, json.dumps({"access_token": self.token, "expires_in": 3600}).encode(), JSON)


@pytest.fixture
def gcs(bucket, monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", bucket.service.endpoint)
    bucket.url = f"gs://{bucket.name}"
    return bucket


@pytest.fixture
def tokens():
    with Tokens() as service:
        yield service


@pytest.fixture(scope="module")
def private_key():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()


@pytest.fixture
def credentials_advice(tokens, private_key, tmp_path, monkeypatch):
    """Return a function that sets up one kind of Google credentials."""
    url = f"{tokens.endpoint}/token"
    (tmp_path / "subject").write_text(SECRET)
    kinds = {
        "service_account": {
            "private_key": private_key,
            "private_key_id": "1",
            "client_email": "a@project.test",
            "token_uri": url,
        },
        "authorized_user": {"client_id": "id", "client_secret": SECRET, "refresh_token": SECRET},
        "external_account": {
            "audience": "//iam.example.test/projects/123/locations/global/workloadIdentityPools/a/providers/b",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": url,
            "credential_source": {"file": str(tmp_path / "subject")},
        },
    }
    monkeypatch.setattr("google.oauth2.credentials._GOOGLE_OAUTH2_TOKEN_ENDPOINT", url)

    def set_up(kind, variable="GOOGLE_APPLICATION_CREDENTIALS", **fields):
        text = json.dumps({"type": kind, **kinds[kind], **fields})
        (tmp_path / "key.json").write_text(text)
        monkeypatch.setenv(variable, text if variable.endswith("_KEY") else str(tmp_path / "key.json"))

    return set_up


def merge_within(gcs, model):
    """Read from the bucket and write to it, and return the requests."""
    shardmend.merge(gcs.upload(model, "in"), f"{gcs.url}/out")
    requests = list(gcs.service.log)
    gcs.service.reset()
    assert "model.safetensors" in gcs.files("out")
    return requests


def header_values(requests, name):
    return {request.headers.get(name) for request in requests}


@pytest.mark.parametrize(
    ("kind", "variable"),
    [
        ("service_account", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("authorized_user", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("external_account", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("service_account", "GOOGLE_SERVICE_ACCOUNT"),
        ("service_account", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    ],
)
def test_the_same_credentials_read_and_write(kind, variable, gcs, credentials_advice, small):
    credentials_advice(kind, variable)
    assert header_values(merge_within(gcs, small), "authorization") == {"Bearer token-1"}


def test_the_service_account_of_a_virtual_machine(gcs, tokens, small):
    """google-auth reads the metadata server's address on import, so this needs a process of its own."""
    address = tokens.endpoint.removeprefix("http://")
    variables = {"NO_GCE_CHECK": "false", "GCE_METADATA_HOST": address, "GCE_METADATA_IP": address}
    command = [sys.executable, "-m", "shardmend", "merge", gcs.upload(small, "in"), f"{gcs.url}/out"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert header_values(gcs.service.log, "authorization") == {"Bearer token-1"}


def test_a_token_that_is_rejected_is_renewed(gcs, credentials_advice, tokens, small):
    credentials_advice("service_account")

    def spoil(request, answer):
        if "partNumber" in request.query:
            tokens.token = "token-2"
        is_current = request.headers["authorization"] == f"Bearer {tokens.token}"
        return answer() if is_current else error(401, "AuthenticationRequired")

    source = gcs.upload(small, "in")
    gcs.service.spoil = spoil
    shardmend.merge(source, f"{gcs.url}/out")
    assert gcs.service.log[-1].headers["authorization"] == "Bearer token-2"


def test_the_quota_project_pays_for_reads_and_writes(gcs, credentials_advice, small):
    credentials_advice("authorized_user", quota_project_id="mine")
    assert header_values(merge_within(gcs, small), "x-goog-user-project") == {"mine"}


def test_a_public_bucket_needs_no_credentials(gcs, small, monkeypatch):
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    assert shardmend.check(gcs.upload(small, "in")).status == "healthy"
    assert header_values(gcs.service.log, "authorization") == {None}


def test_aws_settings_have_no_bearing(gcs, small, monkeypatch):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "given")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert header_values(merge_within(gcs, small), "authorization") == {"Bearer given"}


def test_credentials_that_do_not_work_are_refused_unseen(gcs, credentials_advice, tokens, cli):
    assert "no usable credentials" in refusal(cli, "check", gcs.url)
    credentials_advice("service_account", private_key=SECRET)
    assert "no usable credentials" in refusal(cli, "check", gcs.url)
    credentials_advice("authorized_user")
    rejection = json.dumps({"error": "invalid_grant", "error_description": SECRET}).encode()
    tokens.spoil = lambda *_: Reply(400, rejection, JSON)
    assert "could not be renewed" in refusal(cli, "check", gcs.url)


@pytest.mark.parametrize("is_transcoded", [True, False])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model-00001-of-00003.safetensors"])
def test_a_compressed_object_is_refused_by_name(name, is_transcoded, gcs, live, cli, tmp_path, monkeypatch):
    """Google ignores the range and decompresses, unless the object has `Cache-Control: no-transform`."""
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "given")
    checkpoint = live / "hf/run/checkpoint-2"
    url, plain = gcs.upload(checkpoint, "in"), (checkpoint / name).read_bytes()
    gcs.service.client.put_object(Bucket=gcs.name, Key=f"in/{name}", Body=gzip.compress(plain), ContentEncoding="gzip")

    def spoil(request, answer):
        if is_transcoded and request.is_read and request.path.endswith(f"/{name}"):
            return Reply(200, plain, {"ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"})
        return answer()

    gcs.service.spoil = spoil
    message = refusal(cli, "merge", url, tmp_path / "out")
    assert message.startswith(f"Cannot read {url}/{name}")
    assert "gzip" in message
    assert not (tmp_path / "out").exists()
