"""One generation, from an HTTP request to its last byte, whichever API it speaks."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Coroutine
from contextlib import AsyncExitStack, aclosing
from typing import Any, TypeVar

from fastapi import Request, Response
from msgspec.structs import replace
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from weir.client import AsyncClient
from weir.shim.api import Api, Call, Job, Json, Reply, encode, status_of
from weir_protocol.deltas import Delta, Usage
from weir_protocol.errors import WeirError, checked

T = TypeVar("T")

PING_SECONDS = 5
# Triton cannot see a client that has stopped reading, so the shim gives up on it.
WRITE_SECONDS = 30

log = logging.getLogger("weir.shim")


async def generate(client: AsyncClient, api: Api, call: Call, request: Request) -> Response:
    stream = checked(call.body.get("stream", False), bool, "stream")
    job = api.translate(call)
    deltas = _deltas(client, job, call.id)
    if not stream:
        return json_response(await _while_connected(request, _whole(job.reply, deltas)))
    # The status line waits for the announcement, so that a refusal is still an HTTP error.
    announcement = await _while_connected(request, anext(deltas))
    assert announcement.usage
    return _Events(api, call.id, job.reply, announcement.usage, deltas)


def json_response(payload: Json, status: int = 200) -> Response:
    return Response(encode(payload), status, media_type="application/json")


def reported(error: WeirError, api: Api, request_id: str) -> WeirError:
    """The error in the API's own terms. One that is not the client's fault is logged."""
    if error.param:
        error.param = api.names.get(re.split(r"[.\[]", error.param)[0], error.param)
    if status_of(error) >= 500:
        log.error("request %r failed: %r", request_id, str(error))
    return error


async def _deltas(client: AsyncClient, job: Job, request_id: str) -> AsyncGenerator[Delta, None]:
    """An announcement once every prompt is accepted, then each prompt's deltas. All run at once."""
    options = replace(job.options, announce=True)
    async with AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(aclosing(client.stream(prompt, options, request_id=request_id)))
            for prompt in job.prompts
        ]
        announcements = [await anext(stream) for stream in streams]
        yield announcements[0]
        for number, stream in enumerate(streams):
            async for delta in stream:
                delta.index += number * options.n
                yield delta


async def _whole(reply: Reply, deltas: AsyncGenerator[Delta, None]) -> Json:
    await anext(deltas)
    return reply.whole([delta async for delta in deltas])


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`, which is cancelled if the client leaves first."""
    working = asyncio.ensure_future(work)
    # The body has been read, so the only message left to come is the disconnect.
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


class _Events(EventSourceResponse):
    """A streamed reply. However it ends, its request to Triton ends with it."""

    def __init__(
        self, api: Api, request_id: str, reply: Reply, usage: Usage, deltas: AsyncGenerator[Delta, None]
    ) -> None:
        self._request_id = request_id
        self._deltas = deltas
        super().__init__(
            self._events(api, reply, usage),
            ping=PING_SECONDS,
            ping_message_factory=lambda: api.ping,  # type: ignore[arg-type, return-value]
            send_timeout=WRITE_SECONDS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._deltas):
            try:
                await super().__call__(scope, receive, send)
            except* SendTimeoutError:
                log.warning("request %r: the client stopped reading", self._request_id)

    async def _events(self, api: Api, reply: Reply, usage: Usage) -> AsyncGenerator[bytes, None]:
        if opening := reply.start(usage):
            yield opening
        try:
            async for delta in self._deltas:
                yield reply.feed(delta)
        except WeirError as error:
            yield reply.fail(reported(error, api, self._request_id))
        else:
            yield reply.end()
