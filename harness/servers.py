"""Real servers on free ports of loopback. Weir is started as a user would: with `weir serve`."""

import os
import re
import secrets
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import msgspec
import psutil

WEIR = Path(sysconfig.get_path("scripts"), "weir")
# For the tiny model, which a second thread would only slow down.
SMALL = ("--set", "threads=1", "--set", "kv_cache_gb=0.25")
_START_SECONDS, _STOP_SECONDS = 900, 60
# A proxy from the environment must not come between.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    url: str
    # Triton's three addresses, which only Weir has.
    http: str
    grpc: str
    metrics: str
    log_file: Path
    model: str = ""
    key: str = "none"

    @property
    def log(self) -> str:
        """All that it has printed."""
        return self.log_file.read_text(errors="replace")

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def metric(self, name: str) -> float:
        return metric(self.metrics, name)

    def wait_until_ready(self) -> None:
        """Until `weir serve` says so."""
        self._wait(lambda: "Weir is ready" in self.log, every=0.02)
        self.model = first_model(self.url, self.key)

    def wait_until_healthy(self) -> None:
        self._wait(lambda: healthy(self.url), every=0.2)

    def _wait(self, condition: Callable[[], bool], every: float) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server is not up. Its log ends:\n{self.log[-20_000:]}")
            time.sleep(every)


def get(url: str, key: str = "none", body: object = None) -> str:
    """The reply's text. With a `body`, it is a POST of that as JSON."""
    data = None if body is None else msgspec.json.encode(body)
    headers = {"x-api-key": key, "content-type": "application/json"}
    # urllib, since httpx builds a TLS context for each call and this one is polled.
    with _OPENER.open(urllib.request.Request(url, data, headers), timeout=30) as response:
        return str(response.read().decode())


def metric(url: str, name: str) -> float:
    """A metric's value, summed over its labels unless `name` has them: `name{guard="x"}`."""
    values = re.findall(rf"^{re.escape(name)}(?:\{{.*\}})? (\S+)$", get(url), re.MULTILINE)
    assert values, f"no metric is named {name}"
    return sum(map(float, values))


def healthy(url: str) -> bool:
    try:
        get(f"{url}/health")
    except (OSError, HTTPException):
        return False
    return True


def first_model(url: str, key: str = "none") -> str:
    return str(msgspec.json.decode(get(f"{url}/v1/models", key))["data"][0]["id"])


def wait_for(condition: Callable[[], object], seconds: float = 20, every: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(every)


def free_ports(count: int) -> list[int]:
    """Below the range that Linux gives to outgoing connections, which could take one before its server."""
    ports: set[int] = set()
    while len(ports) < count:
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port := 12_000 + secrets.randbelow(20_000))),
        ):
            ports.add(port)
    return list(ports)


def as_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--set={name}={value}" for name, value in settings.items()]


@contextmanager
def spawn(
    command: Sequence[object],
    port: int,
    environment: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    **how: Any,
) -> Iterator[Server]:
    """Any program that will listen on `port`, run outside the checkout. `how` goes to `Popen`."""
    with tempfile.TemporaryDirectory() as folder, (log_file := Path(folder, "log")).open("a") as log:
        variables = {**os.environ, **(environment or {})}
        process = subprocess.Popen(
            list(map(str, command)), cwd=cwd or folder, env=variables, stdout=log, stderr=log, **how
        )
        try:
            yield Server(process, f"http://127.0.0.1:{port}", "", "", "", log_file)
        finally:
            # pytest shows this only if a test has failed, perhaps since its server was gone.
            if (process.poll() or 0) > 0:
                print(
                    f"{command[0]} had ended. Its log ends:\n{log_file.read_text(errors='replace')[-4000:]}"
                )
            # The second signal ends the drain.
            process.terminate()
            process.send_signal(signal.SIGINT)
            try:
                process.wait(_STOP_SECONDS)
            finally:
                process.kill()


@contextmanager
def launch(*flags: object, program: Sequence[object] = (WEIR,), **how: Any) -> Iterator[Server]:
    """`weir serve`, which may not be ready yet. `how` goes to `spawn`."""
    port, http, grpc, metrics = free_ports(4)
    ports = f"--port {port} --http-port {http} --grpc-port {grpc} --metrics-port {metrics}".split()
    with spawn([*program, "serve", *ports, *flags], port, **how) as server:
        server.http, server.grpc = f"http://127.0.0.1:{http}", f"127.0.0.1:{grpc}"
        server.metrics = f"http://127.0.0.1:{metrics}/metrics"
        yield server


@contextmanager
def start_server(*flags: object, key: str = "none", **how: Any) -> Iterator[Server]:
    """`weir serve`, ready."""
    with launch(*flags, **how) as server:
        server.key = key
        server.wait_until_ready()
        yield server
