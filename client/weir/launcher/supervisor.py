"""Watches a server that has started, and drains it."""

import http.client
import re
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from subprocess import Popen

import psutil

from weir.launcher.addresses import Addresses
from weir_protocol.errors import WeirError
from weir_runtime.lifecycle import END_STREAMS, REFUSE_REQUESTS

POLL = 0.1
# How long the errors that abort the remaining streams get to reach their clients.
_FINAL_ERROR_SECONDS = 3.0
_OPEN = re.compile(rb"^weir_open_streams [1-9]", re.MULTILINE)


class Supervisor:
    """`model` is the name that the server answers to."""

    def __init__(self, model: str, addresses: Addresses, triton: Popen[str], shim: Popen[str]) -> None:
        self.model = model
        self._metrics = addresses.metrics
        self._triton, self._shim = triton, shim
        # Triton runs each Python model in a "stub" process, whose first argument is MODEL/1/model.py.
        stubs = psutil.Process(triton.pid).children()
        self._models = {Path(stub.cmdline()[1]).parents[1].name: stub for stub in stubs}

    def watch(self, until: Callable[[], bool]) -> None:
        """Block until `until()` is true. Raises if one of the server's processes dies first."""
        while not until():
            self._check()
            if self._shim.poll() is not None:
                self._end_streams()
                raise WeirError("the shim died, so the server has stopped")
            time.sleep(2 * POLL)

    def drain(self, seconds: float, hurry: Callable[[], bool]) -> None:
        """Refuse new requests and give the open ones `seconds` to finish. The rest end in an error."""
        self._tell_decoder(REFUSE_REQUESTS)
        self._shim.terminate()
        deadline = time.monotonic() + seconds
        while not self._idle() and time.monotonic() < deadline and not hurry():
            self._check()
            time.sleep(POLL)
        self._end_streams()

    def _check(self) -> None:
        dead = [f"the process of {name}" for name, stub in self._models.items() if not _alive(stub)]
        if self._triton.poll() is not None:
            dead = ["Triton"]
        if dead:
            # Otherwise Triton, and so its clients, would wait forever for the dead process.
            self._triton.kill()
            raise WeirError(f"{dead[0]} died, so the server has stopped")

    def _end_streams(self) -> None:
        self._tell_decoder(END_STREAMS)
        # Not SIGTERM, which could merge with the one that began the drain.
        self._shim.send_signal(signal.SIGINT)
        deadline = time.monotonic() + _FINAL_ERROR_SECONDS
        while not self._idle() and time.monotonic() < deadline:
            time.sleep(POLL)
        # The gauge of open streams drops just before a stream's last frame is sent.
        time.sleep(POLL)

    def _idle(self) -> bool:
        if self._shim.poll() is None:
            return False
        status, metrics = get(self._metrics, "/metrics")
        return status == 200 and not _OPEN.search(metrics)

    def _tell_decoder(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._models["decoder"].send_signal(number)


def get(address: str, path: str, headers: Mapping[str, str] = {}) -> tuple[int | None, bytes]:
    try:
        with closing(http.client.HTTPConnection(address, timeout=5)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read()
    except (OSError, http.client.HTTPException):
        return None, b""


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
