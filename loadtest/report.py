"""The results of a soak test, and whether it passed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, get_args

from msgspec import Struct

from loadtest.memory import growth

Outcome = Literal["right", "left early", "left midway", "wrong", "hung"]

LEFTOVERS = (
    "weir_kv_blocks_used",
    "weir_running_sequences",
    "weir_waiting_sequences",
    "weir_open_streams",
    "weir_open_replies",
)
PARTS = ("launcher", "Triton", "decoder", "largest schema trial", "postprocess", "shim", "/dev/shm")
# Memory counts as flat up to this growth: half of what 1 KB leaked per request adds over 5,000 requests.
FLAT_BYTES = 2_500_000
# In a shorter run, caches and the allocator may still be filling.
FLAT_FROM = 10_000


class Result(Struct):
    number: int
    kind: str
    api: str
    outcome: Outcome
    detail: str = ""


class Run(Struct):
    results: list[Result]
    # Evenly spaced over the second half of the requests.
    memory: list[dict[str, int]]
    seconds: float


def misses(run: Run, count: int, metrics: Mapping[str, float]) -> Iterator[str]:
    if len(run.results) != count:
        yield f"{len(run.results)} of {count} requests ended"
    for each in run.results:
        if each.outcome in ("wrong", "hung"):
            yield f"request {each.number} ({each.kind}, {each.api}) was {each.outcome}: {each.detail}"
    yield from (f"{name} is {metrics[name]:.0f}" for name in LEFTOVERS if metrics[name])
    for part in PARTS if count >= FLAT_FROM else ():
        if (grown := growth([each[part] for each in run.memory])) > FLAT_BYTES:
            yield f"the memory of {part} grew by {grown / 1e6:.2f} MB"


def table(run: Run, metrics: Mapping[str, float]) -> Iterator[str]:
    outcomes = get_args(Outcome)
    yield _row("requests", *outcomes)
    counts = Counter((name, each.outcome) for each in run.results for name in (each.kind, each.api, "all"))
    kinds, apis = {each.kind for each in run.results}, {each.api for each in run.results}
    for name in (*sorted(kinds), *sorted(apis), "all"):
        yield _row(name, *(counts[name, outcome] for outcome in outcomes))
    yield "\n" + _row("memory, MB", "halfway", "end", "growth")
    for part in PARTS:
        sizes = [each[part] for each in run.memory]
        yield _row(part, *(f"{size / 1e6:.2f}" for size in (sizes[0], sizes[-1], growth(sizes))))
    if len(run.results) < FLAT_FROM:
        yield f"Growth is not judged below {FLAT_FROM} requests."
    yield ""
    for name in (*LEFTOVERS, "weir_kv_blocks_total", "weir_preemptions_total", "weir_decoded_tokens_total"):
        yield _row(name, f"{metrics[name]:.0f}")
    yield _row("seconds", f"{run.seconds:.0f}")


def _row(name: str, *cells: object) -> str:
    return f"{name:26}" + "".join(f"{cell:>12}" for cell in cells)
