"""Turns requests away while too many wait."""

import threading

from weir_protocol.errors import WeirError
from weir_protocol.settings.limits import LimitSettings

# Requests that wait for a worker hold their whole bodies, of which there may be this many of the largest.
_MOST_BODIES = 32


class AdmissionControl:
    """Counts what the engine cannot see: the requests on their way to it."""

    def __init__(self, limits: LimitSettings) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._requests = 0
        self._bytes = 0

    def enter(self, size: int, waiting: int, spare_sequences: int) -> None:
        with self._lock:
            self.check(waiting + max(self._requests - spare_sequences, 0))
            if self._bytes + size > _MOST_BODIES * self._limits.max_body_bytes:
                raise WeirError("too many large requests are waiting; try again", code="overloaded")
            self._requests += 1
            self._bytes += size

    def check(self, waiting: int) -> None:
        """Also for a request that has entered, since those before it may have had many choices each."""
        if waiting >= (most := self._limits.max_queue):
            raise WeirError(f"the queue is full, at {most:,} (max_queue); try again", code="overloaded")

    def leave(self, size: int) -> None:
        with self._lock:
            self._requests -= 1
            self._bytes -= size
