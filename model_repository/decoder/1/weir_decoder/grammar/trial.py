"""Compiles a schema in a child process first, since only a process can be killed if that takes too long.

A schema of a few kilobytes can cost minutes and gigabytes, or overflow llguidance's stack.
"""

import queue
import signal
import subprocess
import sys
from contextlib import suppress

import msgspec

from weir_decoder.grammar.alphabet import byte_tokenizer
from weir_decoder.grammar.checks import checked_matcher
from weir_decoder.grammar.syntax import GrammarSpec
from weir_protocol.errors import WeirError

_DONE = b"done\n"


class TooCostly(WeirError):
    """Compiling took too long, or too much of the stack."""


class TrialCompiler:
    """Safe to share between threads. A child is kept for the next trial, and ends when its input closes."""

    def __init__(self, seconds: float, whitespace: int) -> None:
        self._seconds = seconds
        self._command = [sys.executable, "-P", "-m", __name__, str(seconds), str(whitespace)]
        self._idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()

    def check(self, spec: bytes, field: str) -> None:
        """Raise if the JSON `spec` times out or crashes. Other errors are left for the real compile."""
        child = self._child()
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(spec + b"\n")
            child.stdin.flush()
        if child.stdout.readline() == _DONE:
            self._idle.put(child)
            return
        child.communicate()
        if child.returncode == -signal.SIGPROF:
            why = f"takes over {self._seconds:g} s to compile (max_compile_s); make it smaller or simpler"
            raise TooCostly(why, field)
        if child.returncode in (-signal.SIGSEGV, -signal.SIGABRT):
            raise TooCostly("the schema cannot be compiled: it is too deep or too large", field)
        raise RuntimeError(f"the trial of a schema ended with status {child.returncode}")

    def _child(self) -> subprocess.Popen[bytes]:
        with suppress(queue.Empty):
            while (child := self._idle.get_nowait()).poll() is not None:
                child.communicate()
            return child
        # A panic's message may quote the schema, and so stays out of the log.
        pipe = subprocess.PIPE
        return subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


def _serve(seconds: float, whitespace: int) -> None:
    # The server's own signals must not fail a request that is being drained.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    tokenizer = byte_tokenizer()
    for line in sys.stdin.buffer:
        with suppress(WeirError, RecursionError):
            # It counts CPU time, so a busy machine refuses no more schemas than an idle one.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            checked_matcher(msgspec.json.decode(line, type=GrammarSpec), tokenizer, whitespace)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(_DONE)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(float(sys.argv[1]), int(sys.argv[2]))
