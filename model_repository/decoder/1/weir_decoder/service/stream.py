"""One request's chunks between the backend and its next frame."""

from typing import Protocol

from weir_decoder.generation import Generation
from weir_decoder.service.pacer import InFlight
from weir_decoder.service.request_stats import RequestStats
from weir_decoder.service.sinks import Sink
from weir_protocol.errors import WeirError
from weir_protocol.frames import Frame, TokenChunk

# Seconds. A frame that postprocess or the shim does not acknowledge first pauses its stream, then ends it.
LAGGING = 1.0
LOST = 30.0
# Logprobs of prompts in one frame, alternatives included. All streams wait while postprocess reads it.
MOST_PROMPT_LOGPROBS = 100_000


def timed_out(seconds: float) -> WeirError:
    return WeirError(f"the request ran past its limit of {seconds:g} s (request_timeout_s)", code="timeout")


class Commands(Protocol):
    """How a stream reaches its generations, which belong to the engine loop's thread."""

    def abort(self, choice: Generation) -> None: ...

    def pause(self, choice: Generation, paused: bool, gives_way: bool = False) -> None: ...


class Stream:
    """The sender's lock protects it."""

    def __init__(
        self, first: Frame, choices: list[Generation], commands: Commands, sink: Sink, stats: RequestStats
    ) -> None:
        """`first` is frame 0, with the header."""
        self.name, self.sink, self.stats = first.stream, sink, stats
        self.error: WeirError | None = None
        self.sent_at = stats.arrived
        self.paused = self._gives_way = False
        # The frames that postprocess has yet to acknowledge.
        self.in_flight = InFlight()
        self._next, self._commands = first, commands
        self._open = dict(enumerate(choices))
        self._chunks: dict[int, TokenChunk] = {}
        self._started = False
        self._scored = bool(first.header and first.header.request.options.prompt_logprobs is not None)
        # The last frame had no room for all the prompt's logprobs. The rest go as each is acknowledged.
        self.backlog = False

    @property
    def ended(self) -> bool:
        return not (self._open or self.backlog)

    @property
    def urgent(self) -> bool:
        """The first token and the end wait for nothing."""
        return not (self._open and self._started)

    def add(self, chunk: TokenChunk | WeirError, started_at: float) -> None:
        if isinstance(chunk, WeirError):
            self.fail(chunk)
            return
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
        if self.backlog and choice is None:
            self._chunks, self.backlog = {}, False

    def fail(self, error: WeirError) -> None:
        self.error = self.error or error
        self.halt()

    def acknowledge(self, number: int, now: float) -> None:
        self.in_flight.acknowledge(number)
        if self.paused:
            self._pause(max(self.in_flight.lag(now), self.sink.lag(now)))

    def check(self, now: float, timeout: float) -> None:
        """Pause, resume or end it, by how its readers keep up."""
        postprocess, shim = self.in_flight.lag(now), self.sink.lag(now)
        if self.sink.left:
            self.halt()
        elif (lag := max(postprocess, shim)) >= LOST:
            reader = "the shim" if shim >= LOST else "postprocess"
            self.fail(WeirError(f"{reader} took no frame for {LOST:.0f} s", code="server_error"))
        elif now - self.stats.arrived >= timeout and self._open:
            self.fail(timed_out(timeout))
        else:
            self._pause(lag)

    def next_frame(self, now: float) -> Frame:
        frame, self._next = self._next, Frame(self.name, self._next.number + 1, decoder=self._next.decoder)
        frame.failed = self.sink.left or bool(self.error)
        if self._scored and not frame.failed:
            frame.chunks = self._chunks_that_fit()
        else:
            frame.chunks, self._chunks = list(self._chunks.values()), {}
        self.backlog = bool(self._chunks)
        self.stats.see(frame, now)
        self.stats.add_trace(frame, self.error)
        self._started = self._started or any(chunk.ids for chunk in frame.chunks)
        self.sent_at = now
        if self.sink.acknowledged:
            self.in_flight.add(frame.number, now)
        return frame

    def _chunks_that_fit(self) -> list[TokenChunk]:
        chunks, room = [], MOST_PROMPT_LOGPROBS
        for index, chunk in list(self._chunks.items()):
            if entries := chunk.prompt_logprobs:
                width = 1 + len(entries[-1].top)
                part, chunk.prompt_logprobs = entries[: room // width], entries[room // width :]
                room -= len(part) * width
                if chunk.prompt_logprobs:
                    chunks += [TokenChunk(index, [], [], prompt_logprobs=part)] if part else []
                    continue
                chunk.prompt_logprobs = part
            chunks.append(self._chunks.pop(index))
        return chunks

    def _pause(self, lag: float) -> None:
        # Only for its own client. When the whole server lags, its queue must not take the running places.
        gives_way = self.sink.paused
        if (paused := lag >= LAGGING or gives_way, gives_way) != (self.paused, self._gives_way):
            self.paused, self._gives_way = paused, gives_way
            for generation in self._open.values():
                self._commands.pause(generation, paused, gives_way)
