"""Tells a fault of one request from a fault of the engine, such as a card that has failed."""

import threading
from collections.abc import Callable

from weir_protocol.errors import WeirError
from weir_protocol.frames import Piece

# The stream of the service's own request for one token. No client's has this name.
PROBE = "probe"


class Health:
    """After a sequence fails, `send_probe` puts a plain one to the engine. If that fails too, all would."""

    def __init__(self, send_probe: Callable[[], None]) -> None:
        self._send_probe = send_probe
        self._probing = threading.Lock()
        self._fault: WeirError | None = None

    def see(self, stream: str, result: Piece | WeirError) -> None:
        if stream != PROBE:
            if isinstance(result, WeirError):
                self._probe()
        elif isinstance(result, WeirError) or result.ending:
            self._fault = result if isinstance(result, WeirError) else None
            self._probing.release()

    def check(self) -> None:
        """Raises while the engine is broken, and tries it again, since no balancer will."""
        if fault := self._fault:
            self._probe()
            raise WeirError(fault.message, code="unavailable")

    def _probe(self) -> None:
        if self._probing.acquire(blocking=False):
            self._send_probe()
