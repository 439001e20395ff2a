"""Runs the shim in this process, and drains it."""

import asyncio
import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import uvicorn
from fastapi import FastAPI

from weir.shim.connection import Connection
from weir.shim.listener import Listener
from weir.shim.triton import Triton
from weir_protocol.errors import WeirError

# Longer than a balancer keeps an idle connection, so that it never reuses one that we have closed.
_KEEP_ALIVE_SECONDS = 75
# For clients to read the error that ends their streams.
_FINAL_ERROR_SECONDS = 2


class Server(uvicorn.Server):
    """`run` takes the listening sockets. Its caller handles signals, by calling `stop`."""

    def __init__(self, app: FastAPI, drain_seconds: float) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
                ws="none",
                # Its lines go through Weir's handler, which never blocks.
                log_config=None,
                log_level="warning",
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        # A worker drains when this process is gone.
        self.parent: int | None = None
        self._drain_seconds = drain_seconds
        self._deadline = math.inf

    def stop(self, at_once: bool = False) -> None:
        self._deadline = min(self._deadline, time.monotonic() + (0 if at_once else self._drain_seconds))
        self.should_exit = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        state = self.lifespan.state
        state["on_loopback"] = all(ip_address(each.getsockname()[0]).is_loopback for each in sockets or [])
        self._triton: Triton = state["client"]
        self._watching = asyncio.create_task(self._triton.watch())
        self._listener = Listener(sockets or [], lambda: Connection(self.config, self.server_state, state))

    async def on_tick(self, counter: int) -> bool:
        if self.parent not in (None, os.getppid()):
            self.stop()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        aborting = asyncio.create_task(self._abort_at_deadline())
        await self._listener.close()
        await super().shutdown()
        aborting.cancel()
        self._watching.cancel()

    async def _abort_at_deadline(self) -> None:
        while time.monotonic() < self._deadline:
            await asyncio.sleep(0.05)
        self._triton.fail_requests(WeirError("the server is stopping", code="unavailable"))
        await asyncio.sleep(_FINAL_ERROR_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
