"""Reads and writes agree on the endpoint, the addressing style, the credentials and who pays."""

import base64
import itertools
import json
import pickle
import re
import shlex
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from urllib.parse import urlsplit

import boto3
import pytest
from botocore.exceptions import ClientError

import shardmend
from cloud.services import ON_SEAWEEDFS, SECRET, Service, error, refusal
from shardmend.storage.routing import RoutingStorage

OUTPUT = {"model.safetensors", "shardmend.json"}


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """Return a function that writes the settings of the profile in use."""

    def write(settings):
        (tmp_path / "config").write_text(f"[profile work]\n{settings}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_PROFILE", "work")

    return write


@pytest.fixture
def proxy(bucket, monkeypatch):
    """An HTTP proxy that serves moto as `store.test` and as `BUCKET.store.test`, so that no name has to resolve."""

    def answer(request):
        url = urlsplit(request.target)
        name = url.hostname.removesuffix("store.test").rstrip(".")
        path = f"/{name}{url.path}" if name else url.path
        return bucket.service.answer(
            replace(request, target=f"{path}?{url.query}", headers=request.headers | {"host": "localhost"})
        )

    with Service(answer) as service:
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        monkeypatch.setenv("http_proxy", service.endpoint)
        yield service


def hosts(service):
    return {urlsplit(request.target).hostname for request in service.log}


@pytest.mark.parametrize(
    "settings",
    [
        "endpoint_url = http://store.test",
        "endpoint_url = http://store.test\ns3 =\n  addressing_style = virtual",
        "endpoint_url = http://store.test\ns3 =\n  addressing_style = path",
        "services = own\ns3 =\n  addressing_style = virtual\n[services own]\ns3 =\n  endpoint_url = http://store.test",
    ],
)
def test_a_profile_sends_every_request_where_boto3_sends_it(settings, bucket, proxy, profile, small):
    profile(settings)
    source = bucket.upload(small, "in")
    boto3.session.Session().client("s3").head_bucket(Bucket=bucket.name)
    expected = hosts(proxy)
    shardmend.merge(source, f"{bucket.url}/out")
    assert hosts(proxy) == expected
    assert set(bucket.files("out")) == OUTPUT


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"])
@pytest.mark.parametrize("endpoint", ["http://{bucket}.store.test", "http://store.test/"])
def test_a_virtual_hosted_endpoint_with_or_without_the_bucket(variable, endpoint, bucket, proxy, small, monkeypatch):
    monkeypatch.setenv(variable, endpoint.format(bucket=bucket.name))
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    shardmend.merge(bucket.upload(small, "in"), f"{bucket.url}/out")
    assert hosts(proxy) == {f"{bucket.name}.store.test"}
    assert set(bucket.files("out")) == OUTPUT


def test_the_endpoint_of_one_bucket_is_not_used_for_another(bucket, proxy, small, monkeypatch, cli):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{bucket.name}.store.test")
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    assert "does not exist" in refusal(cli, "merge", small, "s3://other/out")
    assert bucket.files("out") == {}


def test_another_machine_writes_with_the_same_settings(bucket, proxy, monkeypatch):
    variables = {
        "AWS_ENDPOINT_URL": f"http://{bucket.name}.store.test",
        "AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true",
        "AWS_REQUEST_PAYER": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with closing(RoutingStorage().create_output(f"{bucket.url}/out", overwrite=False, sync=False)) as output:
        output.reserve({"f": 4})
        sent = pickle.dumps(output.remote_writer())
        for name in variables:
            monkeypatch.delenv(name)
        delegate = pickle.loads(sent)
        delegate.write("f", 0, b"data")
        output.accept(delegate.finish())
        output.commit()
    assert bucket.files("out") == {"f": b"data"}
    assert all("x-amz-request-payer" in request.headers for request in proxy.log)


@ON_SEAWEEDFS
@pytest.mark.parametrize("value", ["true", "requester"])
def test_every_request_says_that_the_requester_pays(value, bucket, small, monkeypatch):
    source = bucket.upload(small, "in")
    shardmend.merge(source, f"{bucket.url}/out")
    bucket.service.reset()
    monkeypatch.setenv("AWS_REQUEST_PAYER", value)
    shardmend.merge(source, f"{bucket.url}/out", overwrite=True)
    assert {request.headers.get("x-amz-request-payer") for request in bucket.service.log} == {"requester"}
    assert all("x-amz-request-payer" in request.headers["authorization"] for request in bucket.service.log)


@ON_SEAWEEDFS
def test_a_wrong_secret_key_is_refused_by_a_real_server(bucket, cli, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert "SignatureDoesNotMatch" in refusal(cli, "check", f"{bucket.url}/run")


@ON_SEAWEEDFS
def test_a_customer_key_encrypts_every_file(bucket, small, monkeypatch):
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "sse-c")
    monkeypatch.setenv("AWS_SSE_CUSTOMER_KEY_BASE64", base64.b64encode(b"k" * 32).decode())
    shardmend.merge(small, f"{bucket.url}/out")
    assert shardmend.check(f"{bucket.url}/out").status == "healthy"
    for name in OUTPUT:
        with pytest.raises(ClientError):
            bucket.service.client.get_object(Bucket=bucket.name, Key=f"out/{name}")


def test_a_kms_key_is_named_for_every_file(bucket, small, monkeypatch):
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "aws:kms")
    monkeypatch.setenv("AWS_SSE_KMS_KEY_ID", "key-1")
    shardmend.merge(small, f"{bucket.url}/out")
    for name in OUTPUT:
        assert bucket.service.client.head_object(Bucket=bucket.name, Key=f"out/{name}")["SSEKMSKeyId"] == "key-1"


def write_keys(path, key_id, lifetime):
    """Write what a credential_process prints."""
    expiry = (datetime.now(timezone.utc) + lifetime).isoformat()
    keys = {"Version": 1, "AccessKeyId": key_id, "SecretAccessKey": SECRET, "SessionToken": SECRET}
    path.write_text(json.dumps(keys | {"Expiration": expiry}))


def test_renewed_credentials_are_used_at_once(bucket, keyless, profile, tmp_path):
    keys = tmp_path / "keys"
    profile(f"credential_process = cat {shlex.quote(str(keys))}")
    bucket.put("f", b"data" * 4096)
    write_keys(keys, "first", timedelta(minutes=5))
    with closing(RoutingStorage()) as storage:
        storage.read(f"{bucket.url}/f", 0, 4)
        with closing(storage.create_output(f"{bucket.url}/out", overwrite=False, sync=False)) as output:
            output.reserve({"f": 4})
            write_keys(keys, "second", timedelta(hours=1))
            bucket.service.reset()
            output.write("f", 0, storage.read(f"{bucket.url}/f", 8192, 4))
            output.commit()
    signers = {re.search(r"Credential=(\w+)", request.headers["authorization"])[1] for request in bucket.service.log}
    assert signers == {"second"}


def test_credentials_that_expire_during_a_command_are_no_verdict(bucket, keyless, profile, live, tmp_path, cli):
    keys, count = tmp_path / "keys", itertools.count()
    url = bucket.upload(live / "zero2/run", "run")
    profile(f"credential_process = cat {shlex.quote(str(keys))}")
    write_keys(keys, "first", timedelta(minutes=5))
    write_keys(tmp_path / "expired", "first", timedelta(minutes=-5))

    def spoil(_request, answer):
        if next(count) == 3:
            (tmp_path / "expired").replace(keys)
        return answer()

    bucket.service.spoil = spoil
    assert "have expired and could not be renewed" in refusal(cli, "latest", url)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (f"credential_process = sh -c 'echo {SECRET} >&2; exit 1'", "no usable credentials"),
        (f"credential_process = echo {SECRET}", "no usable credentials"),
        ("credential_process = echo []", "no usable credentials"),
        ("credential_process = /no/such/program", "no usable credentials"),
        (f"aws_access_key_id = {SECRET}", "no usable credentials"),
        (f"not a setting {SECRET}", "cannot be parsed"),
        ("aws_access_key_id = a\naws_secret_access_key = b\ns3 =\n  addressing_style = odd", "Addressing"),
    ],
)
def test_a_broken_profile_is_refused_without_its_text(settings, expected, bucket, keyless, profile, cli):
    profile(settings)
    assert expected in refusal(cli, "check", f"{bucket.url}/run")


def test_a_missing_profile_is_named(bucket, cli, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert refusal(cli, "check", f"{bucket.url}/run") == "The AWS profile absent does not exist."


def test_a_bucket_in_an_opt_in_region_is_followed(bucket, small):
    def spoil(request, answer):
        is_right = "/ap-east-1/" in request.headers["authorization"]
        reply = answer() if is_right else error(400, "IllegalLocationConstraintException")
        reply.headers["X-Amz-Bucket-Region"] = "ap-east-1"
        return reply

    bucket.service.spoil = spoil
    shardmend.merge(small, f"{bucket.url}/out")
    bucket.service.reset()
    assert set(bucket.files("out")) == OUTPUT
