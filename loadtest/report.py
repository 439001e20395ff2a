"""The results of a soak test, and whether it passed."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, get_args

from msgspec import Struct

from loadtest.memory import PROCESSES, growth

Outcome = Literal["right", "left early", "left midway", "wrong", "hung"]

LEFTOVERS = (
    "weir_kv_blocks_used",
    "weir_running_sequences",
    "weir_waiting_sequences",
    "weir_open_streams",
    "weir_open_replies",
)
PARTS = (*PROCESSES, "largest schema trial", "/dev/shm")
# Memory counts as flat if it grows by no more than one of these over the second half of the run. The first is
# half of what 1 KB leaked per request adds over 5,000 requests.
FLAT_BYTES, FLAT_BYTES_A_REQUEST = 2_500_000, 100
# In a shorter run, caches and the allocator may still be filling.
FLAT_FROM = 9_000
# How long after a fault has begun, or after it is over, a request may still get its error.
_ERROR_SECONDS = 10


class Attempt(Struct):
    """One that ended in `unavailable`. The request was then sent again."""

    began: float
    ended: float
    error: str


class Result(Struct):
    number: int
    kind: str
    api: str
    outcome: Outcome
    detail: str = ""
    failed: list[Attempt] = []


class Injected(Struct):
    name: str
    excuses: str | None
    began: float
    ended: float
    # What the fault's own check found wrong.
    miss: str = ""

    def explains(self, attempt: Attempt) -> bool:
        prompt = attempt.ended < max(attempt.began, self.began) + _ERROR_SECONDS
        during = self.began < attempt.ended and attempt.began < self.ended + 1
        return bool(self.excuses and during and prompt and re.search(self.excuses, attempt.error))


class Run(Struct):
    results: list[Result] = []
    # By the number of requests that had ended, which are evenly spaced.
    memory: dict[int, dict[str, int]] = {}
    faults: list[Injected] = []
    seconds: float = 0

    def growth(self, part: str) -> float:
        """Over the second half of the requests."""
        return growth(
            [sizes[part] for at, sizes in self.memory.items() if at >= len(self.results) / 2] or [0]
        )


def misses(run: Run, count: int, metrics: Mapping[str, float]) -> Iterator[str]:
    if len(run.results) != count:
        yield f"{len(run.results)} of {count} requests ended"
    yield from (f"when {fault.name}: {fault.miss}" for fault in run.faults if fault.miss)
    for each in run.results:
        name = f"request {each.number} ({each.kind}, {each.api})"
        if each.outcome in ("wrong", "hung"):
            yield f"{name} was {each.outcome}: {each.detail}"
        for attempt in each.failed:
            if not any(fault.explains(attempt) for fault in run.faults):
                seconds = attempt.ended - attempt.began
                yield f"{name} failed after {seconds:.1f} s, and no fault explains it: {attempt.error}"
    yield from (f"{name} is {metrics[name]:.0f}" for name in LEFTOVERS if metrics[name])
    if count >= FLAT_FROM:
        if metrics["weir_kv_blocks_total"] and not metrics["weir_preemptions_total"]:
            yield "no sequence was preempted"
        if max(run.memory, default=0) < 0.9 * count:
            yield "the memory could not be measured"
        for part in PARTS:
            if (grown := run.growth(part)) > max(FLAT_BYTES, FLAT_BYTES_A_REQUEST * count / 2):
                yield f"the memory of {part} grew by {grown / 1e6:.2f} MB"


def table(run: Run, metrics: Mapping[str, float]) -> Iterator[str]:
    outcomes = get_args(Outcome)
    yield _row("requests", *outcomes)
    counts = Counter((name, each.outcome) for each in run.results for name in (each.kind, each.api, "all"))
    kinds, apis = {each.kind for each in run.results}, {each.api for each in run.results}
    for name in (*sorted(kinds), *sorted(apis), "all"):
        yield _row(name, *(counts[name, outcome] for outcome in outcomes))
    yield from _faults(run)
    yield from _memory(run)
    yield ""
    for name in (*LEFTOVERS, "weir_kv_blocks_total", "weir_preemptions_total", "weir_decoded_tokens_total"):
        yield _row(name, f"{metrics[name]:.0f}")
    yield _row("weir_resubmits_total", f"{metrics['weir_resubmits_total']:.0f}")
    yield _row("seconds", f"{run.seconds:.0f}")


def _faults(run: Run) -> Iterator[str]:
    if run.faults:
        yield "\n" + _row("faults", "times", "seconds", "sent again")
    retried = [each.failed[0] for each in run.results if each.failed]
    for name in dict.fromkeys(fault.name for fault in run.faults):
        same = [fault for fault in run.faults if fault.name == name]
        again = sum(fault.explains(attempt) for fault in same for attempt in retried)
        yield _row(name, len(same), f"{sum(fault.ended - fault.began for fault in same):.0f}", again)


def _memory(run: Run) -> Iterator[str]:
    count, sampled = len(run.results), list(run.memory)
    shown = sorted({min(sampled, key=lambda at: abs(at - count * n / 5)) for n in range(1, 6) if sampled})
    yield "\n" + _row("MB after requests", *shown, "2nd half", "B a request")
    for part in PARTS:
        sizes = (f"{size / 1e6:.2f}" for size in (*(run.memory[at][part] for at in shown), run.growth(part)))
        yield _row(part, *sizes, f"{run.growth(part) / max(count / 2, 1):.0f}")
    if count < FLAT_FROM:
        yield f"Growth is not judged below {FLAT_FROM} requests."


def _row(name: str, *cells: object) -> str:
    return f"{name:26}" + "".join(f"{cell:>12}" for cell in cells)
