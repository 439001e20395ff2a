"""Interleaved rounds and their statistics. On a noisy machine, only ratios within a pair are reliable."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def interleave(jobs: Mapping[str, Callable[[int], T]], rounds: int) -> dict[str, list[T]]:
    """Run each job once per round, given the round's number. The order alternates to cancel out drift."""
    results: dict[str, list[T]] = {name: [] for name in jobs}
    for number in range(rounds):
        for name in list(jobs)[:: -1 if number % 2 else 1]:
            results[name].append(jobs[name](number))
    return results


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, then the minimum and maximum."""
    return "{:,.{n}f} ({:,.{n}f}–{:,.{n}f})".format(*np.percentile(values, [50, 0, 100]), n=digits)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the pairs' ratios, then its 95% bootstrap interval."""
    ratios = np.divide(ours, theirs)
    medians = np.median(np.random.default_rng(0).choice(ratios, (4000, len(ratios))), axis=1)
    return "{:.2f} ({:.2f}–{:.2f})".format(np.median(ratios), *np.percentile(medians, [2.5, 97.5]))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
