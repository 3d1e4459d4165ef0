"""Serve a folder as the S3 bucket `bench` on loopback, with a delay before each answer.

    python bucket_server.py FOLDER SECONDS [BYTES_A_SECOND]

The rate is for each download. It prints its port. `GET /log` returns the requests since the last such call. Uploads
are read and dropped. The tests use moto, which loads a whole object for every range and so would be all that a
benchmark measured.
"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

ROOT, DELAY_SECONDS = Path(sys.argv[1]), float(sys.argv[2])
RATE = float(sys.argv[3]) if sys.argv[3:] else 0
PACED_BYTES = 1 << 20
LOG = []
LOCKS = set()
"""A writer checks that its lock object is there, so those are remembered."""


def listed(path):
    key = escape(str(path.relative_to(ROOT)))
    if path.is_dir():
        return f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
    facts = f"<Size>{path.stat().st_size}</Size><ETag>1</ETag><LastModified>2020-01-01T00:00:00Z</LastModified>"
    return f"<Contents><Key>{key}</Key>{facts}</Contents>"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def start(self, status, length, **headers):
        self.send_response(status)
        fixed = {"Content-Length": length, "ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        for name, value in (fixed | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def answer(self, text):
        self.start(200, len(text.encode()))
        self.wfile.write(text.encode())

    def receive(self, kind, start=0, stop=0):
        key = unquote(urlsplit(self.path).path).removeprefix("/bench").strip("/")
        LOG.append((kind, key, start, stop))
        time.sleep(DELAY_SECONDS)
        return ROOT / key

    def send_range(self, path, start, stop):
        step, due = PACED_BYTES if RATE else stop - start, time.monotonic()
        with path.open("rb") as file:
            for at in range(start, stop, step):
                count = min(step, stop - at)
                if RATE:  # time that the reader let pass is not made up for
                    due = max(due + count / RATE, time.monotonic())
                    time.sleep(max(due - time.monotonic(), 0))
                self.connection.sendfile(file, at, count)

    def do_HEAD(self):
        path = self.receive("head")
        if path.is_file():
            self.start(200, path.stat().st_size)
        else:
            self.start(200 if path in LOCKS else 404, 0)

    def do_GET(self):
        if self.path == "/log":
            entries, LOG[:] = LOG[:], []
            self.answer(json.dumps(entries))
        elif "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            path = self.receive("get", first, last + 1)
            self.start(206, last + 1 - first, Content_Range=f"bytes {first}-{last}/{path.stat().st_size}")
            self.send_range(path, first, last + 1)
        else:
            folder = self.receive("list") / parse_qs(urlsplit(self.path).query).get("prefix", [""])[0]
            entries = sorted(folder.iterdir(), key=Path.is_dir) if folder.is_dir() else []
            self.answer(f"<ListBucketResult>{''.join(map(listed, entries))}</ListBucketResult>")

    def do_PUT(self):
        path = self.receive("put", 0, len(self.rfile.read(int(self.headers["Content-Length"]))))
        if path.name.startswith(".shardmend-lock-"):
            LOCKS.add(path)
        self.answer("")

    def do_DELETE(self):
        LOCKS.discard(self.receive("delete"))
        self.answer("")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.receive("post")
        self.answer("<Result><UploadId>1</UploadId></Result>")


class Server(ThreadingHTTPServer):
    request_queue_size = 256


with Server(("127.0.0.1", 0), Handler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
