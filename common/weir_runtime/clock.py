"""A clock for timeouts, which skips the time in which this process was paused.

After a VM has migrated or a cgroup was frozen, every peer would otherwise seem to have been silent.
"""

import math
import threading
import time

_TICK = 0.5
# A longer gap between two ticks is a pause.
_LONGEST_GAP = 2.0

_lock = threading.Lock()
# When the last tick was, and how much has been skipped. Until `start`, nothing is.
_state = (math.inf, 0.0)


def running_time() -> float:
    """Seconds, like `time.monotonic`."""
    ticked_at, skipped = _state
    now = time.monotonic()
    return now - skipped if now - ticked_at <= _LONGEST_GAP else _tick()


def start_clock() -> None:
    def run() -> None:
        while True:
            _tick()
            time.sleep(_TICK)

    threading.Thread(target=run, name="weir-clock", daemon=True).start()


def _tick() -> float:
    global _state
    with _lock:
        (ticked_at, skipped), now = _state, time.monotonic()
        _state = now, skipped + max(now - ticked_at - _LONGEST_GAP, 0)
        return now - _state[1]
