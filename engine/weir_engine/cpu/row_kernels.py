"""The phases of a fused pass that work on each row by itself. A row may be wider than they need."""

import numpy as np

from weir_engine.cpu.native import Words, exp, kernel
from weir_engine.cpu.work_queue import tasks
from weir_engine.runner import Floats, Ints


@kernel
def sigmoid(x: np.float32) -> np.float32:
    result: np.float32 = np.float32(1) / (np.float32(1) + exp(-x))
    return result


@kernel
def copy(source: Floats, target: Floats, width: int) -> None:
    for index in range(width):
        target[index] = source[index]


@kernel
def normalize(
    queue: Words, thread: int, x: Floats, weight: Floats, eps: np.float32, out: Floats, add: bool
) -> None:
    """An RMS norm of each group of features. `weight` is (groups, size)."""
    groups, size = weight.shape
    for row in tasks(queue, thread, len(x)):
        for group in range(groups):
            source, target, scales = x[row, group * size :], out[row, group * size :], weight[group]
            total = np.float32(0)
            for index in range(size):
                total += source[index] * source[index]
            factor = np.float32(1) / np.sqrt(total / np.float32(size) + eps)
            for index in range(size):
                value = source[index] * factor * scales[index]
                target[index] = target[index] + value if add else value


@kernel
def accumulate(
    queue: Words, thread: int, x: Floats, scale: np.float32, carry: np.float32, out: Floats, width: int
) -> None:
    """out = carry * (out + scale * x)."""
    for row in tasks(queue, thread, len(x)):
        source, target = x[row], out[row]
        for index in range(width):
            target[index] = carry * (target[index] + scale * source[index])


@kernel
def activate(
    queue: Words,
    thread: int,
    gate: Floats,
    up: Floats,
    curve: tuple[np.float32, ...],
    out: Floats,
    width: int,
) -> None:
    """`curve` has the fields of an `Activation`."""
    slope, cubic, shift, limit = curve
    for row in tasks(queue, thread, len(gate)):
        gates, ups, target = gate[row], up[row], out[row]
        for index in range(width):
            g, u = gates[index], ups[index]
            # Not `min`, which may turn a NaN into the limit.
            g = limit if g > limit else g
            u = limit if u > limit else -limit if u < -limit else u
            target[index] = g * sigmoid(g * (slope + cubic * g * g)) * (u + shift)


@kernel
def multiply_rows(queue: Words, thread: int, x: Floats, by: Floats, out: Floats, width: int) -> None:
    for row in tasks(queue, thread, len(x)):
        source, factors, target = x[row], by[row], out[row]
        for index in range(width):
            target[index] = source[index] * factors[index]


@kernel
def scale_by_sigmoid(queue: Words, thread: int, x: Floats, gate: Floats, width: int, one_gate: bool) -> None:
    """In place, each feature by its own gate, or all of them by the row's first."""
    for row in tasks(queue, thread, len(x)):
        target, gates, first = x[row], gate[row], sigmoid(gate[row, 0])
        for index in range(width):
            target[index] *= first if one_gate else sigmoid(gates[index])


@kernel
def take_rows(queue: Words, thread: int, x: Floats, rows: Ints, out: Floats, width: int) -> None:
    for place in tasks(queue, thread, len(rows)):
        copy(x[rows[place]], out[place], width)


@kernel
def rotate(queue: Words, thread: int, x: Floats, heads: int, size: int, cos: Floats, sin: Floats) -> None:
    """In place, the start of each of the heads, which lie `size` apart. `cos` and `sin` are (rows, pairs)."""
    pairs = cos.shape[1]
    for row in tasks(queue, thread, len(x)):
        cosines, sines = cos[row], sin[row]
        for head in range(heads):
            lower, upper = x[row, head * size :], x[row, head * size + pairs :]
            for index in range(pairs):
                low, high = lower[index], upper[index]
                lower[index] = low * cosines[index] - high * sines[index]
                upper[index] = high * cosines[index] + low * sines[index]


@kernel
def copy_heads(
    queue: Words, thread: int, x: Floats, x_size: int, out: Floats, out_size: int, heads: int, width: int
) -> None:
    """The first `width` features of each head, between rows whose heads have different sizes."""
    for row in tasks(queue, thread, len(x)):
        for head in range(heads):
            copy(x[row, head * x_size :], out[row, head * out_size :], width)
