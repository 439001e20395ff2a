"""Child processes that end with the launcher, however it ends."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
# Seconds that the children get to end by themselves.
_GRACE = 6.0


class Children:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._processes: list[subprocess.Popen[str]] = []

    def start(
        self, command: list[str], environment: Mapping[str, str], capture: bool = False
    ) -> subprocess.Popen[str]:
        """Call this before any thread starts, since Python code runs between fork and exec."""
        prctl = ctypes.CDLL(None).prctl
        process = subprocess.Popen(
            command,
            cwd=self._folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if capture else None,
            errors="replace",
            # Its own group keeps Ctrl-C from it, and lets one signal reach its children too.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )
        self._processes.append(process)
        return process

    def stop(self, patiently: bool) -> None:
        deadline = time.monotonic() + (_GRACE if patiently else 0)
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
