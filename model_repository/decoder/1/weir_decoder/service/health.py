"""Tells a fault of one request from a fault of the engine, such as a GPU that has failed."""

import threading
import time
from collections.abc import Callable

from weir_protocol.errors import WeirError
from weir_protocol.frames import TokenChunk

# The stream of the service's own request for one token. No client's has this name.
PROBE = "probe"
# Seconds. A step is sized to take at most a second, though the first on a GPU may compile a kernel.
STUCK = 120.0


class Health:
    """After a sequence fails, `send_probe` submits a trivial one. If that fails too, the engine is broken."""

    def __init__(self, send_probe: Callable[[], None]) -> None:
        # When the step under way began.
        self.stepping_since: float | None = None
        self._send_probe = send_probe
        self._probing = threading.Lock()
        self._fault: WeirError | None = None

    def see(self, stream: str, result: TokenChunk | WeirError) -> None:
        # A refusal, or a remote engine's full queue, is no sign that anything is broken.
        fault = result if isinstance(result, WeirError) and result.code == "server_error" else None
        if stream != PROBE:
            if fault:
                self._probe()
        elif isinstance(result, WeirError) or result.ending:
            self._fault = fault
            self._probing.release()

    def check(self) -> None:
        """Raises while the engine is broken, and probes it again, since a balancer sends it nothing."""
        if (since := self.stepping_since) and time.monotonic() - since > STUCK:
            raise WeirError(f"the engine has been in one step for {STUCK:g} s", code="unavailable")
        if fault := self._fault:
            self._probe()
            raise WeirError(fault.message, code="unavailable")

    def _probe(self) -> None:
        if self._probing.acquire(blocking=False):
            self._send_probe()
