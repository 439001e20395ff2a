"""Routes each frame to its reply, and halts the decoder when nobody wants more."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import get_args

import msgspec

from weir_postprocess.service.backchannel import BackChannel
from weir_postprocess.service.dump import Dump
from weir_postprocess.service.request_state import RequestState
from weir_postprocess.stage import CallOutcome
from weir_protocol.deltas import Delta, InterventionName, summarize
from weir_protocol.errors import WeirError, checked
from weir_protocol.frames import Frame
from weir_protocol.guards import Guard
from weir_protocol.tensors import DELTA_ONLY, Tensors
from weir_runtime.logs import describe
from weir_runtime.responder import Responder

log = logging.getLogger("weir")

GUARDS: tuple[str, ...] = get_args(Guard)
INTERVENTIONS: tuple[str, ...] = get_args(InterventionName)
CALL_OUTCOMES: tuple[str, ...] = get_args(CallOutcome)
# Seconds of silence after which a stream is forgotten. A live one has a frame each second.
FORGET = 120.0

# Tokens and their bytes in a frame. Only a made-up one has more, and it would hold up every stream.
_MOST_IN_A_FRAME = 2 << 20
_FRAMES = msgspec.json.Decoder(Frame)


class PostprocessService:
    def __init__(
        self,
        channel: BackChannel,
        count: Callable[[str, str], None],
        dump: Dump | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`count` adds one to a counter: `guard`, `intervention` or `outcome`, with its label."""
        self._channel = channel
        self._count = count
        self._dump = dump
        self._clock = clock
        self._states: dict[str, RequestState] = {}
        # When each stream was last heard, oldest first. One without a reply is over, with frames in flight.
        self._heard: OrderedDict[str, float] = OrderedDict()

    @property
    def open_replies(self) -> int:
        return len(self._states)

    def take(
        self, data: bytes, parameters: Callable[[], str], responder: Responder, logged_by_shim: bool = False
    ) -> None:
        """Answer one frame. `parameters` gives the client's request parameters, as JSON."""
        try:
            frame = _FRAMES.decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            responder.fail(WeirError(f"not a frame: {error}", "frame"))
            return
        try:
            responses = self._answer(frame, parameters, responder, logged_by_shim)
            for response in responses[:-1]:
                responder.send(response)
        except WeirError as error:
            self._abandon(frame.decoder, frame.stream)
            responder.fail(error)
        except Exception as error:
            log.exception("postprocess failed")
            self._abandon(frame.decoder, frame.stream)
            responder.fail(WeirError(f"postprocess failed: {describe(error)}", code="server_error"))
        else:
            responder.finish(responses[-1] if responses else None)

    def _answer(
        self, frame: Frame, parameters: Callable[[], str], responder: Responder, logged_by_shim: bool
    ) -> list[Tensors]:
        known = self._hear(frame.stream)
        if frame.header and not known:
            given = msgspec.json.decode(parameters())
            delta_only = checked(given.get(DELTA_ONLY, False), bool, DELTA_ONLY)
            self._states[frame.stream] = RequestState(
                frame.decoder, frame.header, delta_only, self._dump, logged_by_shim
            )
        state = self._states.get(frame.stream)
        if (known and state is None) or frame.failed or responder.cancelled():
            self._abandon(frame.decoder, frame.stream)
            return []
        if state is None or frame.number != state.next_number:
            raise WeirError(f"a frame before number {frame.number} was lost", code="server_error")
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
            self._count("guard", last.guard)
            log.warning("guard %s cut choice %d of request %r", last.guard, last.index, request_id)
        # Only a made-up frame has other names.
        known = [each for each in last.interventions if each.name in INTERVENTIONS]
        for intervention in known:
            self._count("intervention", intervention.name)
        for outcome in state.call_outcomes:
            self._count("outcome", outcome)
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

    def _abandon(self, decoder: str, stream: str) -> None:
        self._channel.halt(decoder, stream)
        if state := self._states.pop(stream, None):
            state.abandon()
