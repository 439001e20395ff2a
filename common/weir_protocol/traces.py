"""What a request's trace needs to know, on its way from the shim to the process in which the request ends."""

from msgspec import Struct

from weir_protocol.errors import Code


class TraceContext(Struct, frozen=True, omit_defaults=True):
    """The caller's W3C headers, unchecked."""

    traceparent: str = ""
    tracestate: str = ""


class RequestTrace(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Times are by `time.monotonic`, which the processes of one Triton share."""

    context: TraceContext
    request_id: str
    # Its prompt is a conversation.
    chat: bool
    model: str = ""
    # The key's name.
    key: str = ""
    arrived: float
    # When the backend began on it.
    started: float | None = None
    first_token: float | None = None
    # Not the message, which may quote the request.
    error: Code | None = None
