"""What uvicorn lacks: a deadline for the headers, and a limit on connections that keeps files free.

Its `limit_concurrency` counts idle connections but never closes one, so they can still take every file.
"""

import asyncio
import logging
import math
import resource
import time
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from weir.shim.api import Refusal, encode
from weir_protocol.keys import Key

log = logging.getLogger("weir.shim")

_HEADER_SECONDS = 60
# Files that clients cannot take. Half are for refusals, and half for the shim's own connections and imports.
_SPARE_FILES = 128
_WARN_EVERY_SECONDS = 60

_REASON = "the server has too many open connections; try again"
# In a form that OpenAI's and Anthropic's SDKs both read, since the request's path is not known yet.
_BODY = encode(
    {"type": "error", "error": {"type": "server_error", "code": "unavailable", "message": _REASON}}
)
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 1\r\n"
    b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
)


class Connections:
    """The connections of one worker. Each belongs to the key of its last request."""

    def __init__(self) -> None:
        self._files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._spare = min(_SPARE_FILES, self._files // 4)
        self._owners: dict[Connection, Key] = {}
        # By the key's name, in the order of their last requests.
        self._owned: dict[str, dict[Connection, None]] = {}
        # Those that came past the limit, oldest first. Closing one before its request has been read would
        # reset it, and its client might not get the refusal.
        self._surplus: dict[Connection, None] = {}
        self._warned_at = -math.inf

    def add(self, connection: "Connection") -> None:
        if len(self._owners) < self._files - self._spare:
            self._assign(connection, Key())
            return
        if time.monotonic() - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            log.warning(
                "new connections get 503: the limit of %d open files (ulimit -n) is near", self._files
            )
        self._surplus[connection] = None
        if len(self._surplus) > self._spare // 2:
            self._drop(next(iter(self._surplus)))

    def remove(self, connection: "Connection") -> None:
        self._surplus.pop(connection, None)
        if key := self._owners.pop(connection, None):
            del self._owned[key.name][connection]
            if not self._owned[key.name]:
                del self._owned[key.name]

    def claim(self, connection: "Connection", key: Key) -> None:
        """For each request. Past the limit, it takes the place of a key that has more than its share."""
        if connection in self._surplus and len(self._owners) >= self._files - self._spare:
            most = max(self._owned.values(), key=self._share)
            if self._share(most) <= (len(self._owned.get(key.name, ())) + 1) / key.weight:
                raise Refusal(503, _REASON, retry_after="1", connection="close")
            self._drop(next((each for each in most if each.idle), next(reversed(most))))
        # It may have closed before its request got to run.
        if not connection.transport.is_closing():
            self.remove(connection)
            self._assign(connection, key)

    def _assign(self, connection: "Connection", key: Key) -> None:
        self._owners[connection] = key
        self._owned.setdefault(key.name, {})[connection] = None

    def _share(self, owned: dict["Connection", None]) -> float:
        return len(owned) / self._owners[next(reversed(owned))].weight

    def _drop(self, connection: "Connection") -> None:
        self.remove(connection)
        connection.refuse()


class Connection(H11Protocol):
    """A request finds it as `state.connection`."""

    _deadline: asyncio.TimerHandle | None = None

    def __init__(self, app_state: dict[str, Any], **others: Any) -> None:
        self._all: Connections = app_state["connections"]
        super().__init__(app_state=app_state | {"connection": self}, **others)

    @property
    def idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def refuse(self) -> None:
        """Close it, with a 503 unless a response is under way."""
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            self.transport.abort()
            return
        if self.idle or not self.cycle.response_started:
            self.transport.write(_REFUSAL)
        self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all.add(self)
        self._await_headers(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.remove(self)
        self._await_headers(False)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        try:
            super().data_received(data)
        except h11.LocalProtocolError:
            # The bytes are not HTTP, and it is too late to answer them with a 400.
            self.transport.close()
        self._await_headers(self.idle)

    def _await_headers(self, waiting: bool) -> None:
        if waiting and not self._deadline:
            self._deadline = asyncio.get_running_loop().call_later(_HEADER_SECONDS, self.transport.close)
        elif self._deadline and not waiting:
            self._deadline.cancel()
            self._deadline = None
