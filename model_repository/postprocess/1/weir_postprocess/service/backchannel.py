"""Tells the decoder what Triton does not: which streams to halt, and how far each has been read."""

import logging
import threading
import time
from collections.abc import Callable

import msgspec

from weir_protocol.frames import Control
from weir_protocol.tensors import DECODER

log = logging.getLogger("weir")

# Seconds between acknowledgements, and between attempts after a failure.
INTERVAL = 0.25
# Seconds of failed calls after which a decoder is taken to be gone, with its streams.
GIVE_UP = 120.0


class BackChannel:
    """`call` delivers one message to the named decoder, or raises. It runs on a thread of its own."""

    def __init__(self, call: Callable[[str, bytes], None], dumping: bool = False) -> None:
        self._call, self._dumping = call, dumping
        self._lock = threading.Lock()
        # By decoder. The first call is slow, so an empty message goes as soon as the usual one has loaded.
        self._controls = {DECODER: Control()}
        self._working: set[str] = set()
        self._failing_since: dict[str, float] = {}
        self._pending = threading.Event()
        self._urgent = threading.Event()
        self._closed = False
        self._pending.set()
        self._thread = threading.Thread(target=self._run, name="weir-back-channel", daemon=True)
        self._thread.start()

    def halt(self, decoder: str, stream: str, choice: int | None = None) -> None:
        with self._lock:
            self._control_for(decoder).halts.append((stream, choice))
            self._urgent.set()

    def acknowledge(self, decoder: str, stream: str, number: int) -> None:
        with self._lock:
            self._control_for(decoder).acknowledged[stream] = number

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._urgent.set()
            self._pending.set()
        self._thread.join()

    def _control_for(self, decoder: str) -> Control:
        self._pending.set()
        return self._controls.setdefault(decoder, Control())

    def _run(self) -> None:
        while True:
            self._pending.wait()
            self._urgent.wait(INTERVAL)
            with self._lock:
                if self._closed:
                    return
                controls, self._controls = self._controls, {}
                self._urgent.clear()
                self._pending.clear()
            # A health check's frame comes from no decoder.
            controls.pop("", None)
            for decoder, control in controls.items():
                self._send(decoder, control)

    def _send(self, decoder: str, control: Control) -> None:
        control.dumping = self._dumping
        try:
            self._call(decoder, msgspec.json.encode(control))
        except Exception as error:
            if decoder in self._working and control.halts:
                log.warning("a halt did not reach the decoder: %s", error)
            self._working.discard(decoder)
            now = time.monotonic()
            if now - self._failing_since.setdefault(decoder, now) < GIVE_UP:
                self._put_back(decoder, control)
                return
        else:
            self._working.add(decoder)
        self._failing_since.pop(decoder, None)

    def _put_back(self, decoder: str, control: Control) -> None:
        with self._lock:
            newer = self._control_for(decoder)
            newer.halts = control.halts + newer.halts
            newer.acknowledged = control.acknowledged | newer.acknowledged
