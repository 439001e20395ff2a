"""The shim's part in a trace. Once a request has gone to Triton, its models make the spans."""

from starlette.requests import Request

from weir_protocol.errors import WeirError
from weir_protocol.traces import RequestTrace, TraceContext
from weir_runtime import traces


def trace_context(request: Request) -> TraceContext | None:
    """Several headers of one name count as one list, which for `traceparent` is malformed."""
    if "traceparent" not in request.headers:
        return None
    return TraceContext(*(",".join(request.headers.getlist(name)) for name in TraceContext.__struct_fields__))


def trace_refusal(request: Request, chat: bool, arrived: float, error: WeirError) -> None:
    if traces.recorder:
        trace = RequestTrace(
            context=trace_context(request) or TraceContext(),
            request_id=request.state.id,
            chat=chat,
            key=request.state.key.name,
            arrived=arrived,
            error=error.code,
        )
        traces.recorder.record(trace)
