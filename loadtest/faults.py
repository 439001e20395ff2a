"""What the soak does to its server while the requests run. Each returns once the server is well again."""

import json
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from loadtest.cases import WrongReply
from loadtest.keys import OWN, secret
from loadtest.memory import parts, workers
from loadtest.report import WORKER_ENDED
from loadtest.rig import Rig

_SECONDS = 2
_END_SECONDS = 30
_KEY = f"X-Api-Key: {secret(OWN)}\r\n".encode()
_CROWD = 1200
# Each fault that leaves Triton running comes once in so many requests, and at least once.
_ROUND = 10_000
# The share of a run in which Triton is made to restart. Memory is compared only after it.
_KILLING_SHARE = 0.1


class Fault(NamedTuple):
    name: str
    inject: Callable[[Rig], None]
    # The error that requests may get meanwhile, as a pattern.
    excuses: str | None = None
    # Streams may fall silent meanwhile.
    stalls: bool = False
    # Triton starts again, and its counters with it.
    restarts: bool = False


def schedule(count: int, remote: bool) -> list[tuple[int, Fault]]:
    """Each fault, with the number of requests after which it comes."""
    killing, lasting = _KILLS[: 1 if remote else None], _LASTING + [_ENGINE] * remote
    lasting *= max(count // _ROUND, 1)
    early = count * _KILLING_SHARE
    return [
        *((int(early * (index + 1) / len(killing)), fault) for index, fault in enumerate(killing)),
        *(
            (int(early + (count - early) * (i + 0.5) / len(lasting)), fault)
            for i, fault in enumerate(lasting)
        ),
    ]


def _kill(part: str, rig: Rig) -> None:
    found = parts(rig.server.process.pid)
    found[part].kill()
    _until_restarted(rig, found["Triton"])


def _pause(rig: Rig) -> None:
    """Triton cannot keep its streams through this, so they end and it starts again."""
    triton, processes = parts(rig.server.process.pid)["Triton"], rig.server.processes()
    for number, seconds in ((signal.SIGSTOP, _SECONDS), (signal.SIGCONT, 0)):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(seconds)
    _until_restarted(rig, triton)


def _until_restarted(rig: Rig, triton: psutil.Process) -> None:
    if psutil.wait_procs([triton], _END_SECONDS)[1]:
        raise WrongReply(f"Triton is still there after {_END_SECONDS} s")
    rig.server.wait_until_healthy()


def _kill_workers(rig: Rig) -> None:
    """All at once, so that some are at work."""
    victims = workers(parts(rig.server.process.pid)["decoder"])
    if not victims:
        raise WrongReply("there is no worker to kill")
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    time.sleep(_SECONDS)


def _stall_log(rig: Rig) -> None:
    rig.reader.send_signal(signal.SIGSTOP)
    with open(os.open(rig.pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
        while pipe.write(b"\n" * 512):
            pass
    time.sleep(_SECONDS)
    rig.reader.send_signal(signal.SIGCONT)


def _lose_log(rig: Rig) -> None:
    def end_reader() -> None:
        rig.reader.kill()
        rig.reader.wait()

    try:
        _until_counted(rig, "weir_dropped_log_lines_total", end_reader)
    finally:
        rig.start_reader()


def _fill_disk(rig: Rig) -> None:
    try:
        _until_counted(rig, "weir_dropped_dump_records_total", partial(rig.point_dump_at, Path("/dev/full")))
    finally:
        rig.point_dump_at(rig.folder / "records")


def _until_counted(rig: Rig, counter: str, begin: Callable[[], None]) -> None:
    before = rig.metrics()[counter]
    begin()
    for _ in range(100):
        # In case the soak's own requests have all ended.
        _http_1_0(rig)
        time.sleep(0.2)
        if rig.metrics()[counter] > before:
            return
    raise WrongReply(f"{counter} has not risen")


def _block_dump(rig: Rig) -> None:
    os.mkfifo(blocked := rig.folder / "blocked")
    with open(os.open(blocked, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0):
        rig.point_dump_at(blocked)
        time.sleep(_SECONDS)
        rig.point_dump_at(rig.folder / "records")
    blocked.unlink()


def _crowd(rig: Rig) -> None:
    """More connections than the server may have files."""
    with ExitStack() as stack:
        connections = [stack.enter_context(_connect(rig)) for _ in range(_CROWD)]
        for connection in connections:
            connection.sendall(b"GET /version HTTP/1.1\r\nHost: localhost\r\n%b\r\n" % _KEY)
        for connection in connections:
            with HTTPResponse(connection) as response:
                response.begin()
                if response.status not in (200, 503):
                    raise WrongReply(f"one of the crowd got {response.status}")
    time.sleep(0.5)


def _http_1_0(rig: Rig) -> None:
    body = json.dumps({"prompt": "Hi", "replay": {"text": "Fine."}, "stream": True}).encode()
    with _connect(rig) as connection, connection.makefile("rb") as reply:
        connection.sendall(
            b"POST /v1/completions HTTP/1.0\r\n%bContent-Length: %d\r\n\r\n%b" % (_KEY, len(body), body)
        )
        events = reply.read().partition(b"\r\n\r\n")[2]
    if not (events.startswith((b"data: {", b": ping")) and events.endswith(b"data: [DONE]\n\n")):
        raise WrongReply(f"an HTTP/1.0 client got {events!r}")


def _restart_engine(rig: Rig) -> None:
    rig.engine.process.kill()
    rig.engine.process.wait()
    rig.start_engine()
    rig.server.wait_until_healthy()


def _connect(rig: Rig) -> socket.socket:
    return socket.create_connection(("127.0.0.1", urlsplit(rig.server.url).port), timeout=50)


_restarting = partial(Fault, excuses="is not serving", stalls=True, restarts=True)
_KILLS = [
    *(
        _restarting(f"{part} is killed", partial(_kill, part))
        for part in ("decoder", "postprocess", "Triton")
    ),
    _restarting("all processes pause", _pause),
]
_LASTING = [
    # First, since the shim keeps the 10 MB that it takes, which must not count as growth.
    Fault("1,200 connections", _crowd, "too many open connections"),
    Fault("the workers are killed", _kill_workers, WORKER_ENDED),
    Fault("the log is not read", _stall_log),
    Fault("the log's reader has gone", _lose_log),
    Fault("the dump blocks", _block_dump),
    Fault("the dump's disk is full", _fill_disk),
]
# Only new requests are refused. Those under way must go on.
_ENGINE = Fault("the engine restarts", _restart_engine, "no engine is up", stalls=True)
