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
from loadtest.memory import parts
from loadtest.rig import Rig

_SECONDS = 2
_CROWD = 1200
# Each fault that kills nothing comes once in so many requests, and at least once.
_ROUND = 10_000
# The share of a run in which processes are killed. Memory is compared only after it.
_KILLING_SHARE = 0.1


class Fault(NamedTuple):
    name: str
    inject: Callable[[Rig], None]
    # The error that requests may get meanwhile, as a pattern.
    excuses: str | None = None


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
    (victim := parts(rig.server.process.pid)[part]).kill()
    while victim.is_running() and victim.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.05)
    rig.server.wait_until_healthy()


def _pause(rig: Rig) -> None:
    processes = rig.server.processes()
    for number, seconds in ((signal.SIGSTOP, _SECONDS), (signal.SIGCONT, 1)):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(seconds)
    rig.server.wait_until_healthy()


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
            connection.sendall(b"GET /version HTTP/1.1\r\nHost: localhost\r\n\r\n")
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
            b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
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


_KILLS = [
    *(
        Fault(f"{part} is killed", partial(_kill, part), "is not serving")
        for part in ("decoder", "postprocess", "Triton")
    ),
    # With streams open, it ends Triton.
    Fault("all processes pause", _pause, "is not serving"),
]
_LASTING = [
    # First, since the shim keeps the 10 MB that it takes, which must not count as growth.
    Fault("1,200 connections", _crowd, "too many open connections"),
    Fault("the log is not read", _stall_log),
    Fault("the log's reader has gone", _lose_log),
    Fault("the dump blocks", _block_dump),
    Fault("the dump's disk is full", _fill_disk),
]
# Only new requests are refused. Those under way must go on.
_ENGINE = Fault("the engine restarts", _restart_engine, "no engine is up")
