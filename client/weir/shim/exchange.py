"""One generation, from an HTTP request to its last byte, whichever API it speaks."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any, TypeVar

from fastapi import Request, Response
from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from weir.client import AsyncClient
from weir.shim.api import Api, ApiRequest, Job, Json, ResponseEncoder, encode, renamed, translated
from weir_protocol.deltas import Delta, Usage
from weir_protocol.errors import WeirError, checked

T = TypeVar("T")

PING_SECONDS = 5
# Triton cannot see a client that has stopped reading, so the shim gives up on it.
WRITE_SECONDS = 30
# If it reads again within this much more, it is told why its stream has ended.
_FAREWELL_SECONDS = 60

_STREAM_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}


async def generate(client: AsyncClient, api: Api, call: ApiRequest, request: Request) -> Response:
    stream = checked(call.body.get("stream", False), bool, "stream")
    job = await translated(api, call)
    deltas = _deltas(client, job, call)
    if not stream:
        return json_response(await _while_connected(request.receive, _whole(job.reply, deltas)))
    # The status line waits for the announcement, so that a refusal is still an HTTP error.
    announcement = await _while_connected(request.receive, anext(deltas))
    assert announcement.usage
    return Events(api, call, job.reply, announcement.usage, deltas)


def json_response(payload: Json, status: int = 200) -> Response:
    return Response(encode(payload), status, media_type="application/json")


async def _deltas(client: AsyncClient, job: Job, call: ApiRequest) -> AsyncGenerator[Delta, None]:
    """An announcement once every prompt is accepted, then each prompt's deltas. All run at once."""
    options = replace(job.options, announce=True)
    async with AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(aclosing(client.stream(prompt, options, request_id=call.id)))
            for prompt in job.prompts
        ]
        announcements = [await anext(stream) for stream in streams]
        yield announcements[0]
        for number, stream in enumerate(streams):
            async for delta in stream:
                delta.index += number * options.n
                if delta.finish_reason:
                    call.endings.append(delta)
                yield delta


async def _whole(reply: ResponseEncoder, deltas: AsyncGenerator[Delta, None]) -> Json:
    await anext(deltas)
    return reply.whole([delta async for delta in deltas])


async def _while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`, which is cancelled if the client leaves first."""
    working = asyncio.ensure_future(work)
    # The body has been read, so the only message left to come is the disconnect.
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.wait((working, leaving))


class Events(StreamingResponse):
    """A streamed reply. However it ends, its request to Triton ends with it."""

    def __init__(
        self,
        api: Api,
        call: ApiRequest,
        reply: ResponseEncoder,
        usage: Usage,
        deltas: AsyncGenerator[Delta, None],
    ) -> None:
        self._ping = api.ping
        self._reply = reply
        self._deltas = deltas
        # What ended the stream after its status line had gone out.
        self.error: WeirError | None = None
        self._chunks = self._events(call, reply, usage)
        super().__init__(self._chunks, headers=_STREAM_HEADERS, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._deltas):
            await _while_connected(receive, self._stream(send))

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last = b""
        try:
            async with asyncio.TaskGroup() as tasks:
                pinging = tasks.create_task(self._keep_alive(send))
                async for chunk in self._chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                pinging.cancel()
        except* TimeoutError:
            await self._deltas.aclose()
            self.error = WeirError(f"the client stopped reading for {WRITE_SECONDS} s", code="timeout")
            last = self._reply.fail(self.error)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await send({"type": "http.response.body", "body": last})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            # A full socket holds back a ping like any chunk, so the chunks need no timers, which are dear.
            async with asyncio.timeout(WRITE_SECONDS):
                await send({"type": "http.response.body", "body": self._ping, "more_body": True})

    async def _events(
        self, call: ApiRequest, reply: ResponseEncoder, usage: Usage
    ) -> AsyncGenerator[bytes, None]:
        if opening := reply.start(usage):
            yield opening
        try:
            async for delta in self._deltas:
                yield reply.feed(delta)
        except WeirError as error:
            self.error = renamed(error, call.names)
            yield reply.fail(self.error)
        else:
            yield reply.end()
