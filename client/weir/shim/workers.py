"""Runs the shim in one process, or in several that accept from the same sockets."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import time
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from weir.shim.server import Server
from weir_runtime.lifecycle import END_STREAMS, REFUSE_REQUESTS, STOP_SIGNALS, on_stop
from weir_runtime.logs import start_logging
from weir_runtime.resources import usable_cores

log = logging.getLogger("weir.shim")

# The decoder, postprocess and Triton each need a core before a second worker helps.
_CORES_A_WORKER = 4
# More than the one postprocess can keep busy.
_MOST_BY_DEFAULT = 4
_POLL = 0.1
# More deaths than this for each worker, within so many seconds, end the shim.
_MOST_DEATHS, _DEATHS_SECONDS = 3, 60


def default_workers() -> int:
    return min(max(usable_cores() // _CORES_A_WORKER, 1), _MOST_BY_DEFAULT)


def serve(server: Server, sockets: list[socket.socket], workers: int) -> bool:
    """Returns when the shim has drained, and says whether all went well."""
    # The imports' objects stay, and workers share their pages as long as no collection touches them.
    gc.freeze()
    if workers > 1:
        return _Pool(server, sockets).run(workers)
    on_stop(server.stop)
    server.run(sockets)
    return True


class _Pool:
    """The workers' parent. It opens no gRPC channel, which would not survive a fork."""

    def __init__(self, server: Server, sockets: list[socket.socket]) -> None:
        self._server, self._sockets = server, sockets
        self._workers: dict[int, BaseProcess] = {}
        self._stopping: int | None = None
        self._failed = False
        self._deaths: list[float] = []

    def run(self, count: int) -> bool:
        self._server.parent = os.getpid()
        # Workers inherit these two. They ignore the usual signals, which may come to the whole group and
        # again from here, and would then count twice.
        signal.signal(REFUSE_REQUESTS, lambda *_: self._server.stop())
        signal.signal(END_STREAMS, lambda *_: self._server.stop(at_once=True))
        on_stop(self._stop)
        for number in range(1, count + 1):
            self._start(number)
        while self._workers:
            wait([worker.sentinel for worker in self._workers.values()], _POLL)
            for number, worker in list(self._workers.items()):
                if worker.exitcode is not None:
                    self._ended(number, worker.exitcode)
                elif self._stopping and worker.pid:
                    with suppress(ProcessLookupError):
                        os.kill(worker.pid, self._stopping)
            for each in self._sockets if self._stopping else ():
                each.close()
        return not self._failed

    def _stop(self, at_once: bool = False) -> None:
        self._stopping = END_STREAMS if at_once else self._stopping or REFUSE_REQUESTS

    def _start(self, number: int) -> None:
        self._workers[number] = multiprocessing.get_context("fork").Process(target=self._work, args=[number])
        self._workers[number].start()

    def _work(self, number: int) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        output = start_logging(number)
        try:
            self._server.run(self._sockets)
        except Exception:
            log.exception("a worker failed")
            raise SystemExit(1) from None
        finally:
            output.flush()

    def _ended(self, number: int, code: int) -> None:
        now, count = time.monotonic(), len(self._workers)
        del self._workers[number]
        self._deaths = [now, *(at for at in self._deaths if now - at < _DEATHS_SECONDS)]
        # One that ended by itself would do so again.
        if code > 0 or (not self._stopping and len(self._deaths) > _MOST_DEATHS * count):
            log.error("the workers keep failing, so the shim stops")
            self._failed = True
            self._stop()
        elif not self._stopping:
            log.error("a worker died (signal %d); starting another", -code)
            self._start(number)
