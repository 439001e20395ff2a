"""Logging that never includes a user's text, and never waits for its reader."""

import io
import logging
import mmap
import os
import select
import stat
import sys
import time
import traceback
from contextlib import suppress
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue
from typing import Any

from weir_protocol.errors import WeirError
from weir_runtime.metrics import Metric

DROPPED_LINES = Metric(
    "weir_dropped_log_lines_total", "COUNTER", "Log lines that could not be written", "process"
)
MOST_WORKERS = 64

# These exceptions describe the machine or tensors. Others, such as KeyError, may quote a prompt.
_QUOTABLE = (RuntimeError, MemoryError, OSError)
_MOST_LINES = 4096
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


class _Writer(QueueListener):
    """It bypasses Python's streams and handlers, whose locks a blocked write would hold at exit."""

    def __init__(self, queue: SimpleQueue[logging.LogRecord], descriptor: int, worker: int) -> None:
        super().__init__(queue)
        self._descriptor, self._worker = descriptor, worker
        self._reported = _dropped[worker]

    def handle(self, record: logging.LogRecord) -> None:
        data, dropped = record.getMessage().encode(errors="backslashreplace"), _dropped[self._worker]
        if dropped > self._reported:
            data = b"weir: %d lines of this log were dropped\n%b" % (dropped - self._reported, data)
        try:
            while data:
                select.select([], [self._descriptor], [])
                with suppress(BlockingIOError):
                    data = data[os.write(self._descriptor, data) :]
            self._reported = dropped
        except OSError:
            _dropped[self._worker] += 1


class Output(QueueHandler):
    """Lines for a file descriptor. Those that find the queue full, or cannot be written, are counted."""

    queue: SimpleQueue[logging.LogRecord]

    def __init__(self, descriptor: int = _STDERR, worker: int = 0) -> None:
        super().__init__(SimpleQueue())
        self.setFormatter(_Formatter("%(asctime)s %(name)s: %(message)s"))
        self._writer, self._worker = _Writer(self.queue, descriptor, worker), worker
        # A file has no reader to wait for, so it gets each line at once, even the last before a crash.
        self._to_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if not self._to_file:
            self._writer.start()

    def say(self, line: str) -> None:
        self.write(f"{line}\n")

    def write(self, text: str) -> None:
        self.enqueue(logging.makeLogRecord({"msg": text}))

    def prepare(self, record: logging.LogRecord) -> logging.LogRecord:
        return logging.makeLogRecord({"msg": f"{self.format(record)}\n"})

    def enqueue(self, record: logging.LogRecord) -> None:
        if self._to_file:
            self._writer.handle(record)
        elif self.queue.qsize() < _MOST_LINES:
            self.queue.put(record)
        else:
            _dropped[self._worker] += 1

    def flush(self) -> None:
        """`logging` calls it at exit. Once the writer has taken the empty text, all before are written."""
        self.write("")
        deadline = time.monotonic() + _EXIT_SECONDS
        while not self.queue.empty() and time.monotonic() < deadline:
            time.sleep(0.01)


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
