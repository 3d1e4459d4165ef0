"""SeaweedFS, a real S3 server that checks signatures, started on loopback with its telemetry off."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError

from cloud.services import KEYS, s3_client

_START_SECONDS = 120
_PORT_OPTIONS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def find_program():
    """Return the `weed` that `make seaweedfs` installed, or the one on the PATH, or None."""
    return shutil.which("weed", path=Path(sys.prefix) / "seaweedfs/bin") or shutil.which("weed")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _wait_until_ready(process, port, log):
    deadline = time.monotonic() + _START_SECONDS
    client = s3_client(f"http://127.0.0.1:{port}")
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, BotoCoreError, ClientError):
            socket.create_connection(("127.0.0.1", port)).close()
            client.list_buckets()
            return
        time.sleep(0.1)
    raise AssertionError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@contextlib.contextmanager
def server(program, folder):
    """Run a server that accepts only `KEYS`, and yield its S3 port."""
    ports = dict(zip(_PORT_OPTIONS, _free_ports(len(_PORT_OPTIONS)), strict=True))
    command = [
        program,
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-master.telemetry=false",
        "-master.peers=none",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=10000",
        "-volume.minFreeSpace=0",
        "-s3",
        "-s3.port.iceberg=0",
        *(f"{option}={port}" for option, port in ports.items()),
    ]
    variables = {**KEYS, "HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # one volume for a bucket
    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output)
    try:
        _wait_until_ready(process, ports["-s3.port"], log)
        yield ports["-s3.port"]
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)
        for port in ports.values():
            for unix_socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):  # it has no option to move these
                unix_socket.unlink()
