"""Child processes that end with the launcher, however it ends."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
# How long a child gets to exit after SIGTERM.
GRACE_SECONDS = 6.0
# Cleans up after a child, given its folder, its grace and the start of its shared memory's names. It reads
# the child's process group from stdin, and then waits for an empty line, or for EOF if the launcher is
# killed. The parent-death signal alone does not reach the child's own children.
_CLEANUP_SCRIPT = """
read -r group
if ! read -r _; then sleep "$1"; kill -s KILL -- "-$group"; rm -rf -- "$0"; fi
[ -z "$2" ] || rm -f -- /dev/shm/"$2"*
"""


class Child:
    """A process that runs in `folder`. If the launcher is killed, one that `drains` gets SIGTERM first."""

    def __init__(
        self,
        command: list[str],
        environment: Mapping[str, str],
        folder: str,
        *,
        drains: bool = False,
        capture: bool = False,
        shm_prefix: str = "",
    ) -> None:
        self._cleanup = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, folder, f"{GRACE_SECONDS * drains:g}", shm_prefix],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        prctl, last_signal = ctypes.CDLL(None).prctl, int(signal.SIGTERM if drains else signal.SIGKILL)
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if capture else None,
            errors="replace",
            # A separate process group shields it from Ctrl-C, and lets one signal reach its children too.
            start_new_session=True,
            # This takes no lock, so the launcher's other threads cannot block it.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, last_signal),
        )
        assert self._cleanup.stdin
        self._cleanup.stdin.write(b"%d\n" % self.process.pid)

    def stop(self, grace: float = 0) -> None:
        if self._cleanup.returncode is not None:
            return
        if grace:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._cleanup.communicate(b"\n")
