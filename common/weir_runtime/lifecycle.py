"""Shutdown handling that Triton lacks: drain signals, and a watchdog for a model process that dies."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

# Triton drops an ensemble's streams at SIGTERM, so the launcher drains by signalling the decoder's process.
REFUSE_REQUESTS = signal.SIGUSR1
END_STREAMS = signal.SIGUSR2
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)

# `read` fails if the pipe closes without a line, which means that the model's process died. SIGKILL follows
# because Triton does not exit on SIGTERM while a stream is open.
_WATCHDOG = """
trap "" HUP INT TERM
if ! read -r _ && [ "$1" ] && kill "$1" 2>/dev/null; then sleep 2; kill -KILL "$1" 2>/dev/null; fi
rm -f -- "$0"
"""


class Watchdog:
    """A shell that kills Triton if this process dies. Otherwise Triton stays ready and its requests hang."""

    def __init__(self, kill_triton: bool) -> None:
        # The stub's command line names its shared memory, which Triton removes only on a clean exit.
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


def on_stop(stop: Callable[[bool], None]) -> None:
    """Call `stop` at each signal to stop, with whether to end the drain that an earlier one began."""
    begun = False

    def handle(number: int, _: object) -> None:
        nonlocal begun
        # A terminal that closes may send SIGHUP twice.
        again, begun = begun and number != signal.SIGHUP, True
        stop(again)

    for number in STOP_SIGNALS:
        # `nohup` has asked for SIGHUP to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


def on_signals(actions: Mapping[int, Callable[[], None]]) -> None:
    """Run each signal's action on a helper thread.

    Python runs ordinary handlers only on the main thread, which is blocked inside Triton between requests.
    """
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
