"""One remote engine, and whether it is up."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from weir_decoder.backends.remote.api import EngineApi, EngineFault, Unreachable
from weir_decoder.backends.remote.model_card import ModelCard
from weir_protocol.errors import WeirError

log = logging.getLogger("weir")

# Both in seconds. A machine that freezes or vanishes closes no connection, so only its silence shows it.
CHECK_EVERY = 2.0
SILENCE = 10.0


class Engine:
    """`changed` is called when it goes down or comes up."""

    def __init__(self, url: str, api: EngineApi, card: ModelCard, changed: Callable[[], None]) -> None:
        self.url, self.api = url, api
        # Any thread may read these two. `problem` says why it is down.
        self.up = False
        self.problem = ""
        # The engine's name for the model, and its context.
        self.model = ""
        self.context = 0
        # The choices that it is computing.
        self.load = 0
        # When it last sent a token or passed a check.
        self.heard_at = time.monotonic()
        self._card, self._changed = card, changed
        self._needed_context = 0
        self._requests: set[asyncio.Timeout] = set()
        self._checking: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        """Raises `EngineFault` if it does not answer as an engine, and `WeirError` for another model."""
        try:
            async with asyncio.timeout(SILENCE):
                model = await self._card.find_on(self.api)
                await self.api.check_health()
        except TimeoutError:
            raise Unreachable(f"it gave no answer in {SILENCE:g} s") from None
        if model.context < self._needed_context:
            raise WeirError(f"its context is {model.context}, and Weir's is {self._needed_context}")
        self.model, self.context = model.name, model.context
        self.heard_at = time.monotonic()
        self.set_problem("")

    async def watch(self, context: int) -> None:
        """Runs until it is cancelled. An engine that comes back must have this much context."""
        self._needed_context = context
        while True:
            await asyncio.sleep(CHECK_EVERY)
            if not (self.up and await self._healthy()):
                await self.check()

    async def check(self) -> None:
        """Brings `up` up to date. All the streams that an engine has just dropped share one check."""
        if not self._checking or self._checking.done():
            self._checking = asyncio.create_task(self._check())
        await asyncio.shield(self._checking)

    @asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        """The block gets an `EngineFault` if the engine goes down and falls silent."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._requests.add(timeout)
                try:
                    yield
                finally:
                    self._requests.discard(timeout)
        except TimeoutError:
            raise EngineFault("it stopped answering") from None

    def set_problem(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("the engine at %s is %s", self.url, f"down: {problem}" if problem else "up")
        self.up, self.problem = not problem, problem
        self._changed()

    async def _healthy(self) -> bool:
        try:
            async with asyncio.timeout(CHECK_EVERY):
                await self.api.check_health()
        except (EngineFault, WeirError, TimeoutError):
            return False
        self.heard_at = time.monotonic()
        return True

    async def _check(self) -> None:
        try:
            await self.connect()
        except (EngineFault, WeirError) as error:
            self.set_problem(error.message if isinstance(error, WeirError) else str(error))
            # An engine that is shutting down, or is too busy for a check, may still be sending tokens.
            if time.monotonic() - self.heard_at >= SILENCE:
                while self._requests:
                    self._requests.pop().reschedule(0)
