"""Honest text that repeats itself, and endless loops, to measure the guards on.

Both are split in two by kind. Tune on `tune`, and report `test`. A model wrote the generators and their
phrases without running the guards on them, and no native speaker has checked the phrases.
A third, smaller split, `fresh`, has kinds of its own and was written after `test` had been looked at.
The long samples and the circles of thought have no `test`. Their `fresh` kinds were written after tuning.
"""

from functools import cache

from bench.corpus import circles, data, endless, fresh, lengthy, plans, programs, recorded, verse, workings
from bench.corpus.model import Loop, Sample, Split, half

__all__ = ["Loop", "Sample", "Split", "honest", "long_honest", "loops", "thought_circles"]


@cache
def _samples() -> tuple[Sample, ...]:
    kinds = [kind for module in (verse, plans, workings, data, programs) for kind in module.KINDS]
    found = [*(sample for kind in kinds for sample in kind.samples()), *recorded.samples()]
    return tuple({sample.text: sample for sample in found}.values())


@cache
def _loops() -> tuple[Loop, ...]:
    return (*endless.loops(), *recorded.loops())


def honest(split: Split) -> list[Sample]:
    if split == "fresh":
        return [sample for kind in fresh.KINDS for sample in kind.samples()]
    return [sample for sample in _samples() if half(sample.kind) == split]


def loops(split: Split) -> list[Loop]:
    if split == "fresh":
        return list(fresh.loops())
    return [loop for loop in _loops() if half(loop.kind) == split]


def long_honest(split: Split) -> list[Sample]:
    return list(lengthy.samples(split))


def thought_circles(split: Split) -> list[Sample]:
    return list(circles.samples(split))
