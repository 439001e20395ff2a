"""The shim's connection to Triton."""

import asyncio
from collections.abc import AsyncGenerator

from weir.client import AsyncClient
from weir.wire import EnsembleRequest, NotServing, query
from weir_protocol.deltas import Delta
from weir_protocol.errors import WeirError
from weir_protocol.tensors import LOGGED_BY_CALLER

ASK_EVERY_SECONDS = 5
SILENCE_SECONDS = 30


class Triton(AsyncClient):
    def fail_requests(self, error: WeirError) -> None:
        self._fail_rpcs(error)

    async def tokenizer_info(self) -> bytes:
        """As JSON."""
        return await self._query(query("tokenizer"))

    async def watch(self) -> None:
        """Fail open requests if the decoder hangs or its machine vanishes: neither closes the socket."""
        while True:
            await asyncio.sleep(ASK_EVERY_SECONDS)
            if self._rpcs:
                await self._check()

    async def _check(self) -> None:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                await self.info()
        except TimeoutError:
            message = f"Triton at {self._address} is not serving: no answer for {SILENCE_SECONDS} s"
            self._fail_rpcs(WeirError(message, code="unavailable"))
        except WeirError as error:
            # A draining decoder also refuses the probe, but its streams continue.
            if isinstance(error, NotServing):
                self._fail_rpcs(error)

    def _generate(self, ensemble_request: EnsembleRequest) -> AsyncGenerator[Delta, None]:
        # The shim logs each request itself, so the decoder should not.
        ensemble_request.request.parameters[LOGGED_BY_CALLER].bool_param = True
        return super()._generate(ensemble_request)
