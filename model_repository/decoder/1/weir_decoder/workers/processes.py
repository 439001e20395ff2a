"""The decoder's handles on the fork server and on a worker."""

import logging
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from typing import Any, TypeVar, cast

import psutil

from weir_decoder.workers import child
from weir_decoder.workers.jobs import Limit
from weir_protocol.errors import WeirError

log = logging.getLogger("weir")
T = TypeVar("T")

WATCH_SECONDS = 0.025
# Threads do not survive a fork, and the pool runs jobs side by side itself.
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_GONE = (EOFError, ConnectionError)


class ForkServer:
    """Thread-safe. A worker's id stays its own until it is waited for or forgotten."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control, theirs = Pipe()
        # Triton's stub has added the model's folder to the path.
        environment = os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command = [sys.executable, "-P", "-c", f"from {child.__name__} import main; main()"]
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def load(self, build: Callable[..., Sequence[object]], args: tuple[Any, ...]) -> None:
        try:
            self._control.send((build, args))
            self._control.recv()
        except _GONE:
            why = f"the workers' fork server ended at its start, with status {self._process.wait()}"
            raise WeirError(why, code="server_error") from None

    def fork(self, descriptor: int) -> int:
        with self._lock:
            self._control.send((child.FORK, 0))
            send_handle(self._control, descriptor, self._process.pid)
            answer: int | OSError = self._control.recv()
        if isinstance(answer, OSError):
            raise answer
        return answer

    def wait(self, pid: int) -> int:
        """The exit status of a worker that has ended."""
        with self._lock, suppress(EOFError, OSError):
            self._control.send((child.WAIT, pid))
            return int(self._control.recv())
        return -signal.SIGKILL

    def forget(self, pid: int) -> None:
        with self._lock, suppress(OSError):
            self._control.send((child.FORGET, pid))

    def close(self) -> None:
        """The kernel kills its workers with it."""
        self._process.kill()
        self._process.wait()
        with self._lock:
            self._control.close()


class Worker:
    """For one thread at a time. `residents` are the decoder's twins of the objects that the worker has."""

    def __init__(self, server: ForkServer, residents: Sequence[object]) -> None:
        self._server = server
        self._residents = {id(resident): at for at, resident in enumerate(residents)}
        self._connection, theirs = Pipe()
        try:
            with theirs:
                self._process = psutil.Process(server.fork(theirs.fileno()))
                self._born_with = self._own_memory()
        except (EOFError, OSError, psutil.Error) as error:
            why = f"no worker could be started ({type(error).__name__}); try again"
            raise WeirError(why, code="overloaded") from None
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)

    @property
    def alive(self) -> bool:
        """Between jobs, there is nothing to read but the end of a dead worker's pipe."""
        return not (self._connection.closed or self._poller.poll(0))

    @property
    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return float(sum(self._process.cpu_times()[:2]))
        return 0.0

    @property
    def growth(self) -> int:
        """In bytes, since its start."""
        with suppress(psutil.Error):
            return self._own_memory() - self._born_with
        return 0

    def run(self, job: Callable[..., T], args: tuple[Any, ...], limit: Limit, watch: Callable[[], None]) -> T:
        """`watch` is called every `WATCH_SECONDS`. If it raises, the worker is killed."""
        resident = self._residents.get(id(getattr(job, "__self__", None)))
        function = job if resident is None else cast(Any, job).__func__
        try:
            self._connection.send(child.Job(function, resident, args, limit.seconds, limit.megabytes))
            while not self._poller.poll(WATCH_SECONDS * 1000):
                watch()
            outcome = self._connection.recv()
        except (EOFError, OSError):
            raise self._cause_of_death(limit) from None
        except BaseException:
            self.kill()
            raise
        if isinstance(outcome, child.Bug):
            log.error("a worker's job failed\nTraceback:\n%s%s", outcome.traceback, outcome.description)
            self.kill()
            raise WeirError(f"the request could not be prepared: {outcome.description}", code="server_error")
        if isinstance(outcome, WeirError):
            raise outcome
        return cast(T, outcome)

    def lower_priority(self, steps: int) -> None:
        """For good, since only root may raise it again."""
        with suppress(psutil.Error):
            self._process.nice(min(self._process.nice() + steps, 19))

    def kill(self) -> None:
        if not self._connection.closed:
            self._end()
            self._server.forget(self._process.pid)

    def _own_memory(self) -> int:
        memory = self._process.memory_info()
        return int(memory.rss - memory.shared)

    def _end(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()
        self._connection.close()

    def _cause_of_death(self, limit: Limit) -> WeirError:
        self._end()
        status = self._server.wait(self._process.pid)
        if status == -signal.SIGPROF:
            return limit.over_time()
        # Rust aborts where an allocation fails.
        if status in (child.OUT_OF_MEMORY, -signal.SIGABRT):
            return limit.over_memory()
        if status == -signal.SIGSEGV:
            return limit.over_stack()
        log.warning("a worker ended with status %d", status)
        return WeirError(f"the request's worker ended with status {status}; try again", code="server_error")
