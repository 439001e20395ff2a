"""Decides when each stream's frame goes out, and sends it from a thread of its own."""

import heapq
import logging
import math
import operator
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from weir_decoder.service.carriers import Carriers
from weir_decoder.service.stream import Stream
from weir_protocol.errors import WeirError
from weir_protocol.frames import Control, Frame, TokenChunk
from weir_protocol.settings import Settings
from weir_protocol.tensors import Tensors, strings
from weir_runtime.logs import describe
from weir_runtime.resources import usable_cores

log = logging.getLogger("weir")

# All in seconds. A tick pushes the metrics and checks every stream for lag, silence and its deadline.
TICK = 0.1
# Postprocess sees a cancel only on a frame, so silence lasts no longer than this.
HEARTBEAT = 1.0
# A frame that postprocess does not acknowledge first delays the next, then pauses its stream, then ends it.
BEHIND = 0.5
LAGGING = 1.0
LOST = 30.0
# The shim acknowledges a bundle only with its next orders, so it gets this much longer.
SHIM_GRACE = 1.0
# A frame this late makes the engine wait for the sender.
LATE = 0.02

# Frames a second that Triton is sure to carry, and that leave a core half its time for other work.
_CEILING = 1500
_CEILING_A_CORE = 350
# Heartbeats a second, so that a long queue leaves the CPU to the streams that run.
_MOST_HEARTBEATS = 256
# With more streams than this, flushing together would add more delay than it saves CPU.
_MOST_FLUSHED_TOGETHER = 64


class StreamResult(NamedTuple):
    """What a step gave one of a stream's choices."""

    stream: str
    result: TokenChunk | WeirError
    # When the backend began on that choice.
    started_at: float = math.inf


def frame_tensors(frame: Frame) -> Tensors:
    return {"frame": strings(msgspec.json.encode(frame))}


def _next_flush(after: float, gap: float) -> float:
    """All streams flush together, which saves CPU: a burst of frames interrupts the model only once."""
    return (after // gap + 1) * gap if gap else after


def _must_wait(stream: Stream, now: float) -> bool:
    """Whether postprocess or the shim has fallen behind."""
    if stream.carried and stream.carried.lag(now) >= LAGGING + SHIM_GRACE:
        return True
    return stream.unseen.lag(now) >= LAGGING


class FrameSender:
    """The methods are for any thread. `report` pushes the metrics."""

    def __init__(
        self,
        settings: Settings,
        report: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings = settings.server
        self._timeout = settings.limits.request_timeout_s
        self._ceiling = settings.server.frame_ceiling or min(_CEILING, _CEILING_A_CORE * usable_cores())
        self._report = report
        self._clock = clock
        self._lock = threading.Lock()
        self._wake_up = threading.Event()
        self._caught_up = threading.Event()
        self.carriers = Carriers(self._wake_up.set, clock)
        self._streams: dict[str, Stream] = {}
        # When the streams next flush together. Tokens that come sooner only wait.
        self.next_beat = 0.0
        # At the last tick: the streams that were generating, and those of them without a carrier.
        self._generating = self._alone = 0
        # Whether a carried stream has ended since the metrics were last pushed.
        self._unreported = False
        # The earliest due goes first, which is fair. An entry whose time is not the stream's is stale.
        self._queue: list[tuple[float, str]] = []
        self._tick, self._reported_at = math.inf, -math.inf
        self._closed = False

    @contextmanager
    def registering(self, stream: Stream) -> Iterator[None]:
        """Send frame 0 inside this block. The stream can already be halted, and its later frames wait."""
        with self._lock:
            self._streams[stream.name] = stream
        try:
            yield
        except BaseException:
            with self._lock:
                del self._streams[stream.name]
            raise
        with self._lock:
            stream.header_sent = True
            due, stream.due = stream.due, math.inf
            self._schedule(stream, due)
        self.tick_now()

    def put(self, results: list[StreamResult]) -> None:
        """One step's results, by stream."""
        names = {result.stream for result in results}
        with self._lock:
            now = self._clock()
            alone = sum(not stream.carried for stream in map(self._streams.get, names) if stream)
            alone, shared_gap = max(alone, self._alone), self._gap(max(len(names), self._generating))
            if now >= self.next_beat:
                self.next_beat = _next_flush(now, shared_gap)
            own_gap = max(shared_gap, alone / self._ceiling)
            later = _next_flush if alone <= _MOST_FLUSHED_TOGETHER else operator.add
            for name, result, started_at in results:
                if stream := self._streams.get(name):
                    if isinstance(result, WeirError):
                        stream.fail(result)
                    else:
                        stream.add(result, started_at)
                    if stream.urgent:
                        self._schedule(stream, now - own_gap)
                    elif stream.carried:
                        self._schedule(stream, _next_flush(stream.sent_at, shared_gap))
                    else:
                        self._schedule(stream, later(stream.sent_at, own_gap))

    def give_way(self) -> None:
        """For the engine's thread. Steps that are mostly Python starve the sender of the GIL."""
        with self._lock:
            if not self._queue or self._clock() - self._queue[0][0] < LATE:
                return
            self._caught_up.clear()
        self._caught_up.wait(LAGGING)

    def control(self, control: Control) -> None:
        """Take the back channel's halts and acknowledgements."""
        with self._lock:
            now = self._clock()
            for name, choice in control.halts:
                if stream := self._streams.get(name):
                    self._halt(stream, choice, now)
            for name, number in control.seen.items():
                if stream := self._streams.get(name):
                    stream.unseen.acknowledge(number)
                    if stream.paused:
                        stream.pause(_must_wait(stream, now))

    def fail_all(self, error: WeirError) -> None:
        with self._lock:
            for stream in self._streams.values():
                if not stream.ended:
                    stream.fail(error)
                    self._schedule(stream, self._clock())

    def tick_now(self) -> None:
        with self._lock:
            self._tick = self._clock()
        self._wake_up.set()

    def close(self) -> None:
        """Make `run` return, once it has sent what is due."""
        self._closed = True
        self._wake_up.set()

    def run(self) -> None:
        while not self._closed:
            self._wake_up.clear()
            wait = self.flush() - self._clock()
            if not self._closed:
                self._wake_up.wait(None if wait == math.inf else wait)
        self.flush()

    def flush(self) -> float:
        """Do all that is due, and return the time when more will be."""
        while True:
            if self._clock() >= self._tick:
                self._on_tick()
            with self._lock:
                due = self._take_due(self._clock())
            if due is None:
                break
            self._send(*due)
        if self._unreported:
            self._unreported = False
            self._report()
        self.carriers.flush()
        with self._lock:
            self._caught_up.set()
            return min(self._tick, self._queue[0][0] if self._queue else math.inf)

    def _gap(self, streams: int) -> float:
        settings = self._settings
        share = min(streams / settings.frame_budget, settings.max_frame_gap_ms / 1000)
        return max(share, settings.min_frame_gap_ms / 1000)

    def _schedule(self, stream: Stream, due: float) -> None:
        if due < stream.due:
            stream.due = due
            # The sender is woken only if it would otherwise sleep past this.
            if due < self._tick and (not self._queue or due < self._queue[0][0]):
                self._wake_up.set()
            heapq.heappush(self._queue, (due, stream.name))

    def _halt(self, stream: Stream, choice: int | None, now: float) -> None:
        stream.halt(choice)
        if stream.ended:
            self._schedule(stream, now)

    def _take_due(self, now: float) -> tuple[Stream, Frame, bool] | None:
        """The next frame to send, and whether it is the last. Only here does a stream leave."""
        while self._queue and self._queue[0][0] <= now:
            due, name = heapq.heappop(self._queue)
            stream = self._streams.get(name)
            if not stream or stream.due != due or not stream.header_sent:
                continue
            if stream.ended:
                del self._streams[name]
            elif stream.unseen.lag(now) >= BEHIND:
                # One more frame would only queue, where a later one carries more tokens for the same cost.
                stream.due = math.inf
                self._schedule(stream, now + TICK)
                continue
            return stream, stream.next_frame(now), stream.ended
        return None

    def _send(self, stream: Stream, frame: Frame, last: bool) -> None:
        responder = stream.responder
        try:
            if not last:
                responder.send(frame_tensors(frame))
                # Through the ensemble, postprocess sees the cancel. Asking Triton here costs a round trip.
                if not (stream.carried or (stream.acknowledged and frame.chunks)) and responder.cancelled():
                    self.control(Control(halts=[(stream.name, None)]))
                return
            # Metrics first, so that they already count a request whose client has its answer.
            stream.stats.end(stream.error)
            if stream.carried:
                self._unreported = True
            else:
                self._report()
            if stream.error:
                if stream.acknowledged:
                    responder.send(frame_tensors(frame))
                responder.fail(stream.error)
            else:
                responder.finish(frame_tensors(frame) if frame.chunks or stream.left else None)
        except Exception as error:
            log.exception("a frame could not be sent")
            self.put(
                [
                    StreamResult(
                        stream.name, WeirError(f"a frame was lost: {describe(error)}", code="server_error")
                    )
                ]
            )

    def _on_tick(self) -> None:
        with self._lock:
            now = self._clock()
            self._tick = now + TICK if self._streams else math.inf
            generating = [each for each in self._streams.values() if not (each.urgent or each.paused)]
            self._generating, self._alone = len(generating), sum(not each.carried for each in generating)
            heartbeat = max(HEARTBEAT, len(self._streams) / _MOST_HEARTBEATS)
            for stream in self._streams.values():
                lag = stream.unseen.lag(now)
                if stream.carried and stream.carried.left:
                    stream.left = True
                    self._halt(stream, None, now)
                elif stream.carried and stream.carried.lag(now) >= LOST + SHIM_GRACE:
                    stream.fail(WeirError(f"the shim took no frame for {LOST:.0f} s", code="server_error"))
                    self._halt(stream, None, now)
                elif lag >= LOST:
                    stream.fail(WeirError(f"postprocess took no frame for {LOST:.0f} s", code="server_error"))
                    self._halt(stream, None, now)
                elif now - stream.stats.arrived >= self._timeout and not stream.ended:
                    limit = f"{self._timeout:g} s (request_timeout_s)"
                    stream.fail(WeirError(f"the request ran past its limit of {limit}", code="timeout"))
                    self._halt(stream, None, now)
                else:
                    stream.pause(_must_wait(stream, now))
                    if lag < LAGGING and now - stream.sent_at >= heartbeat:
                        self._schedule(stream, now)
            # While streams are open another tick is sure to come, and a push now could delay a first token.
            if self._streams and now < self._reported_at + TICK:
                return
            self._reported_at = now
        self._report()
