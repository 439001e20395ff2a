"""What the code that prepares a request knows of workers."""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

from weir_protocol.errors import WeirError

T = TypeVar("T")


class OverLimit(WeirError):
    """A job took too much time, memory or stack."""


class Limit(NamedTuple):
    """What one job may take, and the words for an error, as in "the schema takes over 1 s to compile"."""

    subject: str
    verb: str
    # Of CPU time, so that a busy machine refuses no more than an idle one.
    seconds: float
    # The setting that gives the seconds.
    setting: str
    # On top of what its worker holds already. With 0, the worker's last limit stays.
    megabytes: int
    field: str | None = None

    def over_time(self) -> OverLimit:
        return self._error(f"takes over {self.seconds:.2g} s to {self.verb}", self.setting)

    def over_memory(self) -> OverLimit:
        return self._error(f"takes too much memory to {self.verb}", "max_prepare_mb")

    def over_stack(self) -> OverLimit:
        return self._error(f"is too deep or too large to {self.verb}")

    def _error(self, fault: str, setting: str = "") -> OverLimit:
        named = f" ({setting})" if setting else ""
        return OverLimit(f"{self.subject} {fault}{named}; make it smaller or simpler", self.field)


class Host(Protocol):
    """A worker that keeps a state from one job to the next."""

    def run(self, job: Callable[..., T], *args: Any, limit: Limit) -> T:
        """It waits for no other work, and gives up within a second. After a failure, every job fails."""


class Jobs(Executor):
    """Runs one request's work. This class does so on the calling thread, with no limits.

    A job is a function of its arguments alone, or a method of one of the pool's residents. It may be killed
    and started again, and its arguments and result must be quick to pickle.
    """

    limited = False

    def run(self, job: Callable[..., T], *args: Any, limit: Limit) -> T:
        return job(*args)

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """For the engine's thread, which cannot wait. `work` may run jobs."""
        future: Future[T] = Future()
        future.set_result(work(*args, **kwargs))
        return future

    def check(self) -> None:
        """Raises once nobody waits for the request."""

    def gate(self, name: str, places: int) -> AbstractContextManager[object]:
        """Lets in only so many of one key's requests at a time."""
        return nullcontext()

    def host(self, name: Hashable, setup: Callable[..., object], *args: Any, limit: Limit) -> Host | None:
        """A worker that has run `setup`, until the request ends. Those that ask by one name share it.

        None where there are no workers.
        """
        return None


IN_PROCESS = Jobs()
