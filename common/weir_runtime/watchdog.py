"""Turns each fault that would leave Triton ready but useless into Triton's exit.

Whoever started Triton then starts it again: `weir serve`, or a container's restart policy. Each model runs
this file as a small process, which outlives the model's own and never waits for its GIL.
"""

import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# Triton gives a model's process this long, by the wall clock, to show a sign of life during a call. No flag
# changes it. After a longer pause it frees the request that the process goes on to read.
PAUSE_SECONDS = 1.0
_TICK_SECONDS = 0.1
_PROBE_SECONDS = 5
_SILENCE_SECONDS = 40
_STOPPING = re.compile("Server not ready|Server is stopping")
# What a model tells its watchdog.
_ANSWERED, _BUSY, _IDLE, _REFUSED, _DISMISSED = b"a", b"b", b"i", b"r", b"d"


class Watchdog:
    """The model's side. `probe` sends it a request through Triton, and returns or raises at any answer."""

    def __init__(self, model: str, probe: Callable[[], object]) -> None:
        # The stub's command line names its shared memory, which Triton removes only on a clean exit.
        memory = Path(os.fsdecode(Path("/proc/self/cmdline").read_bytes().split(b"\0")[2])).name
        command = [sys.executable, "-I", "-S", __file__, model, f"/dev/shm/{memory}", str(os.getppid())]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
        self._busy = False
        self._dismissed = threading.Event()
        self._prober = threading.Thread(target=self._probe, args=[probe], name="weir-watchdog", daemon=True)
        self._prober.start()

    def set_busy(self, busy: bool) -> None:
        """Whether streams are open. A pause harms only a Triton that is calling a model."""
        if busy != self._busy:
            self._busy = busy
            self._tell(_BUSY if busy else _IDLE)

    def dismiss(self) -> None:
        self._dismissed.set()
        self._prober.join()
        self._process.communicate(_DISMISSED)

    def _probe(self, probe: Callable[[], object]) -> None:
        while not self._dismissed.wait(_PROBE_SECONDS):
            try:
                probe()
            except Exception as error:
                if _STOPPING.search(str(error)):
                    self._tell(_REFUSED)
            self._tell(_ANSWERED)

    def _tell(self, news: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(news)


def _watch(model: str, stub: int, triton: int) -> str | None:
    """Returns the fault, which is empty if Triton has gone, or None when the model unloads."""
    busy, silence, woke_at = False, 0.0, time.time()
    while silence < _SILENCE_SECONDS:
        news = os.read(0, 1) if select.select([0], [], [], _TICK_SECONDS)[0] else None
        before, woke_at = woke_at, time.time()
        if busy and woke_at - before >= PAUSE_SECONDS:
            return f"the machine paused for {woke_at - before:.1f} s with streams open"
        if news == _DISMISSED:
            return None
        if not os.path.exists(f"/proc/{triton}"):
            return ""
        # A child of the model's process may hold the pipe open.
        if news == b"" or os.getppid() != stub:
            return f"the process of {model} died"
        # After SIGTERM, Triton drops each frame, tells no client, and waits for them all to leave.
        if busy and news == _REFUSED:
            return "Triton is stopping, and has dropped its open streams"
        busy = news == _BUSY or (busy and news != _IDLE)
        # Counted in ticks, so that a pause is no silence.
        silence = 0 if news else silence + _TICK_SECONDS
    return f"{model} gave no answer for {_SILENCE_SECONDS} s"


def _main(model: str, memory: str, triton: int) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    fault = _watch(model, stub := os.getppid(), triton)
    if fault:
        # The log may be full, or its reader gone.
        with suppress(OSError):
            if select.select([], [2], [], 0)[1]:
                os.write(2, os.fsencode(f"{time.strftime('%F %T')} weir: {fault}, so Triton is ended\n"))
        # Triton does not exit on SIGTERM while a stream is open, but process 1 takes no other signal.
        with suppress(OSError):
            os.kill(triton, signal.SIGKILL)
            os.kill(triton, signal.SIGTERM)
    Path(memory).unlink(missing_ok=True)
    # A model's process that is stuck would outlive Triton, and keep its device.
    if fault is not None and os.getppid() == stub:
        os.kill(stub, signal.SIGKILL)


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
