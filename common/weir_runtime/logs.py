"""Logging that never includes a user's text, and never waits for its reader."""

import io
import logging
import mmap
import os
import select
import stat
import sys
import traceback
from typing import Any

from weir_protocol.errors import WeirError
from weir_runtime.spool import Spool

DROPPED_LINES = "weir_dropped_log_lines_total"
DROPPED_LINES_HELP = "Log lines that could not be written"
MOST_WORKERS = 64

# These exceptions describe the machine or tensors. Others, such as KeyError, may quote a prompt.
_QUOTABLE = (RuntimeError, MemoryError, OSError)
_BUFFER_BYTES = 1 << 20
_EXIT_SECONDS = 1.0
_STDERR = 2
# A count for this process and for each worker that it forks, in memory that they share.
_dropped = memoryview(mmap.mmap(-1, 8 * (1 + MOST_WORKERS))).cast("Q")


def describe(error: BaseException) -> str:
    """An unexpected exception, in words that are safe for a log and for another client."""
    name = type(error).__name__
    return f"{name}: {error}" if isinstance(error, _QUOTABLE) else name


def as_error(fault: BaseException, what: str) -> WeirError:
    """The error for a client. A fault that was not meant for one goes to the log too."""
    if isinstance(fault, WeirError):
        return fault
    logging.getLogger("weir").error(what, exc_info=fault)
    return WeirError(f"{what}: {describe(fault)}", code="server_error")


def dropped_lines() -> int:
    return sum(_dropped)


class _Formatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return "".join(["Traceback:\n", *traceback.format_tb(ei[2]), describe(ei[1])])


class Output(logging.Handler):
    """Lines for a file descriptor. It bypasses Python's streams, whose lock a blocked write would hold."""

    def __init__(self, descriptor: int = _STDERR, worker: int = 0) -> None:
        super().__init__()
        self.setFormatter(_Formatter("%(asctime)s %(name)s: %(message)s"))
        self._descriptor, self._worker = descriptor, worker
        self._unreported = 0
        # A file has no reader to wait for, so it gets each line at once, even the last before a crash.
        self._to_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._spool = Spool(_BUFFER_BYTES, self._count)

    def say(self, line: str) -> None:
        self.write(f"{line}\n")

    def write(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        if not self._to_file:
            self._spool.put(lambda: self._write(data), len(data))
            return
        try:
            self._write(data)
        except OSError:
            self._count()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.say(self.format(record))
        except Exception:
            self._count()

    def flush(self) -> None:
        """`logging` calls this at exit."""
        self._spool.flush(_EXIT_SECONDS)

    def _count(self) -> None:
        _dropped[self._worker] += 1
        self._unreported += 1

    def _write(self, data: bytes) -> None:
        if lost := self._unreported:
            data = b"weir: %d lines of this log were dropped\n%b" % (lost, data)
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
        self._unreported = max(self._unreported - lost, 0)


class _Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, output: Output) -> None:
        self._output = output

    def write(self, text: str) -> int:
        self._output.write(text)
        return len(text)


def start_logging(worker: int = 0) -> Output:
    """A forked worker calls it again, with its number from 1."""
    # If a standard stream is closed, the next file or socket would get its number, and then the log.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(spare, True)
    os.close(spare)
    output = Output(worker=worker)
    logging.basicConfig(handlers=[output], force=bool(worker))
    logging.getLogger("weir").setLevel(logging.INFO)
    if not os.isatty(_STDERR):
        # Libraries write their warnings and progress there, and would block or raise.
        replaced, sys.stderr = sys.stderr, _Stream(output)
        for logger in list(logging.root.manager.loggerDict.values()):
            for handler in getattr(logger, "handlers", ()):
                if isinstance(handler, logging.StreamHandler) and handler.stream is replaced:
                    handler.stream = sys.stderr
    return output
