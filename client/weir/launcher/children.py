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
# How long the children get to exit after SIGTERM.
_GRACE_SECONDS = 6.0
# Cleans up if the launcher is killed. It reads process group ids from stdin, where an empty line means a
# normal exit. At EOF it kills the groups, because the parent-death signal does not reach a model process that
# is still loading.
_CLEANUP_SCRIPT = f"""
groups=
while read -r group; do [ "$group" ] || exit; groups="$groups -$group"; done
sleep {_GRACE_SECONDS:g}
kill -s KILL -- $groups
rm -rf -- "$0" /dev/shm/"$1"*
"""


class Children:
    """The child processes. They run in `folder`, and their shared memory's names start with `shm_prefix`."""

    def __init__(self, folder: str, shm_prefix: str) -> None:
        self._folder, self._shm_prefix = folder, shm_prefix
        self._cleanup = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, folder, shm_prefix],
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
            # A separate process group shields it from Ctrl-C, and lets one signal reach its children too.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )
        self._processes.append(process)
        assert self._cleanup.stdin
        self._cleanup.stdin.write(b"%d\n" % process.pid)
        return process

    def stop(self, patiently: bool) -> None:
        deadline = time.monotonic() + (_GRACE_SECONDS if patiently else 0)
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for file in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            file.unlink(missing_ok=True)
        self._cleanup.communicate(b"\n")
