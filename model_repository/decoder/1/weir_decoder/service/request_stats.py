"""What an operator learns of one request: its times, its outcome, its trace and its line in the log."""

import logging
import math
import time
from collections.abc import Callable

from msgspec.structs import replace

from weir_decoder.generation import Generation
from weir_decoder.service.inputs import RawRequest
from weir_decoder.service.metrics import BETWEEN_TOKENS, FIRST_TOKEN, QUEUE_TIME, REQUESTS, MetricsReporter
from weir_decoder.service.quotas import Ticket
from weir_protocol.errors import Abandoned, WeirError
from weir_protocol.frames import Frame
from weir_protocol.traces import RequestTrace
from weir_runtime import traces

log = logging.getLogger("weir.decoder")


class RequestStats:
    def __init__(self, request: RawRequest, metrics: MetricsReporter, ticket: Ticket) -> None:
        self.on_end: Callable[[], None] = lambda: None
        self.arrived = time.monotonic()
        self._id, self._key, self._ticket = request.label, request.key, ticket
        self._quiet = request.logged_by_shim
        self._metrics = metrics
        # When the backend began on the first of its choices.
        self.started_at = math.inf
        self._choices = 0
        self._prompt_tokens = 0
        # Those of the first choice, once it has a chunk.
        self._cached_tokens: int | None = None
        self._last_token: float | None = None
        self._tokens = 0
        self._causes: list[str] = []
        self._trace = _begin_trace(request, self.arrived)
        # What postprocess has been told of it. With that, it makes the spans.
        self._sent_trace: RequestTrace | None = None
        self._direct = request.direct
        metrics.open_requests.add(self)

    def start(self, choices: list[Generation], prompt_tokens: int) -> None:
        """Raises if its key has run out of tokens meanwhile."""
        self._ticket.start(choices, prompt_tokens)
        self._choices, self._prompt_tokens = len(choices), prompt_tokens
        if self._trace and traces.recorder:
            headers = traces.recorder.headers(self._trace.context)
            for choice in choices:
                choice.trace_headers = headers

    def see(self, frame: Frame, now: float) -> None:
        self._ticket.charge()
        self._causes += [chunk.ending.cause for chunk in frame.chunks if chunk.ending]
        for chunk in frame.chunks:
            if not chunk.choice:
                self._cached_tokens = (self._cached_tokens or 0) + chunk.cached_tokens
        counts = [len(chunk.ids) for chunk in frame.chunks]
        if not any(counts):
            return
        self._tokens += sum(counts)
        if self._last_token is None:
            self._metrics.note(QUEUE_TIME, self.started_at - self.arrived)
            self._metrics.note(FIRST_TOKEN, now - self.arrived)
            if self._trace:
                self._trace = replace(self._trace, first_token=now)
        else:
            self._metrics.note(BETWEEN_TOKENS, (now - self._last_token) / max(counts))
        self._last_token = now

    def add_trace(self, frame: Frame, error: WeirError | None) -> None:
        """Only if postprocess does not have all of it yet."""
        if self._trace and not self._direct and (trace := self._traced(error)) != self._sent_trace:
            frame.trace = self._sent_trace = trace

    def end(self, error: WeirError | None) -> None:
        """A refusal's message may quote the request, so the log has only its code."""
        self.on_end()
        whole = len(self._causes) == self._choices
        outcome: str = error.code if error else "finished" if whole else "halted"
        outcome = "halted" if isinstance(error, Abandoned) else outcome
        self._metrics.open_requests.discard(self)
        self._metrics.note(REQUESTS, 1, outcome)
        self._ticket.end(outcome)
        if self._trace and not self._sent_trace and traces.recorder:
            traces.recorder.record(self._traced(error))
        if self._quiet:
            return
        if self._causes:
            outcome += f" ({', '.join(sorted(set(self._causes)))})"
        if self._choices:
            cached = "" if self._cached_tokens is None else f" ({self._cached_tokens} cached)"
            outcome += f", {self._prompt_tokens} tokens in{cached}, {self._tokens} out"
        log.info(
            "request %r: %s, %.2f s%s", self._id, outcome, time.monotonic() - self.arrived, self._key.for_log
        )

    def _traced(self, error: WeirError | None) -> RequestTrace:
        assert self._trace
        return replace(
            self._trace,
            started=self.started_at if self.started_at < math.inf else None,
            error=error.code if error and not isinstance(error, Abandoned) else None,
        )


def _begin_trace(request: RawRequest, arrived: float) -> RequestTrace | None:
    if not traces.recorder:
        return None
    return RequestTrace(
        context=request.trace_context,
        request_id=request.label,
        chat="messages" in request.inputs,
        model=traces.recorder.model,
        key=request.key.name,
        arrived=arrived,
    )
