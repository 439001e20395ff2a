"""HAProxy and Prometheus, run on the files in deploy/."""

import os
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from harness.servers import free_ports, wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def program(name):
    # Debian keeps HAProxy off an ordinary user's PATH.
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    assert path, f"{name} is not installed: apt install {name}"
    return path


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def listening(command, port, environment=None):
    with subprocess.Popen(command, env=os.environ | (environment or {})) as process:
        try:
            wait_for(lambda: is_open(port) or process.poll() is not None, seconds=120, every=0.05)
            assert process.poll() is None, f"{command[0]} did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def start_balancer(*urls, config=DEPLOY / "haproxy.cfg", **variables):
    [port] = free_ports(1)
    addresses = {f"REPLICA_{number}": url.removeprefix("http://") for number, url in enumerate(urls, 1)}
    command = [program("haproxy"), "-f", config]
    return listening(command, port, addresses | variables | {"BALANCER_ADDRESS": f"127.0.0.1:{port}"})


@contextmanager
def start_dns():
    """A name server to which every name is 127.0.0.1."""

    def answer(request, client, _):
        query, connection = request
        question = query[12 : query.index(0, 12) + 5]
        header = query[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0)
        record = struct.pack("!3HIH", 0xC00C, 1, 1, 5, 4) + socket.inet_aton("127.0.0.1")
        connection.sendto(header + question + record, client)

    with socketserver.UDPServer(("127.0.0.1", 0), answer) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def start_prometheus(metrics_url, folder):
    [port] = free_ports(1)
    shipped = (DEPLOY / "prometheus.yml").read_text()
    assert "triton:8002" in shipped
    (config := folder / "prometheus.yml").write_text(
        shipped.replace("triton:8002", metrics_url.split("/")[2])
    )
    flags = [
        f"--config.file={config}",
        f"--storage.tsdb.path={folder}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    return listening([program("prometheus"), *flags], port)
