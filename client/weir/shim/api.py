"""What an API must provide to be served, and the helpers that all of them use."""

import asyncio
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import msgspec

from weir.wire import Prompt
from weir_protocol.deltas import Delta, Usage
from weir_protocol.errors import WeirError, checked
from weir_protocol.limits import SMALL_BYTES, check_options
from weir_protocol.options import Options
from weir_protocol.settings.limits import LimitSettings

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]

encode = msgspec.json.Encoder().encode
# Each more would take another share of the GIL from the event loop.
_READER = ThreadPoolExecutor(1, "weir-read")


class ApiRequest(NamedTuple):
    """An HTTP request for a model that is served. Its body's null fields are gone."""

    body: Json
    model: str
    id: str
    # What the client called the fields that an error may blame. The translation fills it in.
    names: dict[str, str]
    # Each choice's last delta, for the log.
    endings: list[Delta]
    # The body's, in bytes.
    size: int = 0
    limits: LimitSettings = LimitSettings()


class ResponseEncoder(Protocol):
    """One reply's wire format: server-sent events, or the same deltas as a whole."""

    def start(self, usage: Usage) -> bytes: ...
    def feed(self, delta: Delta) -> bytes: ...
    def end(self) -> bytes: ...
    def fail(self, error: WeirError) -> bytes: ...
    def whole(self, deltas: list[Delta]) -> Json: ...


class Job(NamedTuple):
    prompts: list[Prompt]
    options: Options
    reply: ResponseEncoder


class Api(NamedTuple):
    translate: Callable[[ApiRequest], Job]
    error_body: Callable[[WeirError], Json]
    ping: bytes = b": ping\n\n"


class NotFound(WeirError):
    """An unknown model or route."""


class WrongMethod(WeirError):
    """A route that exists, asked with a method that it does not take."""


class Unauthorized(WeirError):
    """A missing or wrong API key."""


_STATUS_BY_TYPE: dict[type[WeirError], int] = {Unauthorized: 401, NotFound: 404, WrongMethod: 405}
_STATUS_BY_CODE = {
    "too_large": 413,
    "overloaded": 429,
    "server_error": 500,
    "unavailable": 503,
    "timeout": 504,
}


async def off_loop_if_large(size: int, work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_READER.submit(work)) if size > SMALL_BYTES else work()


async def translated(api: Api, call: ApiRequest) -> Job:
    def translate() -> Job:
        job = api.translate(call)
        # The decoder would refuse it too, but only after its turn for a worker.
        check_options(job.options, call.limits)
        return job

    return await off_loop_if_large(call.size, translate)


def status_of(error: WeirError) -> int:
    return _STATUS_BY_TYPE.get(type(error)) or _STATUS_BY_CODE.get(error.code, 400)


def renamed(error: WeirError, names: Mapping[str, str]) -> WeirError:
    """The error with its field as the client wrote it. The longest known start of the path is replaced."""
    path = error.param or ""
    for step in reversed(list(re.finditer(r"[.\[]|$", path))):
        if name := names.get(path[: step.start()]):
            error.param = name + path[step.start() :]
            break
    return error


def required(body: Json, field: str) -> object:
    if field not in body:
        raise WeirError("is required", field)
    return body[field]


def objects(value: object, field: str) -> list[Json]:
    """A list of JSON objects, without their null fields."""
    return [without_nulls(item) for item in checked(value, list[Json], field)]


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def refuse(body: Json, reasons: Mapping[str, str]) -> None:
    """Refuse the first of these fields that asks for anything."""
    for field, reason in reasons.items():
        if (value := body.get(field, False)) is not False and value not in ("", []):
            raise WeirError(f"is not supported: {reason}", field)


def data(payload: Json) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def event(payload: Json) -> bytes:
    """An event that is named after its payload's type."""
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), encode(payload))
