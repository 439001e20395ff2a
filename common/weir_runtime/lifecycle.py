"""What a model's process needs at its end, and Triton does not give it."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

# Triton cuts an ensemble's streams at SIGTERM, so the launcher first sends these to the decoder's process.
REFUSE_REQUESTS = signal.SIGUSR1
END_STREAMS = signal.SIGUSR2

# `read` fails if the pipe closes with no line in it. With a stream open, SIGTERM alone never ends Triton.
_WATCHDOG = """
trap "" HUP INT TERM
if ! read -r _ && [ "$1" ] && kill "$1" 2>/dev/null; then sleep 2; kill -KILL "$1" 2>/dev/null; fi
rm -f -- "$0"
"""


class Watchdog:
    """A shell that ends Triton if this process dies. Triton would stay ready, and its requests would hang."""

    def __init__(self, kill_triton: bool) -> None:
        # Triton removes the shared memory that it names on the stub's command line only at a clean exit.
        arguments = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")
        memory = Path("/dev/shm", Path(arguments[2]).name)
        command = ["/bin/sh", "-c", _WATCHDOG, str(memory), str(os.getppid()) if kill_triton else ""]
        self._shell = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        assert self._shell.stdin
        self._pipe = self._shell.stdin

    def alarm(self) -> None:
        self._pipe.close()

    def dismiss(self) -> None:
        if not self._pipe.closed:
            self._shell.communicate(b"\n")


def on_signals(actions: Mapping[int, Callable[[], None]]) -> None:
    """Python runs a handler only on the main thread, which Triton keeps while no request comes."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    for number in actions:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)

    def listen() -> None:
        while True:
            if action := actions.get(os.read(reading, 1)[0]):
                action()

    threading.Thread(target=listen, name="weir-signals", daemon=True).start()
