"""How many rows a step may have, adapted to the measured speed of recent steps."""

from collections import deque
from typing import NamedTuple

import torch

from weir_engine.transfer import Instant

# Below this a step is bound by reading the weights, so a smaller one saves no time.
_MIN_ROWS = 24
# With no stream decoding, a step may take this long, which bounds the wait of aborts and new requests.
_IDLE_SECONDS = 0.2
# A slow model's may take a second, as far as it needs that to reach rows that prefill efficiently.
_SLOW_IDLE_SECONDS, _EFFICIENT_ROWS = 1.0, 128
# Where a row for every sequence would take longer than this, the sequences take turns.
_DECODE_SECONDS = 0.4


class Rows(NamedTuple):
    """Of prefill while streams decode and while none does, and of decoding."""

    busy: int
    idle: int
    decoding: int


class StepBudget:
    """Steps are timed on the device. The host spends a GPU's step waiting for the one before, or for none."""

    def __init__(self, max_rows: int, busy_seconds: float, device: torch.device) -> None:
        self._max_rows = max_rows
        self._busy_seconds = busy_seconds
        self._device = device
        self._rows_per_second = 0.0
        self._decodes_per_second = 0.0
        self._unfinished: deque[tuple[int, int, Instant, Instant]] = deque()

    def start_step(self) -> Rows:
        while self._unfinished:
            rows, sequences, start, end = self._unfinished[0]
            if (seconds := end.seconds_since(start)) is None:
                break
            self._learn(rows, sequences, seconds)
            self._unfinished.popleft()
        self._started = Instant(self._device)
        idle = max(self._rows_in(_IDLE_SECONDS), min(self._rows_in(_SLOW_IDLE_SECONDS), _EFFICIENT_ROWS))
        # Until many sequences have run together, prefill is the only guide.
        decoding = int((self._decodes_per_second or self._rows_per_second) * _DECODE_SECONDS)
        return Rows(self._rows_in(self._busy_seconds), idle, max(_MIN_ROWS, decoding))

    def end_step(self, rows: int, sequences: int) -> None:
        if rows >= _MIN_ROWS:
            self._unfinished.append((rows, sequences, self._started, Instant(self._device)))

    def _learn(self, rows: int, sequences: int, seconds: float) -> None:
        speed = rows / seconds
        # A step that mostly decodes is bound by memory, and says nothing about the speed of prefill.
        prefill = rows - sequences >= _MIN_ROWS // 2
        # A small step is less efficient than a full one, so only an overrun lowers the budget.
        if prefill and (seconds > self._busy_seconds or speed > self._rows_per_second):
            self._rows_per_second = speed
        if sequences >= _MIN_ROWS:
            self._decodes_per_second = sequences / seconds

    def _rows_in(self, seconds: float) -> int:
        return min(self._max_rows, max(_MIN_ROWS, int(self._rows_per_second * seconds)))
