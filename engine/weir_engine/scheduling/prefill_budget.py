"""The token budget of chunked prefill, adapted to the measured speed of recent steps."""

from collections import deque

import torch

from weir_engine.transfer import Instant

# Below this a step is bound by reading the weights, so a smaller one saves no time.
_MIN_ROWS = 24
# With no stream decoding, a step may take this long, which bounds the wait of aborts and new requests.
_IDLE_SECONDS = 1.0


class PrefillBudget:
    """Steps are timed on the device. The host spends a GPU's step waiting for the one before, or for none."""

    def __init__(self, max_rows: int, busy_seconds: float, device: torch.device) -> None:
        self._max_rows = max_rows
        self._busy_seconds = busy_seconds
        self._device = device
        self._rows_per_second = 0.0
        self._unfinished: deque[tuple[int, Instant, Instant]] = deque()

    def start_step(self) -> tuple[int, int]:
        """The budget while streams decode, and while none does."""
        while self._unfinished:
            rows, start, end = self._unfinished[0]
            if (seconds := end.seconds_since(start)) is None:
                break
            # A small step is less efficient than a full one, so only an overrun lowers the budget.
            if seconds > self._busy_seconds or rows / seconds > self._rows_per_second:
                self._rows_per_second = rows / seconds
            self._unfinished.popleft()
        self._started = Instant(self._device)
        return self._rows_in(self._busy_seconds), self._rows_in(_IDLE_SECONDS)

    def end_step(self, rows: int, sequences: int) -> None:
        """A step that mostly decodes is bound by memory, and says nothing about the speed of prefill."""
        if rows >= _MIN_ROWS and rows - sequences >= _MIN_ROWS // 2:
            self._unfinished.append((rows, self._started, Instant(self._device)))

    def _rows_in(self, seconds: float) -> int:
        return min(self._max_rows, max(_MIN_ROWS, int(self._rows_per_second * seconds)))
