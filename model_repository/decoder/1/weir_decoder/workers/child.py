"""The fork server, and the workers that it forks.

The decoder itself cannot fork, with its threads and perhaps CUDA. The standard library's fork server would
import `__main__` again, which Triton's stub lacks, and needs a writable folder for its socket.
"""

import ctypes
import gc
import logging
import mmap
import os
import pickle
import resource
import signal
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from weir_protocol.errors import WeirError
from weir_runtime.logs import describe

FORK, WAIT, FORGET = range(3)
# The exit status after a `MemoryError`.
OUT_OF_MEMORY = 3

_PR_SET_PDEATHSIG = 1
_REAP_SECONDS = 0.05


class Job(NamedTuple):
    function: Callable[..., Any]
    # The index of the resident whose method it is.
    resident: int | None
    args: tuple[Any, ...]
    seconds: float
    megabytes: int


class Bug(NamedTuple):
    """An unexpected exception, without its message, which may quote a prompt."""

    description: str
    traceback: str


def _serve_forks(control: Connection) -> None:
    """Until the decoder's end of `control` closes, which even SIGKILL does."""
    build, args = control.recv()
    residents = build(*args)
    del args
    # A panic's message may quote a request.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    libc = ctypes.CDLL(None)
    # A collection in a worker would otherwise copy every page that it shares.
    gc.collect()
    gc.freeze()
    with suppress(AttributeError):
        libc.malloc_trim(0)
    control.send(None)
    parent, dying = os.getpid(), set[int]()
    while True:
        dying = {pid for pid in dying if not os.waitpid(pid, os.WNOHANG)[0]}
        if not control.poll(_REAP_SECONDS if dying else None):
            continue
        command, pid = control.recv()
        if command == FORGET:
            dying.add(pid)
        elif command == WAIT:
            control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        else:
            with Connection(recv_handle(control)) as connection:
                try:
                    pid = os.fork()
                except OSError as error:
                    control.send(error)
                    continue
                if not pid:
                    control.close()
                    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                    _work(connection, residents, parent)
            control.send(pid)


def _work(connection: Connection, residents: Sequence[object], parent: int) -> NoReturn:
    try:
        # Where memory runs out, the kernel is to end a worker and not the engine.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        sizes = os.open("/proc/self/statm", os.O_RDONLY)
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        while os.getppid() == parent:
            job: Job = connection.recv()
            if job.megabytes:
                most = int(os.pread(sizes, 256, 0).split()[5]) * mmap.PAGESIZE + (job.megabytes << 20)
                most = most if ceiling == resource.RLIM_INFINITY else min(most, ceiling)
                resource.setrlimit(resource.RLIMIT_DATA, (most, ceiling))
            # Its signal has no handler, and so ends the process even inside a library's call.
            signal.setitimer(signal.ITIMER_PROF, job.seconds)
            outcome = _outcome(job, residents)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send_bytes(outcome)
            del job, outcome
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    finally:
        os._exit(0)


def _outcome(job: Job, residents: Sequence[object]) -> bytes:
    """Its result, its `WeirError` or a `Bug`."""
    args = job.args if job.resident is None else (residents[job.resident], *job.args)
    try:
        return pickle.dumps(job.function(*args), pickle.HIGHEST_PROTOCOL)
    except WeirError as error:
        return pickle.dumps(error)
    except RecursionError:
        return pickle.dumps(WeirError("the request is nested too deeply"))
    except MemoryError:
        raise
    except BaseException as error:  # A panic in a Rust library is no `Exception`.
        return pickle.dumps(Bug(describe(error), "".join(traceback.format_tb(error.__traceback__))))


def main() -> None:
    """Its standard input is a socket to the decoder."""
    # A signal to the server's whole group must not fail the requests that are being drained.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The decoder has logged all that loading has to say.
    logging.disable()
    with suppress(EOFError, ConnectionError):
        _serve_forks(Connection(0))
    os._exit(0)
