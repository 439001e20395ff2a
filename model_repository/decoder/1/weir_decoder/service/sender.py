"""Sends each stream's frames when they are due, from a thread of its own."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from weir_decoder.backends.protocol import StepResult
from weir_decoder.service.carriers import Carriers
from weir_decoder.service.pacer import Pacer, next_flush
from weir_decoder.service.stream import LAGGING, Stream
from weir_protocol.errors import WeirError
from weir_protocol.frames import Control, Frame
from weir_protocol.settings import Settings
from weir_runtime.logs import as_error
from weir_runtime.resources import usable_cores

# All in seconds. A tick pushes the metrics and checks every stream for lag, silence and its deadline.
TICK = 0.1
# Postprocess sees a cancel only on a frame, so silence lasts no longer than this.
HEARTBEAT = 1.0
# A frame that postprocess has not acknowledged for this long delays the next.
BEHIND = 0.5
# A frame this late makes the engine wait for the sender.
LATE = 0.02
# Heartbeats a second, so that a long queue leaves the CPU to the streams that run.
_MOST_HEARTBEATS = 256


class FrameSender:
    """The methods are for any thread. `report` pushes the metrics."""

    def __init__(
        self, settings: Settings, report: Callable[[], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.carriers = Carriers()
        # When the streams next flush together. Tokens that come sooner only wait.
        self.next_flush = 0.0
        self._timeout = settings.limits.request_timeout_s
        self._report, self._clock = report, clock
        self._pacer = Pacer(settings.server, usable_cores())
        self._lock = threading.Lock()
        self._wake_up, self._caught_up = threading.Event(), threading.Event()
        self._streams: dict[str, Stream] = {}
        # At the last tick: the streams that were generating, and those of them without a carrier.
        self._generating = self._plain = 0
        self._tick, self._reported_at = math.inf, -math.inf
        self._closed = False

    def open(self, stream: Stream) -> None:
        with self._lock:
            now = self._clock()
            self._streams[stream.name] = stream
            self._tick = min(self._tick, now + TICK)
            self._schedule(stream, now)

    def put(self, results: list[StepResult]) -> None:
        with self._lock:
            now, streams = self._clock(), set()
            for choice, result in results:
                if stream := self._streams.get(choice.stream):
                    stream.add(result, choice.started_at)
                    streams.add(stream)
            generating = max(len(streams), self._generating)
            plain = max(sum(not stream.sink.bundled for stream in streams), self._plain)
            shared, own = self._pacer.gap(generating), self._pacer.gap(generating, plain)
            if now >= self.next_flush:
                self.next_flush = next_flush(now, shared)
            for stream in streams:
                gap, responses = (shared, 0) if stream.sink.bundled else (own, plain)
                due = now - own if stream.urgent else next_flush(stream.sent_at, gap, responses)
                self._schedule(stream, due)

    def give_way(self) -> None:
        """For the engine's thread. Steps that are mostly Python starve the sender of the GIL."""
        with self._lock:
            if self._clock() - self._pacer.next_due < LATE:
                return
            self._caught_up.clear()
        self._caught_up.wait(LAGGING)

    def control(self, control: Control) -> None:
        """Take the back channel's halts and acknowledgements."""
        with self._lock:
            now = self._clock()
            for name, choice in control.halts:
                if stream := self._streams.get(name):
                    stream.halt(choice)
                    if stream.ended:
                        self._schedule(stream, now)
            for name, number in control.acknowledged.items():
                if stream := self._streams.get(name):
                    stream.acknowledge(number, now)

    def fail_all(self, error: WeirError) -> None:
        for stream in self._streams.copy().values():
            self._fail(stream, error)

    def tick_now(self) -> None:
        """This also flushes the carriers."""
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
        unreported = False
        while due := self._take_due():
            stream, frame, last = due
            if last:
                # Metrics first, so that they already count a request whose client has its answer.
                stream.stats.end(stream.error)
                if not (unreported := stream.sink.bundled):
                    self._report()
            self._send(stream, frame, last)
        if unreported:
            self._report()
        self.carriers.flush(self._clock())
        with self._lock:
            self._caught_up.set()
            return min(self._tick, self._pacer.next_due)

    def _schedule(self, stream: Stream, due: float) -> None:
        # The sender is woken only if it would otherwise sleep past this.
        if due < self._tick and due < self._pacer.next_due:
            self._wake_up.set()
        self._pacer.schedule(stream.name, due)

    def _fail(self, stream: Stream, error: WeirError) -> None:
        with self._lock:
            if not stream.ended:
                stream.fail(error)
                self._schedule(stream, self._clock())

    def _take_due(self) -> tuple[Stream, Frame, bool] | None:
        """The next frame to send, and whether it is the last. Only here does a stream leave."""
        if self._clock() >= self._tick:
            self._on_tick()
        with self._lock:
            now = self._clock()
            while name := self._pacer.pop(now):
                stream = self._streams[name]
                if not stream.ended and (
                    stream.in_flight.lag(now) >= BEHIND or (stream.backlog and stream.in_flight)
                ):
                    # One more frame would only queue, where a later one has more tokens for the same cost.
                    self._pacer.schedule(name, now + TICK)
                    continue
                frame = stream.next_frame(now)
                if stream.ended:
                    del self._streams[name]
                elif stream.backlog:
                    self._pacer.schedule(name, now + TICK)
                return stream, frame, stream.ended
        return None

    def _send(self, stream: Stream, frame: Frame, last: bool) -> None:
        try:
            if last:
                stream.sink.end(frame if frame.chunks or frame.failed else None, stream.error)
            else:
                stream.sink.send(frame)
                if stream.sink.left:
                    self.control(Control(halts=[(stream.name, None)]))
        except Exception as fault:
            error = as_error(fault, "a frame was lost")
            self._fail(stream, error)
            if last:
                # This thread must outlive a request that takes not even an error.
                with suppress(Exception):
                    stream.sink.end(None, error)

    def _on_tick(self) -> None:
        with self._lock:
            now = self._clock()
            self._tick = now + TICK if self._streams else math.inf
            generating = [each for each in self._streams.values() if not (each.urgent or each.paused)]
            self._generating, self._plain = len(generating), sum(not each.sink.bundled for each in generating)
            heartbeat = max(HEARTBEAT, len(self._streams) / _MOST_HEARTBEATS)
            for stream in self._streams.values():
                stream.check(now, self._timeout)
                if stream.ended or (
                    now - stream.sent_at >= heartbeat and stream.in_flight.lag(now) < LAGGING
                ):
                    self._pacer.schedule(stream.name, now)
            # While streams are open another tick is sure to come, and a push now could delay a first token.
            if self._streams and now < self._reported_at + TICK:
                return
            self._reported_at = now
        self._report()
