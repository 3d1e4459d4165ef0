"""az://, against the little of Azure's protocol that is used. It checks no signature."""

import re
from urllib.parse import unquote, urlsplit

import pytest

import shardmend
from cloud.services import SECRET, Reply, Service, error, files_in, refusal

KEY = "AccountKey=ZHVtbXk="
MODIFIED = "Wed, 01 Jan 2020 00:00:00 GMT"


class Container(Service):
    def __init__(self):
        self.blobs, self._blocks = {}, {}
        super().__init__(self._answer)

    def _listing(self, prefix, delimiter):
        names = [name for name in sorted(self.blobs) if name.startswith(prefix)]
        folders = {prefix + name[len(prefix) :].split("/")[0] for name in names if delimiter} - set(names)
        entries = [f"<BlobPrefix><Name>{folder}/</Name></BlobPrefix>" for folder in folders] + [
            f"<Blob><Name>{name}</Name><Properties><Last-Modified>{MODIFIED}</Last-Modified><Etag>1</Etag>"
            f"<Content-Length>{len(self.blobs[name])}</Content-Length><Content-Type/></Properties></Blob>"
            for name in names
            if not delimiter or "/" not in name[len(prefix) :]
        ]
        return Reply(200, f"<EnumerationResults><Blobs>{''.join(entries)}</Blobs></EnumerationResults>".encode())

    def _delete_batch(self, request):
        """obstore deletes even one blob by a batch request."""
        [name] = re.findall(r"DELETE \S*?/box/([^\s?]+)", request.body.decode())
        self.blobs.pop(unquote(name), None)
        part = "Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 202 Accepted\r\n\r\n"
        return Reply(202, f"--b\r\n{part}\r\n--b--\r\n".encode(), {"Content-Type": "multipart/mixed; boundary=b"})

    def _answer(self, request):
        name, query = request.path.partition("/box/")[2], request.query
        headers = {"ETag": '"1"', "Last-Modified": MODIFIED}
        if query.get("comp") == "list":
            return self._listing(query.get("prefix", ""), query.get("delimiter"))
        if query.get("comp") == "batch":
            return self._delete_batch(request)
        if request.method == "PUT":
            if query.get("comp") == "block":
                self._blocks[name, query["blockid"]] = request.body
            elif query.get("comp") == "blocklist":
                blocks = re.findall(r"<Latest>(.*?)<", request.body.decode())
                self.blobs[name] = b"".join(self._blocks[name, block] for block in blocks)
            else:
                self.blobs[name] = request.body
            return Reply(201, headers=headers)
        if name not in self.blobs:
            return error(404, "BlobNotFound")
        if request.method == "DELETE":
            del self.blobs[name]
            return Reply(202)
        data = self.blobs[name]
        if not request.is_read:
            return Reply(200, data, headers)
        first, last = map(int, re.findall(r"\d+", request.headers["range"]))
        return Reply(206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"})


@pytest.fixture
def container(request, monkeypatch):
    secret = getattr(request, "param", KEY)
    with Container() as service:
        stated = f"AccountName=account;{secret};BlobEndpoint={service.endpoint}/account"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", stated)
        yield service


@pytest.mark.parametrize("container", [KEY, "SharedAccessSignature=sv=1&sig=dummy"], indirect=True)
def test_a_model_goes_up_in_blocks_and_comes_back(container, large, tmp_path):
    shardmend.merge(large, tmp_path / "here")
    shardmend.merge(large, "az://box/model")
    assert container.blobs == {f"model/{name}": data for name, data in files_in(tmp_path / "here").items()}
    assert ["sig" in request.query for request in container.log if "blockid" in request.query] == [True] * 5
    shardmend.merge(tmp_path / "here", tmp_path / "again")
    shardmend.merge("az://box/model", tmp_path / "back")
    got, expected = files_in(tmp_path / "back"), files_in(tmp_path / "again")
    assert got == expected


def test_weights_are_not_replaced_in_place(container, live, cli):
    container.blobs["model/model.safetensors"] = b"old"
    answer = cli("merge", live / "hf/run", "az://box/model", "--overwrite")
    assert (answer.code, "Delete az://box/model first" in answer.err) == (2, True)
    assert container.blobs == {"model/model.safetensors": b"old"}


def test_a_name_that_cannot_be_signed_is_not_blamed_on_the_key(container, live, cli):
    container.spoil = lambda r, answer: error(403, "AuthorizationFailure") if "blockid" in r.query else answer()
    assert "Choose a name" in cli("merge", live / "hf/run", "az://box/my model").err
    assert "the credentials are wrong" in cli("merge", live / "hf/run", "az://box/model").err


@pytest.mark.parametrize(
    "stated",
    [
        "BlobEndpoint={endpoint}/account/;QueueEndpoint={endpoint}/queues/;SharedAccessSignature={sas}",
        "SharedAccessSignature=?{sas};BlobEndpoint={endpoint}/account;",
        "blobendpoint={endpoint}/account; sharedaccesssignature={sas}\r\n",
    ],
)
def test_a_connection_string_with_a_sas_needs_no_account_name(stated, container, small, monkeypatch):
    sas = "sv=2021-08-06&se=2999-01-01T00%3A00%3A00Z&sig=a%2Bb%3D"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", stated.format(endpoint=container.endpoint, sas=sas))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "b3RoZXI=")  # of another account, and not to be used
    shardmend.merge(small, "az://box/model")
    assert shardmend.check("az://box/model").status == "healthy"
    assert {request.query.get("sig") for request in container.log} == {"a+b="}
    assert {request.path[:12] for request in container.log} == {"/account/box"}


def test_the_endpoint_suffix_of_a_connection_string_is_used(container, small, monkeypatch):
    stated = f"DefaultEndpointsProtocol=http;AccountName=account;{KEY};EndpointSuffix=core.example.test"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", stated)
    monkeypatch.setenv("http_proxy", container.endpoint)  # so that the name need not resolve
    shardmend.merge(small, "az://box/model")
    assert {urlsplit(request.target).netloc for request in container.log} == {"account.blob.core.example.test"}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ("FileEndpoint={endpoint};SharedAccessSignature=sig={secret}", "neither a BlobEndpoint nor an AccountName"),
        ("BlobEndpoint={endpoint}/box?sig={secret}", "blob endpoint has to be like"),
        ("BlobEndpoint={endpoint};AccountName=account;AccountKey={secret}!", "incomplete or malformed"),
    ],
)
def test_a_connection_string_that_cannot_work_is_refused_unseen(stated, expected, container, cli, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", stated.format(endpoint=container.endpoint, secret=SECRET))
    assert expected in refusal(cli, "check", "az://box/model")
