"""Child processes that end with the launcher, however it ends."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
# Seconds that the children get to end by themselves.
_GRACE = 6.0
# Reads the children's groups. An empty line dismisses it; without one, the launcher has been killed.
# The signal that the children then get does not reach a model's process that is still loading.
_UNDERTAKER = f"""
groups=
while read -r group; do [ "$group" ] || exit; groups="$groups -$group"; done
sleep {_GRACE:g}
kill -s KILL -- $groups
rm -rf -- "$0" /dev/shm/"$1"*
"""


class Children:
    """They work in `folder`, and the names of their shared memory start with `memory`."""

    def __init__(self, folder: str, memory: str) -> None:
        self._folder, self._memory = folder, memory
        self._undertaker = subprocess.Popen(
            ["/bin/sh", "-c", _UNDERTAKER, folder, memory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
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
        assert self._undertaker.stdin
        self._undertaker.stdin.write(b"%d\n" % process.pid)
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
        for file in Path("/dev/shm").glob(f"{self._memory}*"):
            file.unlink(missing_ok=True)
        self._undertaker.communicate(b"\n")
