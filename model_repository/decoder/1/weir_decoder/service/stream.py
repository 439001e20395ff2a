"""One request's pieces between the engine and its next frame."""

import math
from collections import deque
from typing import TYPE_CHECKING

from weir_decoder.service.record import Record
from weir_protocol.errors import WeirError
from weir_protocol.frames import Frame, Piece
from weir_protocol.tensors import Responder

if TYPE_CHECKING:
    from weir_decoder.engine.sequence import Sequence


class Stream:
    """Starts after frame 0, the opening, has gone out."""

    def __init__(
        self,
        name: str,
        sequences: "list[Sequence]",
        responder: Responder,
        record: Record,
        acknowledged: bool,
        now: float,
    ) -> None:
        self.name = name
        self.responder = responder
        self.record = record
        # False for a direct caller, who has no postprocess behind it.
        self.acknowledged = acknowledged
        self.error: WeirError | None = None
        self.sent_at = now
        self.due = math.inf
        self.paused = False
        self._open = {sequence.choice: sequence for sequence in sequences}
        self._pieces: dict[int, Piece] = {}
        self._started = False
        self._number = 0
        # The number and time of each frame that postprocess has yet to see.
        self._unseen: deque[tuple[int, float]] = deque()

    @property
    def ended(self) -> bool:
        return not self._open

    @property
    def urgent(self) -> bool:
        """The first token and the end wait for nothing."""
        return self.ended or not self._started

    def add(self, piece: Piece) -> None:
        if piece.choice not in self._open:
            return
        if piece.ending:
            del self._open[piece.choice]
        held = self._pieces.setdefault(piece.choice, piece)
        if held is not piece:
            held.ids += piece.ids
            held.texts += piece.texts
            held.ending = piece.ending
            if piece.logprobs:
                held.logprobs = [*(held.logprobs or ()), *piece.logprobs]

    def halt(self, choice: int | None = None) -> None:
        """Stop one choice, or all. Nobody waits for the rest of their tokens."""
        for index in list(self._open) if choice is None else [choice]:
            self._pieces.pop(index, None)
            if sequence := self._open.pop(index, None):
                sequence.halted, sequence.paused = True, False

    def fail(self, error: WeirError) -> None:
        self.error = self.error or error
        self.halt()

    def pause(self, paused: bool) -> None:
        self.paused = paused
        for sequence in self._open.values():
            sequence.paused = paused

    def acknowledge(self, number: int) -> None:
        while self._unseen and self._unseen[0][0] <= number:
            self._unseen.popleft()

    def lag(self, now: float) -> float:
        """For how long the oldest unseen frame has been under way."""
        return now - self._unseen[0][1] if self._unseen else 0.0

    def next_frame(self, now: float) -> Frame:
        self._number += 1
        frame = Frame(self.name, self._number, list(self._pieces.values()), failed=bool(self.error))
        self.record.see(frame, now)
        self._started = self._started or any(piece.ids for piece in frame.pieces)
        self._pieces = {}
        self.sent_at, self.due = now, math.inf
        if self.acknowledged:
            self._unseen.append((self._number, now))
        return frame
