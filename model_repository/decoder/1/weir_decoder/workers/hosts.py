"""Workers that keep a state for requests that are running."""

import threading
import time
from collections.abc import Callable, Hashable
from itertools import count
from typing import Any, TypeVar

from weir_decoder.workers.jobs import Limit
from weir_decoder.workers.processes import WATCH_SECONDS, Worker
from weir_protocol.errors import WeirError

T = TypeVar("T")

# For a worker that uses no CPU time. It is counted in looks, so a pause of the whole machine costs only one.
_MOST_LOOKS = int(0.75 / WATCH_SECONDS)


class SharedHost:
    """A `Host`, for any thread."""

    def __init__(self, key: str) -> None:
        # The key that it counts against.
        self.key = key
        self.users = 0
        self.left_at = 0.0
        self.failure: WeirError | None = None
        self.worker: Worker | None = None
        self.starting, self._lock = threading.Lock(), threading.Lock()

    def start(
        self,
        new_worker: Callable[[], Worker],
        setup: Callable[..., object],
        args: tuple[Any, ...],
        limit: Limit,
        check: Callable[[], None],
    ) -> None:
        if self.failure:
            raise self.failure.again()
        worker = new_worker()
        try:
            worker.run(setup, args, limit, check)
        except WeirError as error:
            worker.kill()
            # Any other error is this request's own, and the next one tries again.
            if error.code == "invalid_request":
                self.failure = error.again()
            raise
        self.worker = worker

    def run(self, job: Callable[..., T], *args: Any, limit: Limit) -> T:
        looks = count(1)

        def watch() -> None:
            if next(looks) > _MOST_LOOKS:
                raise limit.over_time()

        with self._lock:
            if self.failure:
                raise self.failure.again()
            assert self.worker
            try:
                return self.worker.run(job, args, limit, watch)
            except WeirError as error:
                self.failure = error.again()
                raise

    def close(self) -> None:
        with self._lock:
            if self.worker:
                self.worker.kill()


class Hosts:
    """Thread-safe. One that no request uses stays for a while, since an agent's next turn will want it."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._lock = threading.Lock()
        self._hosts: dict[Hashable, SharedHost] = {}

    def take(self, name: Hashable, key: str) -> SharedHost:
        """Whoever finds it without a worker gives it one."""
        with self._lock:
            host = self._hosts.get(name)
            if not host or host.failure or (host.worker and not host.users and not host.worker.alive):
                self._drop(name)
                self._make_room(key)
                host = self._hosts[name] = SharedHost(key)
            host.users += 1
            return host

    def give_back(self, host: SharedHost) -> None:
        with self._lock:
            host.users -= 1
            host.left_at = time.monotonic()

    def trim(self, unused_since: float) -> None:
        with self._lock:
            for name, host in list(self._hosts.items()):
                if not host.users and host.left_at <= unused_since:
                    self._drop(name)

    def _make_room(self, key: str) -> None:
        """A key may hold as many as are still free. It cannot wait, since those may wait for its slot."""
        while sum(host.key == key for host in self._hosts.values()) >= self.most - len(self._hosts):
            if not (unused := [name for name, host in self._hosts.items() if not host.users]):
                raise WeirError("too many different large grammars are in use; try again", code="overloaded")
            self._drop(min(unused, key=lambda name: self._hosts[name].left_at))

    def _drop(self, name: Hashable) -> None:
        if host := self._hosts.pop(name, None):
            host.close()
