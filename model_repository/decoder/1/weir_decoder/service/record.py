"""What an operator learns of one request: its times, its outcome and its line in the log."""

import logging
import time
from typing import TYPE_CHECKING

from weir_decoder.service.inputs import Call
from weir_decoder.service.metrics import BETWEEN_TOKENS, FIRST_TOKEN, QUEUE_TIME, REQUESTS, Meter
from weir_protocol.errors import WeirError
from weir_protocol.frames import Frame

if TYPE_CHECKING:
    from weir_decoder.engine.sequence import Sequence

log = logging.getLogger("weir.decoder")


class Record:
    def __init__(self, call: Call, meter: Meter) -> None:
        self.arrived = time.monotonic()
        self._id = call.label
        self._quiet = call.logged_by_caller
        self._meter = meter
        self._sequences: list[Sequence] = []
        self._last_token: float | None = None
        self._tokens = 0
        self._causes: list[str] = []
        meter.open_requests.add(self)

    def follow(self, sequences: "list[Sequence]") -> None:
        self._sequences = sequences

    def see(self, frame: Frame, now: float) -> None:
        self._causes += [piece.ending.cause for piece in frame.pieces if piece.ending]
        counts = [len(piece.ids) for piece in frame.pieces]
        if not any(counts):
            return
        self._tokens += sum(counts)
        if self._last_token is None:
            started = min(each.admitted_at for each in self._sequences)
            self._meter.note(QUEUE_TIME, started - self.arrived)
            self._meter.note(FIRST_TOKEN, now - self.arrived)
        else:
            self._meter.note(BETWEEN_TOKENS, (now - self._last_token) / max(counts))
        self._last_token = now

    def end(self, error: WeirError | None) -> None:
        """A refusal's message may quote the request, so the log has only its code."""
        whole = len(self._causes) == len(self._sequences)
        outcome: str = error.code if error else "finished" if whole else "halted"
        self._meter.open_requests.discard(self)
        self._meter.note(REQUESTS, 1, outcome)
        if self._quiet:
            return
        if self._causes:
            outcome += f" ({', '.join(sorted(set(self._causes)))})"
        for first in self._sequences[:1]:
            outcome += f", {first.prompt_length} tokens in ({first.cached_tokens} cached), {self._tokens} out"
        log.info("request %r: %s, %.2f s", self._id, outcome, time.monotonic() - self.arrived)
