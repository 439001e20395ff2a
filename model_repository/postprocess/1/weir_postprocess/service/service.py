"""Routes each frame to its reply, and halts the decoder when nobody wants more."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, get_args

import msgspec

from weir_postprocess.service.backchannel import BackChannel
from weir_postprocess.service.dump import Dump
from weir_postprocess.service.request_state import RequestState
from weir_postprocess.stage import CallOutcome
from weir_protocol.carriers import NOTHING, Bundle, Entry, is_carrier
from weir_protocol.deltas import Delta, InterventionName, summarize
from weir_protocol.errors import Code, WeirError, checked
from weir_protocol.frames import Frame
from weir_protocol.guards import Guard
from weir_protocol.tensors import DELTA_ONLY, POSTPROCESS, json_tensor
from weir_runtime.logs import DROPPED_LINES, as_error, dropped_lines
from weir_runtime.metrics import Metric, TritonMetrics
from weir_runtime.responder import TritonResponder

log = logging.getLogger("weir")

_GUARDS = Metric("weir_guard_stops_total", "COUNTER", "Choices cut by a guard", "guard", get_args(Guard))
_INTERVENTIONS = Metric(
    "weir_interventions_total",
    "COUNTER",
    "What Weir did to replies",
    "intervention",
    get_args(InterventionName),
)
_CALLS = Metric(
    "weir_tool_calls_total", "COUNTER", "Tool calls sent to clients", "outcome", get_args(CallOutcome)
)
_LOG_DROPS = DROPPED_LINES._replace(values=(POSTPROCESS,))
_DUMP_DROPS = Metric("weir_dropped_dump_records_total", "COUNTER", "Records that could not be written")
_OPEN = Metric("weir_open_replies", "GAUGE", "Replies that postprocess holds")
METRICS = _GUARDS, _INTERVENTIONS, _CALLS, _LOG_DROPS, _DUMP_DROPS, _OPEN

# Seconds of silence after which a stream is forgotten. A live one has a frame each second.
FORGET = 120.0

# Tokens and their bytes in a frame. Only a made-up one has more, and it would hold up every stream.
_MOST_IN_A_FRAME = 2 << 20
# A blocking reply of more bytes than this takes too long to copy for the thread that all streams share.
_LARGE_REPLY = 4 << 20
_FRAMES = msgspec.json.Decoder(Frame)
_BUNDLES = msgspec.json.Decoder(Bundle)

T = TypeVar("T")


class PostprocessService:
    def __init__(
        self,
        channel: BackChannel,
        metrics: TritonMetrics,
        dump: Dump | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._channel, self._metrics, self._dump, self._clock = channel, metrics, dump, clock
        self._states: dict[str, RequestState] = {}
        self._large_replies = ThreadPoolExecutor(1, "weir-reply")
        # When each stream was last heard, oldest first. One without a reply is over, with frames in flight.
        self._heard: OrderedDict[str, float] = OrderedDict()

    @property
    def open_replies(self) -> int:
        return len(self._states)

    def push_metrics(self) -> None:
        self._metrics.follow(_OPEN, len(self._states))
        self._metrics.follow(_LOG_DROPS, dropped_lines(), POSTPROCESS)
        self._metrics.follow(_DUMP_DROPS, self._dump.dropped if self._dump else 0)

    def close(self) -> None:
        self._large_replies.shutdown()

    def take(self, data: bytes, parameters: str, responder: TritonResponder) -> None:
        """Answer a frame, or a carrier's bundle. `parameters` are those of the client's request, as JSON."""
        frame = None
        try:
            if is_carrier(parameters):
                bundle, cancelled = _read(_BUNDLES, data), responder.cancelled()
                entries = [e for each in bundle.entries for e in self._take_entry(each, bundle, cancelled)]
                # Even with no entries, since the shim waits for every number.
                responses = [json_tensor("delta", Bundle(bundle.number, entries))]
            else:
                frame = _read(_FRAMES, data)
                asked = msgspec.json.decode(parameters) if frame.header else {}
                state = self._state(frame, checked(asked.get(DELTA_ONLY, False), bool, DELTA_ONLY), False)
                batches = self._answer(state, frame, responder.cancelled())
                if state and batches and state.held.size > _LARGE_REPLY:
                    self._large_replies.submit(_send_large, state, batches, responder)
                    return
                responses = list(map(state.render, batches)) if state else []
            for response in responses[:-1]:
                responder.send(response)
        except Exception as fault:
            responder.fail(self._failure(frame, fault))
        else:
            responder.finish(responses[-1] if responses else None)

    def _take_entry(self, entry: Entry, bundle: Bundle, cancelled: bool) -> list[Entry]:
        """Each frame is decoded apart, so that a fault in one touches no other stream."""
        frame, answers = None, []
        try:
            if entry.data != NOTHING:
                frame = _read(_FRAMES, entry.data)
                batches = self._answer(self._state(frame, True, bundle.logged_by_shim), frame, cancelled)
                answers = [Entry(entry.stream, msgspec.Raw(msgspec.json.encode(of))) for of in batches]
        except Exception as fault:
            return [Entry(entry.stream, error=self._failure(frame, fault).written(), last=True)]
        return [*answers, Entry(entry.stream, error=entry.error, last=True)] if entry.last else answers

    def _failure(self, frame: Frame | None, fault: Exception) -> WeirError:
        error = as_error(fault, "postprocess failed")
        if frame:
            self._abandon(frame.decoder, frame.stream, error.code)
        return error

    def _state(self, frame: Frame, delta_only: bool, logged_by_shim: bool) -> RequestState | None:
        """None for a stream that is over."""
        if not self._hear(frame.stream):
            if frame.header:
                self._states[frame.stream] = RequestState(
                    frame.decoder, frame.header, delta_only, self._dump, logged_by_shim
                )
            elif not frame.failed:
                raise _lost(frame)
        return self._states.get(frame.stream)

    def _answer(self, state: RequestState | None, frame: Frame, cancelled: bool) -> list[list[Delta]]:
        """The deltas of each response."""
        if state and frame.trace:
            state.trace = frame.trace
        if state is None or frame.failed or cancelled:
            self._abandon(frame.decoder, frame.stream)
            return []
        if frame.number != state.next_number:
            raise _lost(frame)
        state.next_number += 1
        self._channel.acknowledge(frame.decoder, frame.stream, frame.number)
        return state.responses(frame, self._feed(state, frame))

    def _feed(self, state: RequestState, frame: Frame) -> list[Delta]:
        if sum(len(chunk.texts) + sum(map(len, chunk.texts)) for chunk in frame.chunks) > _MOST_IN_A_FRAME:
            raise WeirError("has more tokens than the decoder ever sends at once", "frame", "too_large")
        deltas: list[Delta] = []
        for chunk in frame.chunks:
            fresh = state.feed(chunk)
            deltas += fresh
            if fresh and fresh[-1].finish_reason:
                if not chunk.ending:
                    self._channel.halt(frame.decoder, frame.stream, chunk.choice)
                self._report(state, fresh[-1])
        if state.finished:
            del self._states[frame.stream]
        return deltas

    def _report(self, state: RequestState, last: Delta) -> None:
        request_id = state.header.request.request_id
        if last.guard:
            self._metrics.update(_GUARDS, 1, last.guard)
            log.warning("guard %s cut choice %d of request %r", last.guard, last.index, request_id)
        # Only a made-up frame has other names.
        known = [each for each in last.interventions if each.name in _INTERVENTIONS.values]
        for intervention in known:
            self._metrics.update(_INTERVENTIONS, 1, intervention.name)
        for outcome in state.call_outcomes:
            self._metrics.update(_CALLS, 1, outcome)
        if known and not state.logged_by_shim:
            log.info("request %r, choice %d: %s", request_id, last.index, summarize(known))

    def _hear(self, stream: str) -> bool:
        """Note a sign of life, and say whether it is not the first."""
        now = self._clock()
        known = self._heard.pop(stream, None) is not None
        self._heard[stream] = now
        while now - next(iter(self._heard.values())) > FORGET:
            silent, _ = self._heard.popitem(last=False)
            if state := self._states.get(silent):
                self._abandon(state.decoder, silent)
        return known

    def _abandon(self, decoder: str, stream: str, error: Code | None = None) -> None:
        self._channel.halt(decoder, stream)
        if state := self._states.pop(stream, None):
            state.abandon(error)


def _read(decoder: msgspec.json.Decoder[T], data: bytes | msgspec.Raw) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise WeirError(f"not a frame: {error}", "frame") from None


def _send_large(state: RequestState, batches: list[list[Delta]], responder: TritonResponder) -> None:
    try:
        # Not with `finish`, since an error must still be able to follow if /dev/shm has no room for it.
        while batches:
            responder.send(state.render(batches.pop(0)))
    except Exception as fault:
        responder.fail(as_error(fault, "the reply could not be sent"))
    else:
        responder.finish()


def _lost(frame: Frame) -> WeirError:
    return WeirError(f"a frame before number {frame.number} was lost", code="server_error")
