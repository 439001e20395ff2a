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
    return interval(np.divide(ours, theirs).tolist(), 2)


def interval(values: Sequence[float], digits: int) -> str:
    """The median, then its 95% bootstrap interval."""
    medians = np.median(np.random.default_rng(0).choice(values, (4000, len(values))), axis=1)
    low, high = np.percentile(medians, [2.5, 97.5])
    return f"{np.median(values):.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def beside_row(title: str, values: Mapping[str, Sequence[float]], digits: int = 1) -> None:
    """A measure of one side or two, and then the first one's over the second's."""
    sides = list(values.values())
    row(title, *(spread(each, digits) for each in sides), *(ratio(sides[0], each) for each in sides[1:]))


def beside_heading(names: Sequence[str]) -> None:
    cells = ["measure", *names, *(f"{names[0]} ÷ {name}" for name in names[1:])]
    row(*cells)
    row(*["---"] * len(cells))
