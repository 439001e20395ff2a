"""The soak's server, with a log, a dump and an engine that the faults can get at."""

import http.client
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from bench.servers import free_ports
from weir_protocol.dump import TornLine, read_numbered
from weir_protocol.errors import WeirError

ROOT = Path(__file__).parents[1]
FILE_LIMIT = 1024
# The cache is about 100 blocks: the first requests fill it, and sequences are preempted.
_LOCAL = {"threads": 1, "kv_cache_gb": 0.0002}
_EITHER = {"allow_replay": "true", "json_whitespace": 1, "max_resubmits": 2000}
_START_SECONDS = 600
_STOP_SECONDS = 30


class Rig:
    """Everything is on loopback, or in `folder`."""

    def __init__(self, model: str, folder: Path, remote: bool) -> None:
        self.folder, self.pipe, self._model = folder, folder / "pipe", model
        self.port, http, grpc, self._metrics_port, self._engine_port = free_ports(5)
        self.url, self.grpc = f"http://127.0.0.1:{self.port}", f"127.0.0.1:{grpc}"
        self._started: list[subprocess.Popen[bytes]] = []
        settings: dict[str, object] = {**_EITHER, "dump": folder / "dump"}
        settings |= {"engine_url": f"http://127.0.0.1:{self._engine_port}"} if remote else _LOCAL
        ports = {"port": self.port, "http-port": http, "grpc-port": grpc, "metrics-port": self._metrics_port}
        self._command = [
            *("sh", "-c", f'ulimit -n {FILE_LIMIT}; exec "$@" >"$0" 2>&1', str(self.pipe)),
            *(sys.executable, "-m", "weir", "serve", model),
            *(f"--{flag}={port}" for flag, port in ports.items()),
            *(f"--set={name}={value}" for name, value in settings.items()),
        ]
        self.remote = remote

    def start(self) -> None:
        os.mkfifo(self.pipe)
        self.point_dump_at(self.folder / "records")
        self.start_reader()
        if self.remote:
            self.start_engine()
        self.server = self._start(self._command)
        self.wait_until_healthy()

    def close(self) -> None:
        for process in self._started:
            process.kill()
            process.wait()

    def start_reader(self) -> None:
        self.reader = self._start(
            ["sh", "-c", 'exec cat <>"$0" >>"$1"', str(self.pipe), f"{self.folder}/log"]
        )

    def start_engine(self) -> None:
        self.engine = self._start(
            [sys.executable, "-m", "loadtest.engine", self._model, str(self._engine_port)]
        )
        self._wait(lambda: _get(self._engine_port, "/health") is not None, self.engine)

    def point_dump_at(self, target: Path) -> None:
        (link := self.folder / "link").symlink_to(target)
        link.replace(self.folder / "dump")

    def wait_until_healthy(self) -> None:
        self._wait(lambda: _get(self.port, "/health") is not None, self.server)

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.server.pid)
        return [root, *root.children(recursive=True)]

    def metrics(self) -> dict[str, float]:
        """Summed over their labels."""
        totals: dict[str, float] = {}
        for line in (_get(self.port, "/metrics") or "").splitlines():
            if line.startswith("weir_"):
                name = line.partition("{")[0].split()[0]
                totals[name] = totals.get(name, 0) + float(line.rpartition(" ")[2])
        return totals

    def stop(self) -> Iterator[str]:
        """Hangs up on the server, and yields whatever it then does wrong or has left wrong."""
        processes = self.processes()
        maps = {each.path for process in processes for each in process.memory_maps()}
        # Under `nohup` the server ignores SIGHUP, as this process does.
        stop = signal.SIGTERM if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else signal.SIGHUP
        self.server.send_signal(stop)
        with suppress(subprocess.TimeoutExpired):
            self.server.wait(_STOP_SECONDS)
        if self.server.returncode != 0:
            yield f"after {stop.name}, the server's exit status is {self.server.returncode}"
        for process in psutil.wait_procs(processes, 1)[1]:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    yield f"{process.name()} has outlived the server"
        yield from (
            f"{path} is left" for path in maps if path.startswith("/dev/shm/") and os.path.exists(path)
        )
        if "Traceback" in (log := self._log()):
            yield f"the log has an exception: {log.partition('Traceback')[2][:2000]}"
        unread: list[WeirError] = []
        if not sum(1 for _ in read_numbered(self.folder / "records", unread.append)):
            yield "the dump is empty"
        yield from (str(error) for error in unread if not isinstance(error, TornLine))

    def _start(self, command: list[str]) -> subprocess.Popen[bytes]:
        self._started.append(subprocess.Popen(command, cwd=ROOT))
        return self._started[-1]

    def _wait(self, condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not condition():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server is not up. Its log ends:\n{self._log()[-4000:]}")
            time.sleep(0.2)

    def _log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")


def _get(port: int, path: str) -> str | None:
    """The body, if the status is 200."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
