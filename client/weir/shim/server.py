"""Runs the shim, and drains it when a signal comes."""

import asyncio
import socket
import sys
import time
from types import FrameType

import uvicorn
from fastapi import FastAPI

from weir.shim.connection import Connection
from weir.shim.triton import Triton
from weir_protocol.errors import WeirError

# Longer than a balancer keeps an idle connection, so that it never reuses one that we have closed.
_KEEP_ALIVE_SECONDS = 75
# Linux drops a client that reads nothing for this long. Closing the socket would still wait to flush it.
_UNREAD_SECONDS = 120
# For clients to read the error that ends their streams.
_FINAL_ERROR_SECONDS = 2


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI, host: str, port: int, drain_seconds: float) -> None:
        quiet = "warning"
        super().__init__(
            uvicorn.Config(
                app,
                host,
                port,
                http=Connection,
                log_level=quiet,
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self._drain_seconds = drain_seconds
        self._deadline = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain."""
        self._deadline = time.monotonic() + (0 if self.should_exit else self._drain_seconds)
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._triton: Triton = self.lifespan.state["client"]
        self._watching = asyncio.create_task(self._triton.watch())
        if sys.platform == "linux":
            for listener in (listener for server in self.servers for listener in server.sockets):
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        aborting = asyncio.create_task(self._abort_at_deadline())
        await super().shutdown(sockets)
        aborting.cancel()
        self._watching.cancel()

    async def _abort_at_deadline(self) -> None:
        while time.monotonic() < self._deadline:
            await asyncio.sleep(0.05)
        self._triton.fail_requests(WeirError("the server is stopping", code="unavailable"))
        await asyncio.sleep(_FINAL_ERROR_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
