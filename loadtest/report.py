"""The results of a soak test, and whether it passed."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, get_args

from msgspec import Struct

from harness.witness import Silence
from loadtest.keys import TEAMS
from loadtest.memory import PARTS, growth

Outcome = Literal["right", "refused", "left early", "left midway", "wrong", "hung"]

LEFTOVERS = (
    "weir_kv_blocks_used",
    "weir_running_sequences",
    "weir_waiting_sequences",
    "weir_open_streams",
    "weir_open_replies",
)
# Memory counts as flat if it grows by no more than one of these over the second half of the run. The first is
# half of what 1 KB leaked per request adds over 5,000 requests.
FLAT_BYTES, FLAT_BYTES_A_REQUEST = 2_500_000, 100
# Workers come and go with the load, and each has a few tens of megabytes of its own.
WORKERS_FLAT_BYTES = 50_000_000
# In a shorter run, caches and the allocator may still be filling.
FLAT_FROM = 9_000
# How long after a fault has begun, or after it is over, a request may still get its error.
_ERROR_SECONDS = 10
# What a request is told when its worker is killed.
WORKER_ENDED = "worker ended"
_QUEUE_FULL = "the queue is full"
# The witness's longest silence within a stream, and its longest wait for a stream's first token.
SILENCE_SECONDS, FIRST_TOKEN_SECONDS = 1, 5
_KIND_LENGTH, _SHOWN_OF_A_KIND = 70, 3


class Attempt(Struct):
    """One that found the server away or its queue full, or lost its worker. It was then sent again."""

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
    key: str = ""
    hostile: bool = False
    # Each is a request to the decoder.
    prompts: int = 1
    began: float = 0
    ended: float = 0


class Injected(Struct):
    name: str
    excuses: str | None
    began: float
    ended: float
    # What the fault's own check found wrong.
    miss: str = ""
    stalls: bool = False
    restarts: bool = False

    def explains(self, attempt: Attempt) -> bool:
        prompt = attempt.ended < max(attempt.began, self.began) + _ERROR_SECONDS
        during = self.began < attempt.ended and attempt.began < self.ended + 1
        return bool(self.excuses and during and prompt and re.search(self.excuses, attempt.error))

    def explains_silence(self, silence: Silence) -> bool:
        if self.stalls:
            return self.began < silence.ended and silence.began < self.ended + 1
        return self.explains(Attempt(silence.began, silence.ended, silence.error))


class Run(Struct):
    results: list[Result] = []
    # By the number of requests that had ended, which are evenly spaced.
    memory: dict[int, dict[str, int]] = {}
    faults: list[Injected] = []
    seconds: float = 0
    # The witness's.
    silences: list[Silence] = []

    def unexplained_silences(self) -> list[Silence]:
        return [each for each in self.silences if not any(f.explains_silence(each) for f in self.faults)]

    def floods(self) -> list[tuple[str, float, float]]:
        """When a key filled its share of the queue, with one request of many prompts."""
        return [
            (each.key, attempt.began, attempt.ended)
            for each in self.results
            if each.prompts > 1
            for attempt in (*each.failed, Attempt(each.began, each.ended, ""))
        ]

    def beside(self, silence: Silence) -> list[str]:
        """The hostile requests and the faults of that time."""
        others = [(each.kind, each.began, each.ended) for each in self.results if each.hostile]
        others += [(fault.name, fault.began, fault.ended) for fault in self.faults]
        return sorted(
            {name for name, began, ended in others if began < silence.ended and silence.began < ended}
        )

    def request_bounds(self) -> dict[str, tuple[int, int]]:
        """By key, the fewest and the most that the decoder can have seen since it last started."""
        restarts = [(fault.began, fault.ended) for fault in self.faults if fault.restarts]
        down, up = max(restarts, default=(-math.inf, -math.inf))
        fewest, most = Counter[str](), Counter[str]()
        for each in self.results:
            if each.began > up and each.outcome in ("right", "left midway") and each.kind != "refused":
                fewest[each.key] += each.prompts
            if each.ended > down:
                most[each.key] += each.prompts * (1 + sum(attempt.ended > up - 1 for attempt in each.failed))
        return {name: (fewest[name], most[name]) for name in TEAMS}

    def growth(self, part: str) -> float:
        """Over the second half of the requests."""
        return growth(
            [sizes[part] for at, sizes in self.memory.items() if at >= len(self.results) / 2] or [0], part
        )


def misses(
    run: Run, count: int, metrics: Mapping[str, float], silent: float = SILENCE_SECONDS
) -> Iterator[str]:
    if len(run.results) != count:
        yield f"{len(run.results)} of {count} requests ended"
    yield from (f"when {fault.name}: {fault.miss}" for fault in run.faults if fault.miss)
    floods = run.floods()
    for each in run.results:
        name = f"request {each.number} ({each.kind}, {each.api})"
        if each.outcome in ("wrong", "hung"):
            yield f"{name} was {each.outcome}: {each.detail}"
        for attempt in each.failed:
            own_fault = _QUEUE_FULL in attempt.error and any(
                key == each.key and began < attempt.ended and attempt.began < ended + 1
                for key, began, ended in floods
            )
            if not (own_fault or any(fault.explains(attempt) for fault in run.faults)):
                seconds = attempt.ended - attempt.began
                yield f"{name} failed after {seconds:.1f} s, and no fault explains it: {attempt.error}"
    for silence in run.unexplained_silences():
        if silence.error:
            yield f"the witness failed, and no fault explains it: {silence.error}"
        elif silence.seconds >= (FIRST_TOKEN_SECONDS if silence.first else silent):
            what = "waited for a first token" if silence.first else "was silent"
            yield f"the witness {what} for {silence.seconds:.1f} s, beside {run.beside(silence)}"
    yield from (f"{name} is {metrics[name]:.0f}" for name in LEFTOVERS if metrics[name])
    if count >= FLAT_FROM:
        if metrics["weir_kv_blocks_total"] and not metrics["weir_preemptions_total"]:
            yield "no sequence was preempted"
        if max(run.memory, default=0) < 0.9 * count:
            yield "the memory could not be measured"
        for part in PARTS:
            flat = WORKERS_FLAT_BYTES if part == "workers" else FLAT_BYTES
            if (grown := run.growth(part)) > max(flat, FLAT_BYTES_A_REQUEST * count / 2):
                yield f"the memory of {part} grew by {grown / 1e6:.2f} MB"


def summary(found: Iterable[str]) -> Iterator[str]:
    """Every kind of miss, with a few of each."""
    kinds = defaultdict[str, list[str]](list)
    for miss in found:
        kinds[re.sub(r"^request .*?\)|[\d.]+", "", miss)[:_KIND_LENGTH]].append(miss)
    for same in kinds.values():
        yield from same[:_SHOWN_OF_A_KIND]
        if len(same) > _SHOWN_OF_A_KIND:
            yield f"  and {len(same) - _SHOWN_OF_A_KIND} more like it"


def table(run: Run, metrics: Mapping[str, float]) -> Iterator[str]:
    outcomes = get_args(Outcome)
    yield _row("requests", *outcomes)
    counts = Counter(
        (name, each.outcome) for each in run.results for name in (each.kind, each.api, each.key, "all")
    )
    kinds, apis = {each.kind for each in run.results}, {each.api for each in run.results}
    for name in (*sorted(kinds), *sorted(apis), *TEAMS, "all"):
        yield _row(name, *(counts[name, outcome] for outcome in outcomes))
    yield from _hostile(run)
    yield from _faults(run)
    yield from _memory(run)
    yield ""
    for name in (*LEFTOVERS, "weir_kv_blocks_total", "weir_preemptions_total", "weir_decoded_tokens_total"):
        yield _row(name, f"{metrics[name]:.0f}")
    yield _row("weir_resubmits_total", f"{metrics['weir_resubmits_total']:.0f}")
    for title, first in (("silence", False), ("first token", True)):
        waits = (each.seconds for each in run.unexplained_silences() if each.first == first)
        yield _row(f"witness's longest {title}", f"{max(waits, default=0):.2f}")
    yield _row("seconds", f"{run.seconds:.0f}")


def _hostile(run: Run) -> Iterator[str]:
    yield "\n" + _row("hostile requests", "median s", "longest s") + "  a refusal"
    for kind in sorted({each.kind for each in run.results if each.hostile}):
        same = [each for each in run.results if each.kind == kind]
        seconds = [each.ended - each.began for each in same]
        refusal = next((each.detail for each in same if each.outcome == "refused"), "")
        yield _row(kind, f"{statistics.median(seconds):.1f}", f"{max(seconds):.1f}") + f"  {refusal[:160]}"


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
    return f"{name:30}" + "".join(f"{cell:>12}" for cell in cells)
