"""Starts Triton or the shim again when it exits, as a container's restart policy would, and drains them."""

import json
import logging
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from subprocess import Popen, TimeoutExpired

from weir_cli.launcher.addresses import Addresses
from weir_cli.launcher.triton import GRACE_SECONDS, Triton, ask
from weir_protocol.errors import WeirError
from weir_runtime.lifecycle import END_STREAMS, REFUSE_REQUESTS
from weir_runtime.watchdog import PAUSE_SECONDS

log = logging.getLogger("weir.serve")

_POLL_SECONDS = 0.1
_MOST_RESTARTS = 5
# Serving this long with no fault clears the count of restarts.
_STABLE_SECONDS = 600
# How long the errors that abort the remaining streams get to reach their clients.
_FINAL_ERROR_SECONDS = 3.0
_OPEN = re.compile(rb"^weir_open_streams [1-9]", re.MULTILINE)


class Supervisor:
    def __init__(
        self, addresses: Addresses, start_triton: Callable[[], Triton], start_shim: Callable[[], Popen[bytes]]
    ) -> None:
        self._addresses = addresses
        self._start_triton, self._start_shim = start_triton, start_shim
        self._triton, self._shim = start_triton(), start_shim()
        self._restarts = 0

    def wait_until_ready(self, keys: list[str], until: Callable[[], bool]) -> str | None:
        """Returns the model's name, once the shim has reached Triton. A first start is not tried again."""
        headers, paused = {"x-api-key": keys[0]} if keys else {}, False
        while not until():
            if fault := self._triton_fault():
                # Triton takes a pause for the death of a model that is loading.
                if not paused:
                    raise WeirError(fault)
                log.error("the machine paused while Triton loaded; starting Triton again")
                self._triton, paused = self._start_triton(), False
            if (code := self._shim.poll()) is not None:
                raise WeirError(f"the shim did not start (exit status {code})")
            if self._triton.serving:
                status, models = ask(self._addresses.shim, "/v1/models", headers)
                if status == 200:
                    return str(json.loads(models)["data"][0]["id"])
                if status == 401:
                    # The file of keys has none, or has changed. A request need not name the model.
                    return ""
                if status not in (None, 503):
                    raise WeirError(f"the server does not work: {models.decode(errors='replace')}")
            paused |= _sleep()
        return None

    def watch(self, until: Callable[[], bool]) -> None:
        """Block until `until()` is true, and start again whichever part exits. Raises after too many."""
        last_fault = time.monotonic()
        while not until():
            loading = not self._triton.serving
            if self._restart_what_exited() or loading:
                last_fault = time.monotonic()
            if loading and self._triton.serving:
                log.info("Triton is serving again")
            # The count is for a server that keeps failing by itself, which a pause is no sign of.
            if _sleep() or time.monotonic() - last_fault > _STABLE_SECONDS:
                self._restarts = 0

    def drain(self, seconds: float, hurry: Callable[[], bool]) -> None:
        """Refuse new requests and give the open ones `seconds` to finish. The rest end in an error."""
        if not self._triton.serving:
            self._triton.stop()
        self._triton.tell_decoder(REFUSE_REQUESTS)
        self._shim.terminate()
        deadline = time.monotonic() + seconds
        while not self._idle() and time.monotonic() < deadline and not hurry():
            if self._triton.serving and (fault := self._triton_fault()):
                raise WeirError(f"{fault}, so the server has stopped")
            _sleep()
        self._end_streams()

    def stop(self) -> None:
        self._shim.terminate()
        self._triton.stop()
        with suppress(TimeoutExpired):
            self._shim.wait(GRACE_SECONDS)
        self._kill_shim()

    def _restart_what_exited(self) -> bool:
        if fault := self._triton_fault():
            self._count_restart(fault, "Triton")
            self._triton = self._start_triton()
        elif self._shim.poll() is not None:
            self._kill_shim()
            self._count_restart("the shim died", "the shim")
            self._shim = self._start_shim()
        else:
            return False
        return True

    def _triton_fault(self) -> str:
        try:
            self._triton.check()
        except WeirError as fault:
            self._triton.stop()
            return str(fault)
        return ""

    def _kill_shim(self) -> None:
        """With its workers, which hold its port."""
        with suppress(ProcessLookupError):
            os.killpg(self._shim.pid, signal.SIGKILL)
        self._shim.wait()

    def _count_restart(self, fault: str, part: str) -> None:
        self._restarts += 1
        if self._restarts > _MOST_RESTARTS:
            self._end_streams()
            raise WeirError(f"{fault}, after {_MOST_RESTARTS} restarts in a row, so the server has stopped")
        log.error("%s; starting %s again (%d of %d)", fault, part, self._restarts, _MOST_RESTARTS)

    def _end_streams(self) -> None:
        self._triton.tell_decoder(END_STREAMS)
        # Not SIGTERM, which could merge with the one that began the drain.
        self._shim.send_signal(signal.SIGINT)
        deadline = time.monotonic() + _FINAL_ERROR_SECONDS
        while not self._idle() and time.monotonic() < deadline:
            _sleep()
        # The gauge of open streams drops just before a stream's last frame is sent.
        _sleep()

    def _idle(self) -> bool:
        if self._shim.poll() is None:
            return False
        if not self._triton.serving:
            return True
        status, metrics = ask(self._addresses.metrics, "/metrics")
        return status == 200 and not _OPEN.search(metrics)


def _sleep() -> bool:
    """Until the next check. Returns whether the machine paused meanwhile."""
    began = time.time()
    time.sleep(_POLL_SECONDS)
    return time.time() - began >= PAUSE_SECONDS
