"""Reads a request's body, with limits on its size, its upload time and the memory of all open bodies."""

import asyncio
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from weir_protocol.errors import WeirError
from weir_protocol.keys import Shares
from weir_protocol.limits import SMALL_BYTES, check_size

_READ_SECONDS = 60
# The large bodies of all open requests may total this many times `max_body_bytes`.
_MAX_BODIES = 64


class BufferedBytes(Shares):
    """The bytes of large bodies that this worker holds. The shim's `workers` share the limit equally."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self.workers = workers


class Upload:
    """One request's body. `release` it when the request ends."""

    def __init__(self, request: Request, buffered: BufferedBytes) -> None:
        self._headers, self._state = request.headers, request.state
        self._version = request.scope["http_version"]
        self._chunks = request.stream()
        self._buffered = buffered
        self._counted = 0

    async def read(self, max_bytes: int) -> bytes:
        """A body past the limit is refused before the rest of it is read."""
        if self._headers.get("content-encoding", "").lower() not in ("", "identity"):
            raise WeirError("is not supported: send the body uncompressed", "Content-Encoding")
        check_size(int(self._headers.get("content-length", 0)), max_bytes)
        body = bytearray()
        try:
            async with asyncio.timeout(_READ_SECONDS):
                async for chunk in self._chunks:
                    body += chunk
                    check_size(len(body), max_bytes)
                    self._count(len(body), max_bytes)
        except TimeoutError:
            raise WeirError(f"did not arrive within {_READ_SECONDS} s", "body") from None
        return bytes(body)

    async def refuse(self, response: Response, send: Send) -> None:
        """Send an error response, and read the rest of the body if the connection is about to close.

        Closing on a client that is still sending would reset the connection before it reads the error.
        """
        self.release()
        asked = self._headers.get("connection", "") + response.headers.get("connection", "")
        closing = "close" in asked.lower() or self._version == "1.0"
        await send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await send({"type": "http.response.body", "body": response.body, "more_body": closing})
        if closing:
            with suppress(TimeoutError, ClientDisconnect):
                async with asyncio.timeout(_READ_SECONDS):
                    async for _ in self._chunks:
                        pass
            await send({"type": "http.response.body"})

    def release(self) -> None:
        self._buffered.add(self._state.key, -self._counted)
        self._counted = 0

    def _count(self, size: int, max_bytes: int) -> None:
        if size > SMALL_BYTES:
            key, most = self._state.key, _MAX_BODIES * max_bytes // self._buffered.workers
            self._buffered.add(key, size - self._counted)
            self._counted = size
            if self._buffered.total > most and not self._buffered.is_owed(key, most, own=size):
                raise WeirError("too many large requests are open; try again", code="overloaded")
