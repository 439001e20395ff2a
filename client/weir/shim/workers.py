"""Runs the shim in one process, or in several that accept from the same sockets.

uvicorn's own workers share no memory, outlive a parent that is killed, and keep its port open as they drain.
"""

import gc
import logging
import multiprocessing
import signal
import socket
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from weir.shim.server import Server
from weir_runtime.lifecycle import STOP_SIGNALS, on_stop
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
    on_stop(server.stop)
    if workers > 1:
        return _supervise(server, sockets, workers)
    server.run(sockets)
    return True


def _supervise(server: Server, sockets: list[socket.socket], count: int) -> bool:
    """The workers' parent. It opens no gRPC channel, which would not survive a fork."""
    workers = {number: _start(server, sockets, number) for number in range(1, count + 1)}
    deaths: list[float] = []
    failed = False
    while workers:
        wait([worker.sentinel for worker in workers.values()], _POLL)
        # So that a new worker starts with the last good keys, even if their file is broken by then.
        server.poll()
        for each in sockets if server.stopping else ():
            each.close()
        for number in [number for number, worker in workers.items() if worker.exitcode is not None]:
            code, now = workers.pop(number).exitcode or 0, time.monotonic()
            deaths = [now, *(at for at in deaths if now - at < _DEATHS_SECONDS)]
            # One that ended by itself would do so again.
            if code > 0 or (not server.stopping and len(deaths) > _MOST_DEATHS * count):
                log.error("the workers keep failing, so the shim stops")
                failed = True
                server.stop()
            elif not server.stopping:
                log.error("a worker died (signal %d); starting another", -code)
                workers[number] = _start(server, sockets, number)
    return not failed


def _start(server: Server, sockets: list[socket.socket], number: int) -> BaseProcess:
    def work() -> None:
        # Only the parent counts signals, which may come to the whole group.
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        output = start_logging(number)
        try:
            server.run(sockets)
        except Exception:
            log.exception("a worker failed")
            raise SystemExit(1) from None
        finally:
            output.flush()

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    return worker
