"""The shim's connection to Triton."""

import asyncio
from collections.abc import AsyncGenerator

from weir.client import AsyncClient
from weir.wire import EnsembleRequest, NotServing
from weir_protocol.deltas import Delta
from weir_protocol.errors import WeirError
from weir_protocol.tensors import LOGGED_BY_CALLER

ASK_EVERY_SECONDS = 5
SILENCE_SECONDS = 30


class Triton(AsyncClient):
    def fail_requests(self, error: WeirError) -> None:
        self._fail_calls(error)

    async def watch(self) -> None:
        """Fails the requests of a decoder that froze, or whose machine vanished. Neither closes a socket."""
        while True:
            await asyncio.sleep(ASK_EVERY_SECONDS)
            if self._calls:
                await self._check()

    async def _check(self) -> None:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                await self.info()
        except TimeoutError:
            message = f"Triton at {self._address} is not serving: no answer for {SILENCE_SECONDS} s"
            self._fail_calls(WeirError(message, code="unavailable"))
        except WeirError as error:
            # A decoder that drains refuses too, and yet its streams run on.
            if isinstance(error, NotServing):
                self._fail_calls(error)

    def _generate(self, generation: EnsembleRequest) -> AsyncGenerator[Delta, None]:
        # The shim writes each request's line of the log, so the decoder writes none.
        generation.request.parameters[LOGGED_BY_CALLER].bool_param = True
        return super()._generate(generation)
