"""`make soak`: sends mixed requests to a tiny model under faults, checks each reply, and looks for leaks."""

import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from enum import StrEnum
from http.client import HTTPException
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from harness import ROOT
from loadtest import memory
from loadtest.cases import WrongReply
from loadtest.faults import Fault, schedule
from loadtest.report import LEFTOVERS, Injected, Result, Run, misses, table
from loadtest.rig import Rig
from weir_runtime.resources import raise_file_limit

_REMOTE_SHARE = 0.03
_FEWEST_REMOTE = 50
_MEMORY_SAMPLES = 200
_SETTLE_SECONDS = 10
_MISSES_SHOWN = 20


class Backend(StrEnum):
    local = "local"
    remote = "remote"
    both = "both"


def main(
    count: Annotated[int, typer.Option(min=100, help="How many requests to send.")] = 10_000,
    backend: Annotated[Backend, typer.Option(help="With both, 3% go to a mock vLLM.")] = Backend.both,
    faults: Annotated[bool, typer.Option(help="Inject faults.")] = True,
) -> None:
    raise_file_limit()
    shares = {Backend.local: 0, Backend.remote: count, Backend.both: int(count * _REMOTE_SHARE)}
    remote = shares[backend] and max(shares[backend], _FEWEST_REMOTE)
    missed: list[str] = []
    with tempfile.TemporaryDirectory() as model:
        # In a process of its own, which takes torch's memory with it.
        subprocess.run([sys.executable, "-m", "loadtest.model", model], cwd=ROOT, check=True)
        for name, share in ((Backend.local, count - remote), (Backend.remote, remote)):
            if share:
                print(f"\n{share} requests on the {name} backend\n", flush=True)
                missed += _soak(model, share, name == Backend.remote, faults)
    print("", *missed[:_MISSES_SHOWN], sep="\n")
    print(f"Failed, with {len(missed)} misses." if missed else "Passed.")
    raise typer.Exit(bool(missed))


def _soak(model: str, count: int, remote: bool, faults: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, closing(Rig(model, Path(folder), remote)) as rig:
        rig.start()
        run = _run(rig, count, schedule(count, remote) if faults else [])
        metrics = _settled(rig)
        print(*table(run, metrics), sep="\n", flush=True)
        return [*misses(run, count, metrics), *rig.stop()]


def _run(rig: Rig, count: int, faults: list[tuple[int, Fault]]) -> Run:
    run, due, started = Run(), deque(faults), time.monotonic()
    sample_at = {count * step // _MEMORY_SAMPLES for step in range(_MEMORY_SAMPLES // 5, _MEMORY_SAMPLES)}
    injections: list[Future[Injected]] = []
    # One fault at a time.
    with ThreadPoolExecutor(1) as injector:
        for result in swarm(rig.server.url, rig.server.grpc, count):
            run.results.append(result)
            if due and len(run.results) >= due[0][0]:
                injections.append(injector.submit(_inject, rig, due.popleft()[1]))
            if len(run.results) in sample_at and (sizes := memory.sample(rig.server.process.pid)):
                run.memory[len(run.results)] = sizes
            if not len(run.results) % 10_000:
                print(f"{len(run.results)} after {time.monotonic() - started:.0f} s", file=sys.stderr)
    run.faults, run.seconds = [each.result() for each in injections], time.monotonic() - started
    return run


def swarm(*arguments: object) -> Iterator[Result]:
    command = [sys.executable, "-m", "loadtest.swarm", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        yield from map(msgspec.json.Decoder(Result).decode, process.stdout or ())


def _inject(rig: Rig, fault: Fault) -> Injected:
    began, miss = time.monotonic(), ""
    try:
        fault.inject(rig)
    except (WrongReply, OSError, HTTPException, RuntimeError) as error:
        miss = repr(error)
    return Injected(fault.name, fault.excuses, began, time.monotonic(), miss)


def _settled(rig: Rig) -> dict[str, float]:
    """The metrics, once the last abandoned requests have had time to be noticed."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while any((metrics := rig.metrics())[name] for name in LEFTOVERS) and time.monotonic() < deadline:
        time.sleep(0.2)
    return metrics


if __name__ == "__main__":
    typer.run(main)
