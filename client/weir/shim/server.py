"""Runs the shim on uvicorn, and drains it."""

import asyncio
import logging
import math
import multiprocessing
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import uvicorn
from starlette.types import ASGIApp

from weir.shim.connection import Connection, Connections
from weir_protocol.errors import WeirError

_HEADER_BYTES = 64 << 10
_BACKLOG = 4096
# Longer than a balancer keeps an idle connection, so that it never reuses one that we have closed.
_KEEP_ALIVE_SECONDS = 75
# For clients to read the error that ends their streams.
_FINAL_ERROR_SECONDS = 2
# Linux drops a client that reads nothing for this long. Closing the socket would still wait to flush it.
_UNREAD_SECONDS = 120
# Otherwise Linux takes megabytes for a slow client, and its generation is paused that much later.
_UNSENT_BYTES = 128 << 10
# Linux's number for it. A Python that was built against old headers, as conda-forge's is, lacks the name.
_TCP_NOTSENT_LOWAT = 25


def listen(host: str, port: int) -> list[socket.socket]:
    """A socket for each of the host's addresses. The connections inherit its options."""
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    sockets = [socket.create_server(at, family=family, backlog=_BACKLOG) for family, *_, at in set(found)]
    if sys.platform == "linux":
        for each in sockets:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
            each.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return sockets


class Server(uvicorn.Server):
    """`run` takes the listening sockets. Its caller handles signals, by calling `stop`."""

    def __init__(self, app: ASGIApp, drain_seconds: float, poll: Callable[[], None] = lambda: None) -> None:
        """Each of the shim's processes calls `poll` several times a second."""
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="on",
            proxy_headers=False,
            # Its lines go through Weir's handler, which never blocks.
            log_config=None,
            # Its warnings are of what clients do, such as offering HTTP/2, and would come with each request.
            log_level=logging.ERROR,
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            h11_max_incomplete_event_size=_HEADER_BYTES,
        )
        super().__init__(config)
        self.poll, self._drain_seconds = poll, drain_seconds
        # When the drain ends. Forked workers share it, so that all stop together.
        self._deadline = multiprocessing.RawValue("d", math.inf)

    @property
    def stopping(self) -> bool:
        return bool(self._deadline.value < math.inf)

    def stop(self, at_once: bool = False) -> None:
        deadline = time.monotonic() + (0 if at_once else self._drain_seconds)
        self._deadline.value = min(self._deadline.value, deadline)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        on_loopback = all(ip_address(each.getsockname()[0]).is_loopback for each in sockets or [])
        self.lifespan.state.update(connections=Connections(), on_loopback=on_loopback)
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        self.poll()
        if (parent := multiprocessing.parent_process()) and not parent.is_alive():
            self.stop()
        return await super().on_tick(counter) or self.stopping

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        aborting = asyncio.create_task(self._abort_at_deadline())
        await super().shutdown(sockets)
        aborting.cancel()

    async def _abort_at_deadline(self) -> None:
        """uvicorn's own timeout would cancel the streams, and give their clients no error."""
        while time.monotonic() < self._deadline.value:
            await asyncio.sleep(0.05)
        self.lifespan.state["client"].fail_requests(WeirError("the server is stopping", code="unavailable"))
        await asyncio.sleep(_FINAL_ERROR_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
