"""Which engine computes a choice, and what happens when that one fails."""

import asyncio
import logging
import time

from weir_decoder.backends.remote.api import Busy, EngineFault, Unreachable
from weir_decoder.backends.remote.engine import Engine
from weir_decoder.backends.remote.placement import Placement
from weir_decoder.generation import Generation
from weir_protocol.errors import WeirError

log = logging.getLogger("weir")

# A choice that engines fail this often, with no token between, may be what makes them fail.
_MOST_FAULTS = 3
_RETRY_SECONDS = 0.25


class Route:
    """A choice stays on one engine, since that has its tokens cached, until the engine fails it."""

    def __init__(self, choice: Generation, engines: list[Engine], placement: Placement, wait: float) -> None:
        self._choice, self._engines, self._placement, self._wait = choice, engines, placement, wait
        self._engine: Engine | None = None
        # The rest describe the time since the choice's last token.
        self._faults = 0
        self._tried: set[Engine] = set()
        self._deadline: float | None = None
        self._problem = ""

    async def engine(self) -> Engine:
        """Waits for one that is up, until the deadline."""
        while not (self._engine and self._engine.up):
            self.release()
            if untried := [engine for engine in self._engines if engine.up and engine not in self._tried]:
                choice, alone = self._choice, len(self._engines) == 1
                self._engine = (
                    untried[0] if alone else self._placement.choose(untried, choice.prompt, choice.salt)
                )
                self._engine.load += 1
            else:
                await self._back_off()
        return self._engine

    def progressed(self) -> None:
        if self._tried or self._faults or self._deadline:
            self._faults, self._tried, self._deadline = 0, set(), None

    async def failed(self, engine: Engine, fault: EngineFault) -> None:
        """Raises if the choice is not to be tried again."""
        self.release()
        self._tried.add(engine)
        self._problem = str(fault)
        if isinstance(fault, Busy):
            # Whoever limits an engine's queue wants new requests turned away, and those under way finished.
            if not self._choice.draws and all(each in self._tried for each in self._engines if each.up):
                raise WeirError(f"the engine is busy: {fault}", code="overloaded")
            return
        await engine.check()
        if not isinstance(fault, Unreachable):
            self._faults += 1
            if engine.up:
                log.warning("the engine at %s failed a request, and is still up", engine.url)
        if self._faults >= _MOST_FAULTS:
            raise WeirError(f"the engine failed {self._faults} times in a row: {fault}", code="server_error")

    def release(self) -> None:
        if self._engine:
            self._engine.load -= 1
            self._engine = None

    async def _back_off(self) -> None:
        self._deadline = self._deadline or time.monotonic() + self._wait
        if time.monotonic() >= self._deadline:
            problem = next((engine.problem for engine in self._engines if not engine.up), self._problem)
            waited = f"{self._wait:g} s (engine_wait_s)"
            raise WeirError(f"no engine could go on within {waited}: {problem}", code="unavailable")
        await asyncio.sleep(_RETRY_SECONDS)
        self._tried.clear()
