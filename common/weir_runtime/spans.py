"""A request's spans, made when it has ended. They hold counts, codes and names, and never a user's text."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any

from msgspec.structs import asdict
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from weir_protocol.deltas import Delta, Intervention
from weir_protocol.options import Options
from weir_protocol.traces import RequestTrace, TraceContext

log = logging.getLogger("weir")

_W3C = TraceContextTextMapPropagator()
# W3C lets a longer header be dropped.
_LONGEST_HEADER = 512
# What a collector gets at the end. `weir serve` gives its children little more to exit.
_FLUSH_SECONDS = 2.0
# Below the SDK's 5 s, since a Triton that runs into its exit timeout, or is killed, lets no model flush.
_DELAY_MS = 1000
# The convention has these options under the same names.
_OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty", "seed")
# Their details are Weir's own words. Those of others may name the request's fields or tools.
_PLAIN_DETAILS = frozenset({
    *("rollback", "thinking_closed", "eos_refused", "json_closed", "call_mended", "text_hidden"),
    *("guard_stop", "resubmit", "call_invalid", "overruled"),
})  # fmt: skip


class SpanRecorder:
    """Spans wait in a bounded queue for the SDK's own thread, so a slow collector only loses some."""

    def __init__(self, exporters: Sequence[str], model: str) -> None:
        self.model = model
        # It would quote a malformed `tracestate`.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        resource = Resource.create({SERVICE_NAME: "weir"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _DELAY_MS
        for name in exporters:
            if not (found := entry_points(group="opentelemetry_traces_exporter", name=name)):
                raise ValueError(f"no exporter named {name} is installed (OTEL_TRACES_EXPORTER)")
            self._provider.add_span_processor(
                BatchSpanProcessor(found[name].load()(), schedule_delay_millis=delay)
            )
        self._tracer = self._provider.get_tracer("weir")

    def record(self, trace: RequestTrace, options: Options | None = None, ends: Sequence[Delta] = ()) -> None:
        """`ends` has each choice's last delta. A request that was refused has neither."""
        now, wall_now = time.monotonic(), time.time_ns()

        def wall(moment: float) -> int:
            return wall_now - int((now - min(max(moment, 0), now)) * 1e9)

        operation = "chat" if trace.chat else "text_completion"
        span = self._tracer.start_span(
            f"{operation} {trace.model}".strip(),
            _parent(trace.context),
            SpanKind.SERVER,
            {"gen_ai.operation.name": operation, "gen_ai.provider.name": "weir"},
            start_time=wall(trace.arrived),
        )
        if not span.is_recording():
            return
        stated = _request_attributes(trace, options) | _reply_attributes(ends)
        span.set_attributes({name: value for name, value in stated.items() if value not in (None, "", [])})
        for end in ends:
            for each in end.interventions:
                span.add_event(each.name, _event_attributes(each, end.index), wall_now)
        if trace.error:
            span.set_status(StatusCode.ERROR, trace.error)
        elif not all(end.finish_reason for end in ends):
            span.set_attribute("weir.abandoned", True)
        phases = {"queue": trace.arrived, "prefill": trace.started, "decode": trace.first_token}
        starts = {name: wall(start) for name, start in phases.items() if ends and start is not None}
        for (name, start), stop in zip(starts.items(), [*starts.values(), wall_now][1:], strict=False):
            self._tracer.start_span(name, set_span_in_context(span), start_time=start).end(stop)
        span.end(wall_now)

    def headers(self, context: TraceContext) -> dict[str, str]:
        """For a call to another server on the request's behalf. Empty if the caller's were malformed."""
        _W3C.inject(headers := dict[str, str](), _parent(context))
        return headers

    def close(self) -> None:
        # On a thread, since the SDK would wait 30 s for a collector that hangs.
        (flushing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        flushing.join(_FLUSH_SECONDS)
        if flushing.is_alive():
            log.warning("the collector did not take the last spans in %g s", _FLUSH_SECONDS)


def _parent(context: TraceContext) -> Context:
    return _W3C.extract(
        {name: text for name, text in asdict(context).items() if len(text) <= _LONGEST_HEADER}
    )


def _request_attributes(trace: RequestTrace, options: Options | None) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.request.model": trace.model,
        "weir.request.id": trace.request_id,
        "weir.key.name": trace.key,
        "error.type": trace.error,
    }
    if options:
        attributes |= {f"gen_ai.request.{name}": getattr(options, name) for name in _OPTIONS}
        attributes |= {"gen_ai.request.choice.count": options.n, "gen_ai.response.model": trace.model}
    if trace.first_token is not None:
        attributes["gen_ai.response.time_to_first_chunk"] = trace.first_token - trace.arrived
    return attributes


def _reply_attributes(ends: Sequence[Delta]) -> dict[str, Any]:
    if not (usages := [end.usage for end in ends if end.usage]):
        return {}
    return {
        "gen_ai.response.finish_reasons": [end.finish_reason for end in ends if end.finish_reason],
        "gen_ai.usage.input_tokens": usages[0].prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usages[0].cached_tokens,
        "gen_ai.usage.output_tokens": sum(usage.completion_tokens for usage in usages),
        "gen_ai.usage.reasoning.output_tokens": sum(usage.reasoning_tokens for usage in usages),
    }


def _event_attributes(intervention: Intervention, choice: int) -> dict[str, Any]:
    attributes: dict[str, Any] = {"weir.choice": choice, "weir.token": intervention.token}
    if intervention.detail and intervention.name in _PLAIN_DETAILS:
        attributes["weir.detail"] = intervention.detail
    return attributes
