"""Output that must never hold up serving: a pipe that nobody reads, a disk that hangs or is full."""

import threading
from collections import deque
from collections.abc import Callable


class Spool:
    """Runs writes in order on a thread of its own, and holds up to `capacity` bytes of them meanwhile.

    `dropped` is called for each write that found no room, or that raised.
    """

    def __init__(self, capacity: int, dropped: Callable[[], None]) -> None:
        self._room, self._dropped = capacity, dropped
        # The first is the write under way.
        self._writes: deque[tuple[Callable[[], None], int]] = deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="weir-spool", daemon=True).start()

    def put(self, write: Callable[[], None], size: int) -> bool:
        """Whether there was room. The last one in may exceed it, so that no write is too large."""
        with self._changed:
            if self._room <= 0:
                self._dropped()
                return False
            self._room -= size
            self._writes.append((write, size))
            self._changed.notify_all()
            return True

    def flush(self, seconds: float) -> int:
        """Waits that long at most, and returns the number of writes that are left."""
        with self._changed:
            self._changed.wait_for(lambda: not self._writes, seconds)
            return len(self._writes)

    def _run(self) -> None:
        while True:
            self._write_next()

    def _write_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._writes)
            write, size = self._writes[0]
        try:
            write()
        except Exception:
            with self._changed:
                self._dropped()
        with self._changed:
            self._writes.popleft()
            self._room += size
            self._changed.notify_all()
