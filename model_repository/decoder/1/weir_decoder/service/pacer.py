"""When each stream's next frame is due. There is no clock, lock or I/O here."""

import heapq
import math
from collections import deque

from weir_protocol.settings.server import ServerSettings

# Frames a second that Triton is sure to carry, and that leave a core half its time for other work.
_CEILING = 1500
_CEILING_A_CORE = 350
# With more responses than this, flushing together would add more delay than it saves CPU.
_MOST_FLUSHED_TOGETHER = 64


class Pacer:
    """Streams by name. The earliest due goes first, which is fair."""

    def __init__(self, settings: ServerSettings, cores: int) -> None:
        self._settings = settings
        self._ceiling = settings.frame_ceiling or min(_CEILING, _CEILING_A_CORE * cores)
        self._due: dict[str, float] = {}
        # A heap. An entry whose time is not the one in `_due` is stale.
        self._queue: list[tuple[float, str]] = []

    @property
    def next_due(self) -> float:
        return self._queue[0][0] if self._queue else math.inf

    def gap(self, streams: int, responses: int = 0) -> float:
        """Seconds between frames while `streams` generate, for one of `responses` that have one each."""
        settings = self._settings
        share = min(streams / settings.frame_budget, settings.max_frame_gap_ms / 1000)
        return max(share, settings.min_frame_gap_ms / 1000, responses / self._ceiling)

    def schedule(self, name: str, due: float) -> None:
        """A frame is never put off by this."""
        if due < self._due.get(name, math.inf):
            self._due[name] = due
            heapq.heappush(self._queue, (due, name))

    def pop(self, now: float) -> str | None:
        while self._queue and self._queue[0][0] <= now:
            due, name = heapq.heappop(self._queue)
            if self._due.get(name) == due:
                del self._due[name]
                return name
        return None


def next_flush(after: float, gap: float, responses: int = 0) -> float:
    """Streams flush together, which saves CPU: a burst of frames interrupts the model only once."""
    return (after // gap + 1) * gap if gap and responses <= _MOST_FLUSHED_TOGETHER else after + gap


class InFlight:
    """Messages with rising numbers that are sent and not yet acknowledged."""

    def __init__(self) -> None:
        self._sent: deque[tuple[int, float]] = deque()

    def __bool__(self) -> bool:
        return bool(self._sent)

    def add(self, number: int, now: float) -> None:
        self._sent.append((number, now))

    def acknowledge(self, number: int) -> None:
        """That one has arrived, and so have all before it."""
        while self._sent and self._sent[0][0] <= number:
            self._sent.popleft()

    def lag(self, now: float) -> float:
        """For how long the oldest has been under way."""
        return now - self._sent[0][1] if self._sent else 0.0
