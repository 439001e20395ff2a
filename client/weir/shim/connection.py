"""Bounds a request's headers in size and in time, which uvicorn's fast parser does not."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEADER_BYTES = 64 << 10
_HEADER_SECONDS = 60


class Connection(HttpToolsProtocol):
    # Bytes received since the last body chunk or the end of the last headers.
    _unparsed = 0
    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_HEADER_SECONDS, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > _HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(_HEADER_SECONDS, self.transport.close)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._timer.cancel()
        self._unparsed = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)
