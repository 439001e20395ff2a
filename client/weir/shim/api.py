"""What an API must provide to be served, and the helpers that all of them use."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import msgspec

from weir.wire import Prompt
from weir_protocol.deltas import Delta, Usage
from weir_protocol.errors import WeirError, checked
from weir_protocol.options import Options

Json: TypeAlias = dict[str, Any]

encode = msgspec.json.Encoder().encode


class Call(NamedTuple):
    """An HTTP request for a model that is served. Its body's null fields are gone."""

    body: Json
    model: str
    id: str


class Reply(Protocol):
    """One reply's wire format: server-sent events, or the same deltas as a whole."""

    def start(self, usage: Usage) -> bytes: ...
    def feed(self, delta: Delta) -> bytes: ...
    def end(self) -> bytes: ...
    def fail(self, error: WeirError) -> bytes: ...
    def whole(self, deltas: list[Delta]) -> Json: ...


class Job(NamedTuple):
    prompts: list[Prompt]
    options: Options
    reply: Reply


class Api(NamedTuple):
    translate: Callable[[Call], Job]
    error_body: Callable[[WeirError], Json]
    # This API's own names for the fields that the decoder may blame.
    names: Mapping[str, str] = {}
    ping: bytes = b": ping\n\n"


class NotFound(WeirError):
    """An unknown model or route."""


def status_of(error: WeirError) -> int:
    if isinstance(error, NotFound):
        return 404
    return {"unavailable": 503, "server_error": 500}.get(error.code, 400)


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
        if body.get(field, False) not in (False, "", []):
            raise WeirError(f"is not supported: {reason}", field)


def data(payload: Json) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def event(payload: Json) -> bytes:
    """An event that is named after its payload's type."""
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), encode(payload))
