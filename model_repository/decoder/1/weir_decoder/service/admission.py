"""Turns requests away while too many wait, unless their key has less than its share of the room."""

import threading

from weir_decoder.service.inputs import RawRequest
from weir_engine.stats import Stats
from weir_protocol.errors import WeirError
from weir_protocol.keys import Shares
from weir_protocol.settings.limits import LimitSettings

# Requests that wait for a worker hold their whole bodies, of which there may be this many of the largest.
_MOST_BODIES = 32


class AdmissionControl:
    """Counts what the engine cannot see: the requests on their way to it."""

    def __init__(self, limits: LimitSettings) -> None:
        # A request on its way counts as one. After that, its `Ticket` counts its choices here.
        self.sequences = Shares()
        self._limits = limits
        self._lock = threading.Lock()
        self._requests = 0
        self._bytes = Shares()

    def enter(self, request: RawRequest, load: Stats) -> None:
        most = _MOST_BODIES * self._limits.max_body_bytes
        with self._lock:
            self._check(request, load, coming=max(self._requests - load.spare_sequences, 0), own=0)
            if self._bytes.total + request.size > most and not self._bytes.is_owed(request.key, most):
                raise WeirError("too many large requests are waiting; try again", code="overloaded")
            self._count(request, 1)

    def check(self, request: RawRequest, load: Stats) -> None:
        """For a request that has entered, since those before it may have had many choices each."""
        self._check(request, load, coming=0, own=1)

    def leave(self, request: RawRequest) -> None:
        with self._lock:
            self._count(request, -1)

    def _check(self, request: RawRequest, load: Stats, coming: int, own: int) -> None:
        most = self._limits.max_queue
        if load.waiting + coming >= most and not self.sequences.is_owed(
            request.key, most + load.running, own
        ):
            raise WeirError(f"the queue is full, at {most:,} (max_queue); try again", code="overloaded")

    def _count(self, request: RawRequest, sign: int) -> None:
        self._requests += sign
        self.sequences.add(request.key, sign)
        self._bytes.add(request.key, sign * request.size)
