"""The token budget of chunked prefill, adapted to the measured speed of recent steps."""

# Below this a step is bound by reading the weights, so a smaller one saves no time.
_MIN_ROWS = 24
# With no stream decoding, a step may take this long, which bounds the wait of aborts and new requests.
_IDLE_SECONDS = 1.0


class PrefillBudget:
    def __init__(self, max_rows: int, busy_seconds: float) -> None:
        self._max_rows = max_rows
        self._busy_seconds = busy_seconds
        self._rows_per_second = 0.0

    def budgets(self) -> tuple[int, int]:
        """The budget while streams decode, and while none does."""
        return self._rows_in(self._busy_seconds), self._rows_in(_IDLE_SECONDS)

    def record(self, rows: int, seconds: float) -> None:
        if rows >= _MIN_ROWS:
            self._rows_per_second = rows / seconds

    def _rows_in(self, seconds: float) -> int:
        return min(self._max_rows, max(_MIN_ROWS, int(self._rows_per_second * seconds)))
