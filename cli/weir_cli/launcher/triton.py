"""One run of Triton. Its models' watchdogs end it at any fault, so only its start and exit are watched."""

import http.client
import json
import logging
import secrets
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

import psutil

from weir_cli.launcher.addresses import Addresses
from weir_cli.launcher.wheel import find_wheel
from weir_protocol.errors import WeirError
from weir_protocol.tensors import CHAT, DECODER

log = logging.getLogger("weir.triton")

# How long a child gets to exit after SIGTERM.
GRACE_SECONDS = 6.0
_ANSWER_SECONDS = 4
# While a model loads, Triton itself reaps a process that has reported an error, well within this many checks.
_MOST_CHECKS_DEAD = 30
# Given Triton's folder and the start of its shared memory's names, it reads Triton's process group. It acts
# when its input closes, so also if the launcher is killed.
_CLEANUP = 'read -r group; read -r _; kill -s KILL -- "-$group"; rm -rf -- "$0" /dev/shm/"$1"*'


class Triton:
    def __init__(self, addresses: Addresses, environment: Mapping[str, str], repository: Path) -> None:
        self.serving = False
        self._http, self._checks_dead = addresses.http, 0
        # Triton's Python imports from its working folder first, so that must not be the user's.
        wheel, folder, prefix = find_wheel(), _temporary_folder(), f"weir_{secrets.token_hex(6)}_"
        wheel.link_backend(Path(folder))
        self._cleanup = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP, folder, prefix],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._process = subprocess.Popen(
            [wheel.binary, *_flags(addresses, repository, folder, prefix)],
            cwd=folder,
            env=wheel.environment(environment),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            errors="replace",
            # A separate process group shields it from Ctrl-C, and lets one signal reach its children too.
            start_new_session=True,
        )
        assert self._cleanup.stdin
        self._cleanup.stdin.write(b"%d\n" % self._process.pid)
        self._held_lines: deque[str] = deque(maxlen=50)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def check(self) -> None:
        """Raises if it did not start, or has exited."""
        if self._process.poll() is not None:
            if self.serving:
                raise WeirError("Triton died")
            raise self._failed_start()
        if not self.serving:
            self._check_stubs()
            self.serving = self._loaded()

    def tell_decoder(self, number: int) -> None:
        with suppress(psutil.Error):
            for stub in psutil.Process(self._process.pid).children() if self.serving else ():
                # Triton runs each Python model in a "stub" process, whose first argument is MODEL/1/model.py.
                if any(word.endswith(f"/{DECODER}/1/model.py") for word in stub.cmdline()):
                    stub.send_signal(number)

    def stop(self) -> None:
        # Triton ignores a signal until its models have loaded.
        if self.serving:
            self.serving = False
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
        if self._cleanup.returncode is None:
            self._cleanup.communicate()
        self._process.wait()

    def _check_stubs(self) -> None:
        """Triton 2.51 may wait for ever for a model's process that dies before it has a watchdog."""
        with suppress(psutil.Error):
            states = [stub.status() for stub in psutil.Process(self._process.pid).children()]
            self._checks_dead = self._checks_dead + 1 if psutil.STATUS_ZOMBIE in states else 0
        if self._checks_dead > _MOST_CHECKS_DEAD:
            raise WeirError("a model's process died while it loaded, perhaps for lack of memory")

    def _loaded(self) -> bool:
        # Triton opens its ports only when it has tried to load every model.
        status, index = ask(self._http, "/v2/repository/index", body=b"{}")
        if status != 200:
            return False
        unready = [model for model in json.loads(index) if model.get("state") != "READY"]
        if not unready:
            return True
        # The ensemble's reason only repeats that of a step.
        reason = min(unready, key=lambda model: model["name"] == CHAT).get("reason", "")
        if "TritonModelException" in reason:
            # An expected error. Any other is a bug, and keeps its traceback.
            reason = str(WeirError.read(reason.partition("\n\nAt:")[0]))
        raise WeirError(reason) if reason else self._failed_start()

    def _failed_start(self) -> WeirError:
        self._reader.join(0.5)
        return WeirError("Triton did not start:\n" + "".join(list(self._held_lines)).rstrip())

    def _read_log(self) -> None:
        """Lines of the start are held back: they warn of a missing GPU, and repeat an error several times."""
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if self.serving:
                    log.warning("%s", line.rstrip())
                else:
                    self._held_lines.append(line)


def ask(
    address: str, path: str, headers: Mapping[str, str] = {}, body: bytes | None = None
) -> tuple[int | None, bytes]:
    """The status and body of an HTTP response, if there is one."""
    try:
        with closing(http.client.HTTPConnection(address, timeout=_ANSWER_SECONDS)) as connection:
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
    except (OSError, http.client.HTTPException):
        return None, b""


def _temporary_folder() -> str:
    try:
        return tempfile.mkdtemp(prefix="weir-")
    except OSError as error:
        raise WeirError(f"must name a folder that can be written: {error.strerror}", "TMPDIR") from None


def _flags(addresses: Addresses, repository: Path, backends: str, memory_prefix: str) -> list[str]:
    return [
        f"--model-repository={repository.absolute()}",
        f"--backend-directory={backends}",
        f"--backend-config=python,shm-region-prefix-name={memory_prefix}",
        f"--http-address={addresses.triton_host}",
        f"--grpc-address={addresses.triton_host}",
        f"--metrics-address={addresses.host}",
        f"--http-port={addresses.http_port}",
        f"--grpc-port={addresses.grpc_port}",
        f"--metrics-port={addresses.metrics_port}",
        "--grpc-header-forward-pattern=^trace(parent|state)$",
        "--disable-auto-complete-config",
        "--pinned-memory-pool-byte-size=0",
        "--exit-timeout-secs=5",
        # Without these two, Triton writes directly to stderr and bypasses its log.
        "--allow-gpu-metrics=false",
        "--exit-on-error=false",
        # The launcher reads the log from stdout, which leaves stderr to the models' own output.
        "--log-file=/dev/stdout",
        "--log-info=false",
    ]
