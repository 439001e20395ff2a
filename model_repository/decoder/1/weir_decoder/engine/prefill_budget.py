"""How many prompt rows a step may take, from how long steps really take."""

# Below this a step is bound by reading the weights, so a smaller one saves no time.
_FEWEST_ROWS = 24
# A step with no stream to keep moving still ends soon enough for halts and new requests.
_IDLE_SECONDS = 1.0


class PrefillBudget:
    def __init__(self, most_rows: int, busy_seconds: float) -> None:
        self._most = most_rows
        self._busy_seconds = busy_seconds
        self._rows_a_second = 0.0

    def budgets(self) -> tuple[int, int]:
        """The budget while streams decode, and while none does."""
        return self._rows_in(self._busy_seconds), self._rows_in(_IDLE_SECONDS)

    def record(self, rows: int, seconds: float) -> None:
        if rows >= _FEWEST_ROWS:
            self._rows_a_second = rows / seconds

    def _rows_in(self, seconds: float) -> int:
        return min(self._most, max(_FEWEST_ROWS, int(self._rows_a_second * seconds)))
