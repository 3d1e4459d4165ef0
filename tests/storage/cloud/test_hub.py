"""hf://, with the real huggingface_hub and a mock of the Hub."""

import json
import re
import shutil
from collections import Counter

import huggingface_hub
import pytest

import shardmend
from cloud.services import SECRET, Reply, Service, files_in, refusal
from shardmend.storage.remote import hub as hub_module
from shardmend.storage.urls import parse_url, root_and_key

COMMIT = "c0ffee00" * 5
REVISIONS = ("main", "v/1", "refs/pr/1", COMMIT)
PAGE_FILES = 2


class Hub(Service):
    """Serves the private `owner/model`. As on the real Hub, its weights are on another host, at signed URLs."""

    def __init__(self, files):
        self.files = files
        self.signature = f"{SECRET}-1"
        self.cdn = Service(self._cdn_answer)
        super().__init__(self._answer)

    def _content(self, request):
        data = self.files[request.path.rpartition("/")[2]]
        if not request.is_read:
            return Reply(200, data)
        first, last = map(int, re.findall(r"\d+", request.headers["range"]))
        return Reply(206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"})

    def _cdn_answer(self, request):
        return self._content(request) if request.query == {"signature": self.signature} else Reply(403)

    def _tree(self, request):
        start = int(request.query.get("cursor", 0))
        names = sorted(self.files)[start : start + PAGE_FILES]
        page = [{"type": "file", "oid": name, "path": name, "size": len(self.files[name])} for name in names]
        headers = {}
        if start + PAGE_FILES < len(self.files):
            headers["Link"] = f'<{self.endpoint}{request.path}?cursor={start + PAGE_FILES}>; rel="next"'
        return Reply(200, json.dumps(page).encode(), headers)

    def _answer(self, request):
        if request.headers.get("authorization") != f"Bearer {SECRET}" or "/owner/model/" not in request.path:
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if request.path.removeprefix("/api/models/owner/model/revision/") in REVISIONS:
            info = {"id": "owner/model", "sha": COMMIT, "private": True, "downloads": 0, "likes": 0, "tags": []}
            return Reply(200, json.dumps(info).encode())
        if request.path == f"/api/models/owner/model/tree/{COMMIT}":
            return self._tree(request)
        if request.path.startswith("/api/resolve-cache/"):
            return self._content(request)
        if not request.path.startswith(f"/owner/model/resolve/{COMMIT}/"):
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if not request.path.endswith(".safetensors"):
            return Reply(307, headers={"Location": f"/api/resolve-cache{request.path}"})
        if "xet-fileinfo" in request.headers.get("accept", ""):
            return Reply(200)
        return Reply(302, headers={"Location": f"{self.cdn.endpoint}{request.path}?signature={self.signature}"})

    def resolved(self):
        """Count the requests that the Hub's rate limit applies to, by file."""
        return Counter(request.path for request in self.log if request.path.startswith("/owner/model/resolve/"))


@pytest.fixture
def checkpoint(live):
    return live / "hf/run/checkpoint-2"


@pytest.fixture
def hub(checkpoint, monkeypatch):
    with Hub(files_in(checkpoint)) as site, site.cdn:
        monkeypatch.setenv("HF_ENDPOINT", site.endpoint)
        monkeypatch.setenv("HF_TOKEN", SECRET)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
        yield site


@pytest.mark.parametrize("source", ["hf://owner/model", "hf://models/owner/model@v%2F1", "hf://owner/model@refs/pr/1"])
def test_the_hub_as_a_source(source, hub, checkpoint, tmp_path):
    shardmend.merge(shutil.copytree(checkpoint, tmp_path / "model"), tmp_path / "local")
    shardmend.merge(source, tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "local")
    assert {"authorization" in request.headers for request in hub.cdn.log} == {False}


def test_the_hub_as_a_base(hub, copy_of, tmp_path):
    checkpoint = copy_of("zero3")
    for config in checkpoint.parent.rglob("config.json"):
        config.unlink()
    assert "config.json" in shardmend.merge(checkpoint, tmp_path / "out", base="hf://owner/model").files


@pytest.mark.parametrize(
    "typed",
    [
        "hf://owner/model/deep/file",
        "hf://models/owner/model@v1.0/file",
        "hf://owner/model@refs/pr/12",
        "hf://owner/model@refs/pr/12/deep/file",
        "hf://owner/model@refs%2Fpr%2F12/file",
        "hf://owner/model/a@refs/pr/1",
        "hf://datasets/owner/runs@refs/convert/parquet/file",
    ],
)
def test_a_url_means_what_it_means_to_huggingface_hub(typed):
    expected = huggingface_hub.parse_hf_uri(typed)
    root, key = root_and_key(parse_url(typed))
    assert huggingface_hub.parse_hf_uri(root).id == expected.id
    assert huggingface_hub.parse_hf_uri(root).revision == expected.revision
    assert key == expected.path_in_repo


def test_the_token_of_hf_auth_login_is_used(hub, monkeypatch, tmp_path):
    (tmp_path / "token").write_text(f"{SECRET}\r\n")
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    assert shardmend.check("hf://owner/model").status == "healthy"


def test_a_file_is_resolved_once_however_many_ranges_are_read(hub, large, tmp_path):
    shardmend.merge(large, tmp_path / "model")
    hub.files = files_in(tmp_path / "model")
    assert shardmend.check("hf://owner/model").status == "healthy"
    assert len(hub.cdn.log) > 4
    assert set(hub.resolved().values()) == {1}


def test_a_signed_url_that_expires_is_replaced(hub):
    def spoil(_request, answer):
        if len(hub.cdn.log) > 3:
            hub.signature = f"{SECRET}-2"
        return answer()

    hub.cdn.spoil = spoil
    assert shardmend.check("hf://owner/model").status == "healthy"
    assert max(hub.resolved().values()) > 1


def limit_once(hub, path_part):
    """Answer the first request for such a path with HTTP 429, and say that the limit resets now."""
    limited = []

    def spoil(request, answer):
        if path_part not in request.path or limited:
            return answer()
        limited.append(request)
        return Reply(429, headers={"RateLimit": '"resolvers";r=0;t=0'})

    hub.spoil = spoil


@pytest.mark.parametrize("path_part", ["/revision/", "/tree/", "/resolve/"])
def test_a_rate_limit_is_waited_out(path_part, hub, caplog):
    limit_once(hub, path_part)
    huggingface_hub.logging.get_logger().addHandler(caplog.handler)
    try:
        assert shardmend.check("hf://owner/model").status == "healthy"
    finally:
        huggingface_hub.logging.get_logger().removeHandler(caplog.handler)
    assert "rate limit" in caplog.text.lower()


def test_a_rate_limit_is_waited_out_with_a_release_that_cannot_parse_it(hub, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.utils, "parse_ratelimit_headers", None)
    monkeypatch.setattr(hub_module, "_UNKNOWN_RESET_SECONDS", 0.01)
    limit_once(hub, "/resolve/")
    assert shardmend.check("hf://owner/model").status == "healthy"
    assert "rate limit" in caplog.text


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Reply(429, headers={"RateLimit": '"resolvers";r=0;t=86400'}), "rate limit is still exceeded"),
        (Reply(403, headers={"X-Error-Code": "GatedRepo"}), "is gated"),
        (Reply(500, headers={"X-Error-Message": SECRET}), "HTTP 500"),
    ],
)
def test_files_that_are_not_served_are_no_verdict(reply, expected, hub, cli, impatient):
    hub.spoil = lambda request, answer: reply if "/resolve/" in request.path else answer()
    assert expected in refusal(cli, "check", "hf://owner/model")


@pytest.mark.parametrize("reply", [None, Reply(403, SECRET.encode())])
def test_a_signed_url_is_not_shown_when_it_fails(reply, hub, cli, impatient, caplog):
    caplog.set_level("INFO")
    hub.cdn.spoil = lambda *_: reply
    assert "Cannot read hf://owner/model/model-0" in refusal(cli, "check", "hf://owner/model")
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("hf://owner/other", "is not on the Hub"),
        ("hf://owner/model@absent", "has no revision absent"),
        ("hf://owner/a--b", "not a valid name"),
        ("hf://gpt2", "both an owner and a repository"),
        ("hf://buckets/owner/name", "hf://buckets/ paths are not supported"),
    ],
)
def test_a_wrong_path_is_refused_by_name(path, expected, hub, cli):
    assert expected in refusal(cli, "inspect", path)


def test_the_hub_is_read_only(hub, checkpoint, cli):
    assert "read-only" in refusal(cli, "merge", checkpoint, "hf://owner/model/new")


def test_offline_mode_is_obeyed(hub, cli, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal(cli, "inspect", "hf://owner/model")
    assert hub.log == []
