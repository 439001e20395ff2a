"""What has been sent and not yet acknowledged."""

from collections import deque


class Unseen:
    """Messages with rising numbers, and when each was sent."""

    def __init__(self) -> None:
        self._sent: deque[tuple[int, float]] = deque()

    def add(self, number: int, now: float) -> None:
        self._sent.append((number, now))

    def acknowledge(self, number: int) -> None:
        """That one has been seen, and so have all before it."""
        while self._sent and self._sent[0][0] <= number:
            self._sent.popleft()

    def lag(self, now: float) -> float:
        """For how long the oldest has been under way."""
        return now - self._sent[0][1] if self._sent else 0.0
