"""SeaweedFS as a real S3 server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

BUCKET, SECRET = "results", "s3-test-secret-0123456789"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def variables_for(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def s3_server(folder):
    """Gives the variables with which a client reaches it. It has one bucket, `BUCKET`. The key `reader` only reads."""
    if not (weed := shutil.which("weed")):
        assert not os.environ.get("CI"), "CI must install SeaweedFS"
        pytest.skip("needs SeaweedFS")
    keys = {"accessKey": "test", "secretKey": SECRET}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    reader = {"name": "reader", "credentials": [keys | {"accessKey": "reader"}], "actions": ["Read", "List"]}
    folder.mkdir(exist_ok=True)
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, reader]}))
    ports = dict(zip([*_PORTS, *(f"{name}.grpc" for name in _PORTS)], _free_ports(8), strict=True))
    flags = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": folder / "s3.json"}
    flags |= {"s3.port.iceberg": 0, "master.telemetry": "false", "volume.minFreeSpace": "10MiB", "volume.max": 32}
    # One master needs no election.
    flags |= {"master.peers": "none", "master.electionTimeout": "300ms", "master.volumeSizeLimitMB": 64}
    variables = variables_for(ports["s3.port"])
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            _wait_until_writable(process, ports["s3.port"], variables, folder / "log")
            yield variables
        finally:
            process.kill()


def _wait_until_writable(process, port, variables, log):
    import s3fs

    deadline = time.monotonic() + 120
    while socket.socket().connect_ex(("127.0.0.1", port)):
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
        time.sleep(0.1)
    client = s3fs.S3FileSystem(key="test", secret=SECRET, endpoint_url=variables["AWS_ENDPOINT_URL"])
    client.mkdir(BUCKET)
    client.pipe_file(f"{BUCKET}/ready", bytes(100_000))
    client.rm_file(f"{BUCKET}/ready")
