"""Real servers for tests, each started as a user would: `weir serve`, on free ports of loopback."""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

WEIR = Path(sys.executable).with_name("weir")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For the tiny model, which a second thread would only slow down.
SMALL = ("--set", "threads=1", "--set", "kv_cache_gb=0.25")


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    http: str
    grpc: str
    metrics: str
    log_file: Path
    model: str = ""
    key: str = "none"

    @property
    def log(self):
        """All that `weir serve` has printed."""
        return self.log_file.read_text()

    def metric(self, name):
        """A metric's value, summed over its labels unless `name` has them: `name{guard="x"}`."""
        values = re.findall(rf"^{re.escape(name)}(?:\{{.*\}})? (\S+)$", _get(self.metrics), re.MULTILINE)
        assert values, f"no metric is named {name}"
        return sum(map(float, values))

    def wait_until_ready(self):
        wait_for(lambda: "Weir is ready" in self.log or self.process.poll() is not None, seconds=400)
        assert self.process.poll() is None, self.log
        models = httpx.get(f"{self.url}/v1/models", headers={"x-api-key": self.key}, timeout=30)
        self.model = models.json()["data"][0]["id"]


def _get(url):
    # urllib, since httpx builds a TLS context for each call and this one is polled.
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()


def wait_for(condition, seconds=20, every=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(every)


def free_ports(count):
    """Below the range that Linux gives to outgoing connections, which could take one before its server."""
    ports = set()
    while len(ports) < count:
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port := 12_000 + secrets.randbelow(20_000))),
        ):
            ports.add(port)
    return list(ports)


@contextmanager
def launch(*flags, environment=None, cwd=None, program=(WEIR,)):
    """`weir serve`, run outside the checkout. It may not be ready yet."""
    port, http, grpc, metrics = free_ports(4)
    ports = f"--port {port} --http-port {http} --grpc-port {grpc} --metrics-port {metrics}".split()
    command = [*program, "serve", *ports, *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder, (log_file := Path(folder, "log")).open("w") as log:
        process = subprocess.Popen(
            command, cwd=cwd or folder, env=os.environ | (environment or {}), stdout=log, stderr=log
        )
        try:
            yield Server(
                process,
                url=f"http://127.0.0.1:{port}",
                http=f"http://127.0.0.1:{http}",
                grpc=f"127.0.0.1:{grpc}",
                metrics=f"http://127.0.0.1:{metrics}/metrics",
                log_file=log_file,
            )
        finally:
            # The second signal ends the drain.
            process.terminate()
            process.send_signal(signal.SIGINT)
            process.wait(60)


@contextmanager
def start_server(*flags, **how):
    """A server that is ready."""
    with launch(*flags, **how) as server:
        server.wait_until_ready()
        yield server
