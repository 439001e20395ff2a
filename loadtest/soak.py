"""`make soak`: sends mixed requests to a tiny model under faults, checks each reply, and looks for leaks."""

import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from harness import ROOT
from harness.servers import get
from harness.witness import Witness
from loadtest import keys, memory
from loadtest.faults import Fault, schedule
from loadtest.report import LEFTOVERS, SILENCE_SECONDS, Injected, Result, Run, misses, summary, table
from loadtest.rig import Rig
from weir_runtime.resources import raise_file_limit

_REMOTE_SHARE = 0.03
_FEWEST_REMOTE = 50
_MEMORY_SAMPLES = 200
_SETTLE_SECONDS = 10
_PROGRESS_EVERY = 2000


class Backend(StrEnum):
    local = "local"
    remote = "remote"
    both = "both"


def main(
    count: Annotated[int, typer.Option(min=100, help="How many requests to send.")] = 10_000,
    backend: Annotated[Backend, typer.Option(help="With both, 3% go to a mock vLLM.")] = Backend.both,
    faults: Annotated[bool, typer.Option(help="Inject faults.")] = True,
    silence: Annotated[float, typer.Option(help="Seconds for which a stream may pause.")] = SILENCE_SECONDS,
) -> None:
    raise_file_limit()
    shares = {Backend.local: 0, Backend.remote: count, Backend.both: int(count * _REMOTE_SHARE)}
    remote = shares[backend] and max(shares[backend], _FEWEST_REMOTE)
    missed: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        models = {Backend.remote: f"{folder}/blind", Backend.local: f"{folder}/seeing"}
        # In a process of its own, which takes torch's memory with it.
        subprocess.run([sys.executable, "-m", "loadtest.model", *models.values()], cwd=ROOT, check=True)
        for name, share in ((Backend.local, count - remote), (Backend.remote, remote)):
            if share:
                print(f"\n{share} requests on the {name} backend\n", flush=True)
                found = list(_soak(models[name], share, name == Backend.remote, faults, silence))
                print("", *summary(found), sep="\n", flush=True)
                missed += found
    print(f"Failed, with {len(missed)} misses." if missed else "Passed.")
    raise typer.Exit(bool(missed))


def _soak(model: str, count: int, remote: bool, faults: bool, silence: float) -> Iterator[str]:
    """Prints its table, and yields its misses."""
    with tempfile.TemporaryDirectory() as folder, closing(Rig(model, Path(folder), remote)) as rig:
        run, metrics = Run(), defaultdict[str, float](float)

        def send() -> Iterator[str]:
            rig.start()
            _run(rig, run, count, schedule(count, remote) if faults else [])
            metrics.update(_settled(rig))
            yield from keys.out_of_bounds(keys.by_key(get(f"{rig.server.url}/metrics")), run.request_bounds())
            yield from keys.audit(rig.server.url)

        yield from _even_if_it_breaks(send())
        print(*table(run, metrics), sep="\n", flush=True)
        yield from misses(run, count, metrics, silence)
        yield from _even_if_it_breaks(rig.stop())


def _even_if_it_breaks(checks: Iterator[str]) -> Iterator[str]:
    """A server that has died must not cost a long run its report."""
    try:
        yield from checks
    except Exception:
        yield f"the soak could not go on: {traceback.format_exc()}"


def _run(rig: Rig, run: Run, count: int, faults: list[tuple[int, Fault]]) -> None:
    due, started = deque(faults), time.monotonic()
    sample_at = {count * step // _MEMORY_SAMPLES for step in range(_MEMORY_SAMPLES // 5, _MEMORY_SAMPLES)}
    witness = Witness(rig.server.url, keys.secret(keys.OWN))
    run.silences = witness.silences
    # One fault at a time.
    with witness, ThreadPoolExecutor(1) as injector:
        for result in swarm(rig.server.url, rig.server.grpc, count, *(() if rig.remote else ["--images"])):
            run.results.append(result)
            done, run.seconds = len(run.results), time.monotonic() - started
            if due and done >= due[0][0]:
                injector.submit(_inject, rig, run, due.popleft()[1])
            if done in sample_at and (sizes := memory.sample(rig.server.process.pid)):
                run.memory[done] = sizes
            if not done % _PROGRESS_EVERY:
                bad = sum(each.outcome in ("wrong", "hung") for each in run.results)
                print(f"{done} after {run.seconds:.0f} s, {bad} wrong or hung", file=sys.stderr)
            if rig.server.process.poll() is not None:
                raise RuntimeError(f"the server has exited. Its log ends:\n{rig.server.log[-4000:]}")


def swarm(*arguments: object) -> Iterator[Result]:
    command = [sys.executable, "-m", "loadtest.swarm", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            yield from map(msgspec.json.Decoder(Result).decode, process.stdout or ())
        finally:
            process.kill()


def _inject(rig: Rig, run: Run, fault: Fault) -> None:
    began, miss = time.monotonic(), ""
    try:
        fault.inject(rig)
    except Exception as error:
        miss = repr(error)
    run.faults.append(
        Injected(fault.name, fault.excuses, began, time.monotonic(), miss, fault.stalls, fault.restarts)
    )


def _settled(rig: Rig) -> dict[str, float]:
    """The metrics, once the last abandoned requests have had time to be noticed."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while any((metrics := rig.metrics())[name] for name in LEFTOVERS) and time.monotonic() < deadline:
        time.sleep(0.2)
    return metrics


if __name__ == "__main__":
    typer.run(main)
