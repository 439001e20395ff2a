"""One request's chunks between the backend and its next frame."""

import math
from typing import Protocol

from weir_decoder.generation import Generation
from weir_decoder.service.carriers import CarriedStream
from weir_decoder.service.request_stats import RequestStats
from weir_decoder.service.unseen import Unseen
from weir_protocol.errors import WeirError
from weir_protocol.frames import Frame, TokenChunk
from weir_runtime.responder import Responder


class Commands(Protocol):
    """How a stream reaches its generations, which belong to the engine loop's thread."""

    def abort(self, choice: Generation) -> None: ...

    def pause(self, choice: Generation, paused: bool, gives_way: bool = False) -> None: ...


class Stream:
    """The frames after frame 0, which has the header. The sender's lock protects it."""

    def __init__(
        self,
        name: str,
        choices: list[Generation],
        commands: Commands,
        responder: Responder,
        stats: RequestStats,
        acknowledged: bool,
        now: float,
        decoder: str = "",
    ) -> None:
        self.name = name
        self._decoder = decoder
        self.responder = responder
        self.carried = responder if isinstance(responder, CarriedStream) else None
        self.stats = stats
        # False for a direct caller, who has no postprocess behind it.
        self.acknowledged = acknowledged
        self.error: WeirError | None = None
        # Its client has left, and postprocess has yet to hear of it.
        self.left = False
        self.sent_at = now
        self.due = math.inf
        self.paused = self._gives_way = False
        # No frame may overtake frame 0.
        self.header_sent = False
        self._commands = commands
        self._open = dict(enumerate(choices))
        self._chunks: dict[int, TokenChunk] = {}
        self._started = False
        self._number = 0
        # The frames that postprocess has yet to see.
        self.unseen = Unseen()

    @property
    def ended(self) -> bool:
        return not self._open

    @property
    def urgent(self) -> bool:
        """The first token and the end wait for nothing."""
        return self.ended or not self._started

    def add(self, chunk: TokenChunk, started_at: float) -> None:
        self.stats.started_at = min(self.stats.started_at, started_at)
        if chunk.choice not in self._open:
            return
        if chunk.ending:
            del self._open[chunk.choice]
        buffered = self._chunks.setdefault(chunk.choice, chunk)
        if buffered is not chunk:
            buffered.ids += chunk.ids
            buffered.texts += chunk.texts
            buffered.ending = chunk.ending
            buffered.cached_tokens += chunk.cached_tokens
            buffered.interventions += chunk.interventions
            buffered.discarded += chunk.discarded
            if chunk.logprobs:
                buffered.logprobs = [*(buffered.logprobs or ()), *chunk.logprobs]

    def halt(self, choice: int | None = None) -> None:
        """Stop one choice, or all. Nobody waits for the rest of their tokens."""
        for index in list(self._open) if choice is None else [choice]:
            self._chunks.pop(index, None)
            if generation := self._open.pop(index, None):
                self._commands.abort(generation)

    def fail(self, error: WeirError) -> None:
        self.error = self.error or error
        self.halt()

    def pause(self, paused: bool) -> None:
        """It also stays paused while its own client is behind."""
        # When the whole server lags, its queue must not take the places of those that run.
        gives_way = bool(self.carried and self.carried.paused)
        if (paused := paused or gives_way, gives_way) != (self.paused, self._gives_way):
            self.paused, self._gives_way = paused, gives_way
            for generation in self._open.values():
                self._commands.pause(generation, paused, gives_way)

    def next_frame(self, now: float) -> Frame:
        self._number += 1
        chunks = list(self._chunks.values())
        failed = self.left or bool(self.error)
        frame = Frame(self.name, self._number, chunks, failed=failed, decoder=self._decoder)
        self.stats.see(frame, now)
        self._started = self._started or any(chunk.ids for chunk in frame.chunks)
        self._chunks = {}
        self.sent_at, self.due = now, math.inf
        if self.acknowledged:
            self.unseen.add(self._number, now)
        return frame
