"""Gives jobs to workers, so that a quick one never waits for slow ones.

Nothing tells in advance what a job will cost. Each starts in a quick lane, and one that proves slow moves to
a slow lane, and later to a lower priority. If no lane is free it is killed, and starts again when one is.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from weir_decoder.workers.hosts import Hosts, SharedHost
from weir_decoder.workers.jobs import Host, Jobs, Limit
from weir_decoder.workers.lanes import Lanes
from weir_decoder.workers.processes import WATCH_SECONDS, ForkServer, Worker
from weir_protocol.errors import Abandoned, WeirError
from weir_protocol.keys import Key
from weir_runtime.resources import usable_cores, usable_memory

T = TypeVar("T")

# CPU time in a quick lane, and time on the clock for a worker that gets no CPU.
_QUICK_SECONDS, _QUICK_WAIT = 0.1, 2.0
# Only then, since that worker cannot be used again, and a first job may take this long to fill its caches.
_NICE, _NICE_AFTER_SECONDS = 5, 0.4
_MOST_CORES = 32
# The share of the machine's memory that slow jobs may take, if each reaches its limit.
_MEMORY_SHARE = 0.25
# A host mostly takes a tenth of this, beside what it shares with the others.
_BYTES_A_HOST, _FEWEST_HOSTS, _MOST_HOSTS = 256 << 20, 32, 512
# All idle workers but one end after this long, or up to twice as long.
_IDLE_SECONDS = 5.0
# That one is replaced if it has grown by this many bytes.
_MOST_GROWTH = 16 << 20
# These threads only wait, for workers or downloads. Admission control is what limits their number.
_MOST_THREADS = 1 << 16


class _GaveWay(Exception):
    """A job was killed, to start again."""


class WorkerPool:
    """Thread-safe. Making one starts the fork server, which gets ready while the model loads."""

    def __init__(self, megabytes: int, cores: int | None = None) -> None:
        """`megabytes` is the most that one job takes."""
        cores = cores or min(usable_cores(), _MOST_CORES)
        memory = usable_memory().total
        fitting = int(memory * _MEMORY_SHARE) // (megabytes << 20)
        self.quick, self.slow = Lanes(cores + 1), Lanes(max(min(cores + 1, fitting), 2))
        self.threads = ThreadPoolExecutor(_MOST_THREADS, "weir-request")
        self.hosts = Hosts(min(max(memory // _BYTES_A_HOST, _FEWEST_HOSTS), _MOST_HOSTS))
        self._gates: WeakValueDictionary[Hashable, Lanes] = WeakValueDictionary()
        # Each with the time at which it was last used, oldest first.
        self._idle: list[tuple[Worker, float]] = []
        self._lock, self._starting = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._server = ForkServer()

    def start(
        self,
        residents: Sequence[object],
        build: Callable[..., Sequence[object]],
        args: tuple[Any, ...],
    ) -> None:
        """In the fork server, `build(*args)` makes the twins of the `residents`."""
        self._residents, self._build, self._args = residents, build, args
        self._server.load(build, args)
        self.give_back(self.new_worker())
        threading.Thread(target=self._tend, name="weir-workers", daemon=True).start()

    def close(self) -> None:
        """Jobs that are running fail."""
        self._closed.set()
        with self._starting:
            self._server.close()
        self.threads.shutdown()

    def new_worker(self) -> Worker:
        with self._starting:
            if self._closed.is_set():
                raise WeirError("the server is stopping", code="unavailable")
            if not self._server.alive:
                self._server.close()
                self._server = ForkServer()
                self._server.load(self._build, self._args)
            return Worker(self._server, self._residents)

    def take(self) -> Worker:
        """The one that was used last, whose caches are warm."""
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()[0]).alive:
                    return worker
                worker.kill()
        return self.new_worker()

    def give_back(self, worker: Worker) -> None:
        if worker.alive:
            with self._lock:
                self._idle.append((worker, time.monotonic()))
        else:
            worker.kill()

    def keep_one_ready(self) -> None:
        """So that the next request does not wait for a fork."""
        if not self._idle:
            with suppress(WeirError):
                self.give_back(self.new_worker())

    def gate(self, name: Hashable, places: int) -> Lanes:
        with self._lock:
            return self._gates.setdefault(name, Lanes(places))

    def _tend(self) -> None:
        while not self._closed.wait(_IDLE_SECONDS):
            since = time.monotonic() - _IDLE_SECONDS
            with self._lock:
                while self._idle and self._idle[0][1] < since:
                    if (
                        len(self._idle) == 1
                        and self._idle[0][0].alive
                        and self._idle[0][0].growth < _MOST_GROWTH
                    ):
                        break
                    self._idle.pop(0)[0].kill()
            self.hosts.trim(since)
            self.keep_one_ready()


class PooledJobs(Jobs):
    """One request's jobs, for any thread. `watch` raises once nobody waits for it."""

    limited = True

    def __init__(self, pool: WorkerPool, key: Key, watch: Callable[[], None]) -> None:
        self._pool, self._key, self.watch = pool, key, watch
        self._lock = threading.Lock()
        self._hosts: list[SharedHost] = []
        self._ended = False

    def end(self) -> None:
        """Stops its jobs, and gives back its hosts."""
        with self._lock:
            self._ended, hosts, self._hosts = True, self._hosts, []
        for host in hosts:
            self._pool.hosts.give_back(host)

    def check(self) -> None:
        if self._ended:
            raise Abandoned
        self.watch()

    def run(self, job: Callable[..., T], *args: Any, limit: Limit) -> T:
        run = _Run(self._pool, self._key, self.check)
        try:
            while True:
                with suppress(_GaveWay):
                    return run.attempt(job, args, limit)
        finally:
            run.leave()

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._pool.threads.submit(work, *args, **kwargs)

    @contextmanager
    def gate(self, name: str, places: int) -> Iterator[None]:
        lanes = self._pool.gate((name, self._key.name), places)
        ticket = lanes.enter(self._key)
        try:
            ticket.wait(self.check)
            yield
        finally:
            lanes.leave(ticket)

    def host(self, name: Hashable, setup: Callable[..., object], *args: Any, limit: Limit) -> Host:
        with self._lock:
            if self._ended:
                raise Abandoned
            self._hosts.append(host := self._pool.hosts.take(name, self._key.name))
        if not host.worker:
            # Not in a slow lane, since the engine will wait for this worker and its priority must stay.
            with host.starting, self.gate("host", 2):
                if not host.worker:
                    host.start(self._pool.new_worker, setup, args, limit, self.check)
        return host


class _Run:
    """One job's way through the lanes."""

    def __init__(self, pool: WorkerPool, key: Key, check: Callable[[], None]) -> None:
        self._pool, self._check = pool, check
        self._lanes = pool.quick
        self._ticket = self._lanes.enter(key)

    def attempt(self, job: Callable[..., T], args: tuple[Any, ...], limit: Limit) -> T:
        self._ticket.wait(self._check)
        self._worker = worker = self._pool.take()
        self._looks, self._lowered = 0, False
        try:
            return worker.run(job, args, limit, self._watch)
        finally:
            if self._lowered:
                worker.kill()
            self._pool.give_back(worker)

    def leave(self) -> None:
        self._lanes.leave(self._ticket)

    def _watch(self) -> None:
        self._check()
        self._looks += 1
        # Most jobs end before the first look, and so nobody reads their worker's clock.
        if self._looks == 1:
            self._began = self._worker.cpu_seconds - WATCH_SECONDS
        used = self._worker.cpu_seconds - self._began
        is_slow = used >= _QUICK_SECONDS or self._looks * WATCH_SECONDS >= _QUICK_WAIT
        if is_slow if self._lanes is self._pool.quick else self._ticket.evicted:
            self._join_slow_lanes()
            if not self._ticket.granted.is_set():
                raise _GaveWay
        if used >= _NICE_AFTER_SECONDS and not self._lowered:
            self._lowered = True
            self._worker.lower_priority(_NICE)
            self._pool.keep_one_ready()

    def _join_slow_lanes(self) -> None:
        self.leave()
        self._lanes = self._pool.slow
        self._ticket = self._lanes.enter(self._ticket.key)
