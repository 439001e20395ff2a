"""Tells the decoder what Triton does not: which streams to halt, and how far each has been read."""

import logging
import threading
from collections.abc import Callable

import msgspec

from weir_protocol.frames import Control

log = logging.getLogger("weir")

# Seconds between acknowledgements, and between attempts after a failure.
INTERVAL = 0.25
# Only a call shows that Triton is stopping, so this many empty ones follow the last frame, a second apart.
_ECHOES = 5


class BackChannel:
    """`call` delivers one message to the decoder, or raises. It runs on a thread of its own."""

    def __init__(self, call: Callable[[bytes], None]) -> None:
        self._call = call
        self._lock = threading.Lock()
        self._control = Control()
        self._pending = threading.Event()
        self._urgent = threading.Event()
        self._closed = False
        # The first call is slow, so an empty message goes as soon as the decoder has loaded.
        self._pending.set()
        self._thread = threading.Thread(target=self._run, name="weir-back-channel", daemon=True)
        self._thread.start()

    def halt(self, stream: str, choice: int | None = None) -> None:
        with self._lock:
            self._control.halts.append((stream, choice))
            self._urgent.set()
            self._pending.set()

    def acknowledge(self, stream: str, number: int) -> None:
        with self._lock:
            self._control.seen[stream] = number
            self._pending.set()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._urgent.set()
            self._pending.set()
        self._thread.join()

    def _run(self) -> None:
        working, echoes = False, 0
        while True:
            self._pending.wait(1 if echoes > 0 else None)
            self._urgent.wait(INTERVAL)
            with self._lock:
                if self._closed:
                    return
                control, self._control = self._control, Control()
                self._urgent.clear()
                self._pending.clear()
            echoes = _ECHOES if control.seen else echoes - 1
            try:
                self._call(msgspec.json.encode(control))
                working = True
            except Exception as error:
                if working and control.halts:
                    log.warning("a halt did not reach the decoder: %s", error)
                working = False
                self._put_back(control)

    def _put_back(self, control: Control) -> None:
        with self._lock:
            self._control = Control(control.halts + self._control.halts, control.seen | self._control.seen)
            self._pending.set()
