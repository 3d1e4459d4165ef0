"""Credentials and endpoints: they work as users expect, and no secret is repeated."""

import json
import re

import pytest

import shardmend
from cloud.services import SECRET, Reply, Service, error, refusal


@pytest.fixture
def url(live, bucket):
    return bucket.upload(live / "hf/run/checkpoint-2", "team/run")


def signers(service):
    return {re.search(r"Credential=([\w-]+)/\d+/([\w-]+)", r.headers["authorization"]).groups() for r in service.log}


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(url, bucket, keyless, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text(f"[work]\naws_access_key_id = from-file\naws_secret_access_key = {SECRET}\n")
    (tmp_path / "config").write_text(f"[profile work]\nregion = eu-west-1\nendpoint_url = {bucket.service.endpoint}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    shardmend.merge(url, f"{bucket.url}/out")
    assert signers(bucket.service) == {("from-file", "eu-west-1")}
    assert not any(SECRET.encode() in data for data in bucket.files("out").values())


@pytest.mark.parametrize("has_role", [True, False])
def test_an_instance_role_or_no_credentials_at_all(has_role, url, bucket, keyless, monkeypatch, cli):
    keys = {"AccessKeyId": "from-role", "SecretAccessKey": SECRET, "Token": "t", "Expiration": "2999-01-01T00:00:00Z"}

    def answer(request):
        return Reply(200, json.dumps(keys).encode() if request.path.endswith("/role") else b"role")

    with Service(answer if has_role else lambda _: Reply(404)) as metadata:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.endpoint)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        if has_role:
            assert (cli("inspect", url).code, signers(bucket.service)) == (0, {("from-role", "us-east-1")})
        else:
            assert "no usable credentials" in refusal(cli, "inspect", url)


def test_a_public_bucket_needs_no_credentials(url, bucket, keyless, monkeypatch):
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert shardmend.check(url).status == "healthy"
    assert not any("authorization" in request.headers for request in bucket.service.log)


@pytest.mark.parametrize("verb", ["inspect", "check", "latest", "seal"])
def test_wrong_credentials_or_a_missing_bucket(verb, url, bucket, cli):
    assert "s3://absent/run: the bucket s3://absent does not exist" in refusal(cli, verb, "s3://absent/run")
    bucket.service.spoil = lambda *_: error(403, "SignatureDoesNotMatch", f"The credential {SECRET} is wrong")
    assert re.match(f"Cannot list {url}: the credentials are wrong.*SignatureDoesNotMatch", refusal(cli, verb, url))


def test_credentials_that_reach_only_the_checkpoint(url, bucket, tmp_path):
    def spoil(request, answer):
        asked = request.query.get("prefix") or request.path.removeprefix(f"/{bucket.name}/")
        return answer() if asked.startswith("team/run/") else error(403, "AccessDenied")

    bucket.service.spoil = spoil
    assert "config.json" in shardmend.merge(url, tmp_path / "out").files


def test_a_bucket_in_another_region_is_followed(url, bucket):
    def spoil(request, answer):
        reply = answer() if "/eu-north-1/" in request.headers["authorization"] else error(301, "PermanentRedirect")
        reply.headers["X-Amz-Bucket-Region"] = "eu-north-1"
        return reply

    bucket.service.spoil = spoil
    assert "config.json" in shardmend.merge(url, f"{bucket.url}/out").files


@pytest.mark.parametrize(
    "typed",
    [f"s3://me:{SECRET}@b/run", f"s3://me:a/{SECRET}@b/run", f"az://b/run?sv=1&sig={SECRET}", f"https://b/?t={SECRET}"],
)
def test_a_secret_in_a_url_is_refused_unseen(typed, live, cli):
    refusal(cli, "check", typed)
    refusal(cli, "merge", live / "hf/run", typed)


def test_a_secret_in_a_clients_error_is_not_repeated(bucket, monkeypatch, cli, impatient):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "account")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", bucket.service.endpoint)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"sv=1&sig={SECRET}")
    bucket.service.spoil = lambda *_: None
    assert "the service failed" in refusal(cli, "check", "az://container/run")
    assert SECRET in bucket.service.log[-1].target
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.service.endpoint.replace("//", f"//me:{SECRET}@"))
    assert "AWS_ENDPOINT_URL" in refusal(cli, "check", bucket.url)


def test_a_file_cannot_send_a_command_to_a_bucket(url, bucket, copy_of, cli, monkeypatch):
    checkpoint = copy_of("hf")
    index = checkpoint / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', f'"{url}/model-0'))
    monkeypatch.chdir(checkpoint)
    assert (cli("check", ".").code > 0, bucket.service.log) == (True, [])
