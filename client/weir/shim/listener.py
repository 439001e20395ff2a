"""Accepts connections, and answers 503 when the process is running out of files.

An event loop's own listener would accept until none is left, and then reset each new connection.
"""

import asyncio
import logging
import resource
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec

log = logging.getLogger("weir.shim")

# Files that clients cannot take. Half are for refusals, and half for the shim's own connections and imports.
_SPARE_FILES = 128
# Closing on a client that is still sending would reset the connection before it reads the refusal.
_LINGER_SECONDS = 2
# While others wait for their refusal, idle clients must not hold them up.
_SHORT_LINGER_SECONDS = 0.25
# Connections accepted in one turn of the loop. The rest are left to other workers meanwhile.
_BATCH = 16
_RETRY_SECONDS = 0.05
_WARN_EVERY_SECONDS = 60
_BACKLOG = 4096
# Linux drops a client that reads nothing for this long. Closing the socket would still wait to flush it.
_UNREAD_SECONDS = 120
# Otherwise Linux takes megabytes for a slow client, and its generation is paused that much later.
_UNSENT_BYTES = 128 << 10

_REASON = "the server has too many open connections; try again"
# In a form that OpenAI's and Anthropic's SDKs both read, since the request's path is not known yet.
_BODY = msgspec.json.encode(
    {"type": "error", "error": {"type": "server_error", "code": "unavailable", "message": _REASON}}
)
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 1\r\n"
    b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
)


def listen(host: str, port: int) -> list[socket.socket]:
    """A socket for each of the host's addresses. The connections inherit its options."""
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    sockets = [socket.create_server(at, family=family, backlog=_BACKLOG) for family, *_, at in set(found)]
    for each in sockets:
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return sockets


class Listener:
    def __init__(self, sockets: list[socket.socket], protocol: Callable[[], asyncio.Protocol]) -> None:
        self._loop, self._sockets, self._protocol = asyncio.get_running_loop(), sockets, protocol
        self._files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._spare = min(_SPARE_FILES, self._files // 4)
        self._refusing = 0
        # Each refusal's timeout, and when it began.
        self._lingering: dict[asyncio.Timeout, float] = {}
        self._warned_at = -float("inf")
        self._tasks: set[asyncio.Task[None]] = set()
        for each in sockets:
            each.setblocking(False)
            self._resume(each)

    async def close(self) -> None:
        for each in self._sockets:
            self._loop.remove_reader(each.fileno())
            each.close()
        await asyncio.gather(*self._tasks)

    def _resume(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _pause(self, listener: socket.socket) -> None:
        """New connections wait in the kernel's backlog."""
        self._loop.remove_reader(listener.fileno())
        self._loop.call_later(_RETRY_SECONDS, self._resume, listener)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_BATCH):
            if self._refusing >= self._spare // 2:
                self._hurry_refusals()
                return self._pause(listener)
            try:
                client, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return None
            except OSError:
                return self._pause(listener)
            client.setblocking(False)
            # A new file gets the lowest free number, so all below it are taken.
            if client.fileno() < self._files - self._spare:
                self._start(self._serve(client))
            else:
                self._refusing += 1
                self._start(self._refuse(client))
        return None

    def _hurry_refusals(self) -> None:
        for timeout, began in self._lingering.items():
            if not timeout.expired():
                timeout.reschedule(began + _SHORT_LINGER_SECONDS)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, client)
        except OSError:
            client.close()

    async def _refuse(self, client: socket.socket) -> None:
        if time.monotonic() - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            log.warning(
                "new connections get 503: the limit of %d open files (ulimit -n) is near", self._files
            )
        timeout = asyncio.timeout(_LINGER_SECONDS)
        with client, suppress(OSError):
            async with timeout:
                self._lingering[timeout] = self._loop.time()
                await self._loop.sock_sendall(client, _REFUSAL)
                while await self._loop.sock_recv(client, 1 << 16):
                    # A read that finds data does not yield, and other clients must get their turn.
                    await asyncio.sleep(0)
        del self._lingering[timeout]
        self._refusing -= 1
