"""What uvicorn's fast parser lacks: bounds on the headers, offers of another protocol, and HTTP/1.0."""

import asyncio
import sys
from functools import partial
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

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
        self._unset_keepalive_if_required()
        while data:
            data = self._parse(data)
        if self._unparsed > _HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {_HEADER_BYTES:,} bytes.")

    def _parse(self, data: bytes) -> bytes:
        """Returns what is still to be parsed."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            if head := self._head_without_upgrade():
                self.parser = httptools.HttpRequestParser(self)
                return head + data[offer.args[0] :]
            self.send_400_response("This server is no proxy.")
        except httptools.HttpParserError:
            self.logger.warning("Invalid HTTP request received.")
            self.send_400_response("Invalid HTTP request received.")
        return b""

    def _head_without_upgrade(self) -> bytes | None:
        """A server may ignore an offer such as HTTP/2, but the parser takes the body for the new protocol."""
        lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        if len(lines) == len(self.headers):
            return None
        start = b"%b %b HTTP/%b" % (
            self.parser.get_method(),
            self.url,
            self.parser.get_http_version().encode(),
        )
        return b"\r\n".join([start, *lines, b"", b""])

    def on_message_begin(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(_HEADER_SECONDS, self.transport.close)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._timer.cancel()
        self._unparsed = 0
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        if self.scope["http_version"] == "1.0":
            self.cycle.waiting_for_100_continue = False
            self.cycle.send = partial(_send_unchunked, self.cycle)  # type: ignore[method-assign]

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)


async def _send_unchunked(cycle: RequestResponseCycle, message: Any) -> None:
    """HTTP/1.0 has no chunks: a stream ends where its connection does."""
    if message["type"] == "http.response.start":
        cycle.chunked_encoding, cycle.expected_content_length = False, sys.maxsize
    elif not message.get("more_body"):
        cycle.expected_content_length = len(message.get("body", b""))
    await RequestResponseCycle.send(cycle, message)
