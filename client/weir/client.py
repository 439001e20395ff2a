"""The blocking and the asyncio client, which differ only in how they wait."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any, Self

import grpc
import msgspec
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from weir import wire
from weir.wire import AnyOptions, EnsembleRequest, Message, Prompt
from weir_protocol.deltas import Delta
from weir_protocol.errors import WeirError
from weir_protocol.request import ModelInfo, Tokenized
from weir_protocol.tensors import CHAT

DEFAULT_ADDRESS = "127.0.0.1:8001"
_READY_SECONDS = 5


class Client:
    """A connection to Triton's gRPC port, which threads may share. Every failure is a WeirError."""

    def __init__(self, address: str = DEFAULT_ADDRESS, model: str = CHAT) -> None:
        """`model` is the name of Weir's ensemble on that Triton."""
        self._address, self._ensemble = address, wire.Ensemble(model)
        self._channel = grpc.insecure_channel(address, wire.CHANNEL_OPTIONS)
        self._stub = GRPCInferenceServiceStub(self._channel)

    def stream(
        self, prompt: Prompt, options: AnyOptions = None, *, request_id: str = ""
    ) -> Generator[Delta, None, None]:
        """The reply as it is generated. Closing the generator cancels the request."""
        return self._generate(self._ensemble.request(prompt, options, request_id, stream=True))

    def complete(self, prompt: Prompt, options: AnyOptions = None, *, request_id: str = "") -> list[Delta]:
        """The whole reply: one delta per choice, in order."""
        ensemble_request = self._ensemble.request(prompt, options, request_id, stream=False)
        return _choices(list(self._generate(ensemble_request)))

    def tokenize(self, prompt: Prompt, options: AnyOptions = None) -> Tokenized:
        """The prompt as the model would see it."""
        return msgspec.json.decode(self._query(wire.query("tokenize", prompt, options)), type=Tokenized)

    def info(self) -> ModelInfo:
        return msgspec.json.decode(self._query(wire.query("info")), type=ModelInfo)

    def ready(self) -> bool:
        try:
            for probe in wire.probes():
                self._query(probe, _READY_SECONDS)
            return bool(self._stub.ModelReady(self._ensemble.ready_request, timeout=_READY_SECONDS).ready)
        except (WeirError, grpc.RpcError):
            return False

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, ensemble_request: EnsembleRequest) -> Generator[Delta, None, None]:
        with closing(self._responses(ensemble_request.request)) as responses:
            for response in responses:
                yield from ensemble_request.read(response)
        ensemble_request.check_finished()

    def _query(self, request: Message, timeout: float | None = None) -> bytes:
        # Asked each time, since the models may have been reloaded under other names.
        try:
            self._ensemble.direct(
                request, self._stub.ModelConfig(self._ensemble.config_request, timeout=timeout)
            )
        except grpc.RpcError as error:
            self._ensemble.check_unread_config(error, self._address)
        return _answer(list(self._responses(request, timeout)))

    def _responses(self, request: Message, timeout: float | None = None) -> Generator[Message, None, None]:
        # Each request gets its own RPC, because Triton can only cancel a whole RPC.
        rpc = self._stub.ModelStreamInfer(iter([request]), timeout=timeout)
        try:
            yield from rpc
        except grpc.RpcError as error:
            raise wire.failure(error, self._address) from None
        finally:
            rpc.cancel()


class AsyncClient:
    """`Client` for asyncio. Make it inside the loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, model: str = CHAT) -> None:
        """`model` is the name of Weir's ensemble on that Triton."""
        self._address, self._ensemble = address, wire.Ensemble(model)
        self._channel = grpc.aio.insecure_channel(address, wire.CHANNEL_OPTIONS)
        self._stub = GRPCInferenceServiceStub(self._channel)
        # The open RPCs. The value is the error to raise once this client has cancelled one.
        self._rpcs: dict[Any, WeirError | None] = {}

    def stream(
        self, prompt: Prompt, options: AnyOptions = None, *, request_id: str = ""
    ) -> AsyncGenerator[Delta, None]:
        """The reply as it is generated. Closing the generator cancels the request."""
        return self._generate(self._ensemble.request(prompt, options, request_id, stream=True))

    async def complete(
        self, prompt: Prompt, options: AnyOptions = None, *, request_id: str = ""
    ) -> list[Delta]:
        """The whole reply: one delta per choice, in order."""
        ensemble_request = self._ensemble.request(prompt, options, request_id, stream=False)
        return _choices([delta async for delta in self._generate(ensemble_request)])

    async def tokenize(self, prompt: Prompt, options: AnyOptions = None) -> Tokenized:
        """The prompt as the model would see it."""
        return msgspec.json.decode(await self._query(wire.query("tokenize", prompt, options)), type=Tokenized)

    async def info(self) -> ModelInfo:
        return msgspec.json.decode(await self._query(wire.query("info")), type=ModelInfo)

    async def ready(self) -> bool:
        try:
            async with asyncio.timeout(_READY_SECONDS):
                for probe in wire.probes():
                    await self._query(probe)
                return bool((await self._stub.ModelReady(self._ensemble.ready_request)).ready)
        except (WeirError, grpc.RpcError, TimeoutError):
            return False

    async def close(self) -> None:
        self._fail_rpcs(WeirError("the client was closed", code="unavailable"))
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _generate(self, ensemble_request: EnsembleRequest) -> AsyncGenerator[Delta, None]:
        async with aclosing(self._exchange(iter([ensemble_request.request]))) as responses:
            async for response in responses:
                for delta in ensemble_request.read(response):
                    yield delta
        ensemble_request.check_finished()

    async def _query(self, request: Message) -> bytes:
        with self._tracked(self._stub.ModelConfig(self._ensemble.config_request)) as rpc:
            try:
                self._ensemble.direct(request, await rpc)
            except grpc.RpcError as error:
                self._ensemble.check_unread_config(error, self._address)
        return _answer([response async for response in self._exchange(iter([request]))])

    async def _exchange(
        self, requests: Iterator[Message] | AsyncIterator[Message]
    ) -> AsyncGenerator[Message, None]:
        with self._tracked(self._stub.ModelStreamInfer(requests)) as rpc:
            async for response in rpc:
                yield response

    @contextmanager
    def _tracked(self, rpc: Any) -> Iterator[Any]:
        self._rpcs[rpc] = None
        try:
            yield rpc
        except grpc.RpcError as error:
            raise wire.failure(error, self._address) from None
        except asyncio.CancelledError:
            # gRPC reports a cancelled RPC as if the task had been cancelled.
            task = asyncio.current_task()
            if (reason := self._rpcs[rpc]) and task and not task.cancelling():
                raise WeirError(reason.message, code=reason.code) from None
            raise
        finally:
            del self._rpcs[rpc]
            rpc.cancel()

    def _fail_rpcs(self, error: WeirError) -> None:
        for rpc in self._rpcs:
            self._rpcs[rpc] = error
            rpc.cancel()


def _choices(deltas: list[Delta]) -> list[Delta]:
    return sorted((delta for delta in deltas if delta.finish_reason), key=lambda delta: delta.index)


def _answer(responses: list[Message]) -> bytes:
    return b"".join(wire.payload_of(response) or b"" for response in responses)
