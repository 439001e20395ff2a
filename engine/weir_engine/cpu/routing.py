"""The phases of a fused pass that send rows to a mixture's experts, and sum what comes back.

A row has one choice for each expert that it goes to. The experts work on the choices sorted by expert.
"""

from typing import NamedTuple

import numpy as np

from weir_engine.cpu.native import Words, exp, kernel, larger
from weir_engine.cpu.row_kernels import sigmoid
from weir_engine.cpu.work_queue import tasks
from weir_engine.runner import Floats, Ints


class Routing(NamedTuple):
    """The fields of a `Router`."""

    chosen: int
    sigmoid: bool
    normalized: bool
    eps: np.float32
    scale: Floats
    bias: Floats
    groups: int
    open_groups: int


@kernel
def _take_best(values: Floats) -> int:
    """The index of the highest value, which is then out of the running."""
    best = 0
    for index in range(len(values)):
        if values[index] > values[best]:
            best = index
    values[best] = -np.inf
    return best


@kernel
def _score(scores: Floats, by_sigmoid: bool) -> None:
    if by_sigmoid:
        for index in range(len(scores)):
            scores[index] = sigmoid(scores[index])
        return
    peak, total = scores[0], np.float32(0)
    for index in range(len(scores)):
        peak = larger(peak, scores[index])
    for index in range(len(scores)):
        scores[index] = exp(scores[index] - peak)
        total += scores[index]
    for index in range(len(scores)):
        scores[index] /= total


@kernel
def _close_groups(ranks: Floats, weakness: Floats, closed: int) -> None:
    size = len(ranks) // len(weakness)
    for group in range(len(weakness)):
        first = second = np.float32(-np.inf)
        for index in range(group * size, (group + 1) * size):
            first, second = max(first, ranks[index]), max(second, min(first, ranks[index]))
        weakness[group] = -(first + second)
    for _ in range(closed):
        group = _take_best(weakness)
        ranks[group * size : (group + 1) * size] = -np.inf


@kernel
def route(
    queue: Words, thread: int, logits: Floats, router: Routing, work: Floats, experts: Ints, weights: Floats
) -> None:
    """Each choice's expert and weight. A row of `work` has room for the experts and their groups."""
    count = len(router.bias)
    for row in tasks(queue, thread, len(logits)):
        scores, ranks = logits[row, :count], work[row, :count]
        _score(scores, router.sigmoid)
        for index in range(count):
            ranks[index] = scores[index] + router.bias[index]
        if router.open_groups < router.groups:
            _close_groups(ranks, work[row, count : count + router.groups], router.groups - router.open_groups)
        first, total = row * router.chosen, router.eps
        for choice in range(first, first + router.chosen):
            experts[choice] = _take_best(ranks)
            total += scores[experts[choice]]
        for choice in range(first, first + router.chosen):
            weight = scores[experts[choice]] * router.scale[experts[choice]]
            weights[choice] = weight / total if router.normalized else weight


@kernel
def sort_choices(
    queue: Words, thread: int, experts: Ints, chosen: int, starts: Ints, places: Ints, sources: Ints
) -> None:
    """A counting sort. It gives where each expert starts, each choice's place, and each place's row."""
    for _ in tasks(queue, thread, 1):
        starts[:] = 0
        for choice in range(len(experts)):
            starts[experts[choice]] += 1
        for expert in range(1, len(starts)):
            starts[expert] += starts[expert - 1]
        for choice in range(len(experts) - 1, -1, -1):
            starts[experts[choice]] -= 1
            places[choice] = starts[experts[choice]]
            sources[places[choice]] = choice // chosen


@kernel
def combine(
    queue: Words,
    thread: int,
    results: Floats,
    places: Ints,
    weights: Floats,
    out: Floats,
    width: int,
    add: bool,
) -> None:
    """out (+)= the weighted sum of each row's results."""
    for row in tasks(queue, thread, len(out)):
        target, chosen = out[row], len(places) // len(out)
        if not add:
            target[:width] = 0
        for choice in range(row * chosen, (row + 1) * chosen):
            source, weight = results[places[choice]], weights[choice]
            for index in range(width):
                target[index] += weight * source[index]
