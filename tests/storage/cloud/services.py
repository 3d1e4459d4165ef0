"""The services of these tests, on loopback. Each keeps a log, and lets a test spoil any answer."""

import contextlib
import http.client
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import boto3
import pytest
from moto.server import create_backend_app
from werkzeug.test import Client

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-id", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
ON_BOTH_SERVERS = pytest.mark.parametrize("bucket", ["moto", "seaweed"], indirect=True)
ON_SEAWEEDFS = pytest.mark.parametrize("bucket", ["seaweed"], indirect=True)
SECRET = "hunter2"
"""The credential in tests that look for it in the output."""


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    sent_bytes: int = 0

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return {name: values[0] for name, values in parse_qs(urlsplit(self.target).query, True).items()}

    @property
    def is_read(self):
        return self.method == "GET" and "range" in self.headers

    @property
    def is_for_a_lock(self):
        return "/.shardmend-lock-" in self.path

    @property
    def shows_an_object(self):
        if self.is_for_a_lock:
            return False
        return (self.method, "uploadId" in self.query) in (("PUT", False), ("POST", True))


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None
    """Drop the connection after this much of the body."""


def error(status, code, detail=""):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{detail}</Message></Error>".encode())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        service = self.server.service
        service.log.append(request)
        reply = service.spoil(request, lambda: service.answer(request))
        request.body = request.body[:4096]
        if reply is not None:
            request.sent_bytes = len(reply.body)
            self.send_response_only(reply.status)
            for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else reply.body[: reply.cut_at])
        if reply is None or reply.cut_at is not None:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients hang up on the answers that were spoiled."""


class Service(contextlib.AbstractContextManager):
    """`spoil(request, answer)` returns the reply, or None to drop the connection."""

    def __init__(self, answer):
        self.answer = answer
        self.reset()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.log, self.spoil = [], lambda request, answer: answer()

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Moto(Service):
    def __init__(self):
        app, lock = create_backend_app("s3"), threading.Lock()

        def answer(request):
            headers = {name: value for name, value in request.headers.items() if name != "expect"}
            # moto takes a request without an AWS signature for an anonymous one.
            if not headers.get("authorization", "").startswith("AWS4"):
                headers["authorization"] = "AWS4-HMAC-SHA256 Credential=a/20200101/us-east-1/s3/aws4_request"
            target = request.target.replace("%2D", "-")  # as obstore spells a bucket for Google
            with lock:
                got = Client(app).open(target, method=request.method, headers=headers, data=request.body)
                return Reply(got.status_code, got.data, {n.title(): v for n, v in got.headers if n != "Connection"})

        super().__init__(answer)
        self.client = s3_client(self.endpoint)


class Relay(Service):
    """Passes each request on to a real server, unchanged, so that its signature is checked there."""

    def __init__(self, port):
        def answer(request):
            headers = {name: value for name, value in request.headers.items() if name != "expect"}
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                connection.request(request.method, request.target, request.body or None, headers)
                got = connection.getresponse()
                kept = {n.title(): v for n, v in got.getheaders() if n not in ("Connection", "Transfer-Encoding")}
                return Reply(got.status, got.read(), kept)

        super().__init__(answer)
        self.client = s3_client(f"http://127.0.0.1:{port}")


def s3_client(endpoint):
    return boto3.session.Session(*KEYS.values(), region_name="us-east-1").client("s3", endpoint_url=endpoint)


class Bucket:
    """Set up and looked at with boto3, never with the code under test."""

    def __init__(self, service, name):
        self.service, self.name, self.url = service, name, f"s3://{name}"
        service.client.create_bucket(Bucket=name)

    def put(self, key, data):
        self.service.client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, folder, key):
        for name, data in files_in(folder).items():
            self.put(f"{key}/{name}", data)
        self.service.log.clear()
        return f"{self.url}/{key}"

    def files(self, key):
        client = self.service.client
        keys = [held["Key"] for held in client.list_objects_v2(Bucket=self.name, Prefix=f"{key}/").get("Contents", [])]
        return {k.removeprefix(f"{key}/"): client.get_object(Bucket=self.name, Key=k)["Body"].read() for k in keys}

    def open_uploads(self):
        return [
            upload["Key"] for upload in self.service.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        ]


def refusal(cli, *words):
    """Run a command that has to fail with one error that does not show `SECRET`, and return the error."""
    answer = cli(*words, "--json")
    assert answer.code == 2, answer.err
    assert answer.err.count("error: ") == 1
    assert SECRET not in answer.out + answer.err
    return answer.json["error"]


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
