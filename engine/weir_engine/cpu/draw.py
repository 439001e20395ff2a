"""Draws tokens under a temperature, top-k, top-p and min-p. As on CUDA, a cut is found with no sort."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import prange, types

from weir_engine.cpu.native import SOURCES, Words, entry, exp, kernel, operation
from weir_engine.runner import Floats

# The running sum is vectorized over so many tokens at a time.
_STRIDE = 128
_NONE = np.float32(0)
_bits_of = operation(types.int32(types.float32))(lambda builder, x: builder.bitcast(x, ir.IntType(32)))
_float_of = operation(types.float32(types.int32))(lambda builder, x: builder.bitcast(x, ir.FloatType()))


@kernel
def _sum_from(weights: Floats, floor: np.float32, counting: bool) -> np.float32:
    """The sum, or the number, of the weights from `floor` up."""
    total = _NONE
    for index in range(len(weights)):
        amount = np.float32(1) if counting else weights[index]
        total += amount if weights[index] >= floor else _NONE
    return total


@kernel
def _least_kept(weights: Floats, floor: np.float32, needed: np.float32, counting: bool) -> np.float32:
    """The largest weight from `floor` up at which `_sum_from` reaches `needed`.

    Non-negative floats are ordered as their bits are, so bisection is exact.
    """
    low, high = _bits_of(floor), _bits_of(1)
    while low < high:
        pivot = (low + high + 1) // 2
        if _sum_from(weights, _float_of(pivot), counting) >= needed:
            low = pivot
        else:
            high = pivot - 1
    least: np.float32 = _float_of(low)
    return least


@kernel
def _draw_row(weights: Floats, peak: np.float32, own: Floats) -> int:
    temperature, top_k, top_p, min_p, uniform = own[0], own[1], own[2], own[3], own[4]
    if not np.isfinite(peak):
        return 0
    # Relative to the likeliest token's, which is what min-p compares with.
    for index in range(len(weights)):
        weights[index] = exp((weights[index] - peak) / temperature)
    floor = _least_kept(weights, _NONE, top_k, True) if 0 < top_k < len(weights) else _NONE
    if top_p < 1:
        whole = _sum_from(weights, floor, False)
        if floor:
            # Top-p is a share of exactly k tokens, however many tie with the last.
            whole -= (_sum_from(weights, floor, True) - top_k) * floor
        floor = _least_kept(weights, floor, top_p * whole, False)
    floor = max(floor, min_p)

    # The same sums twice, in float64. Whatever rounding lost between the two would go to the last token.
    mass = np.float64(0)
    for start in range(0, len(weights), _STRIDE):
        mass += np.float64(_sum_from(weights[start : start + _STRIDE], floor, False))
    left = target = mass * np.float64(uniform)
    found = token = 0
    for start in range(0, len(weights), _STRIDE):
        total = _sum_from(weights[start : start + _STRIDE], floor, False)
        if total > 0:
            found, target, left = start, left, left - np.float64(total)
            if left < 0:
                break
    for index in range(found, min(found + _STRIDE, len(weights))):
        if weights[index] >= floor and weights[index] > 0:
            token, target = index, target - np.float64(weights[index])
            if target < 0:
                break
    return token


def _compiled(sources: int) -> Callable[..., object]:
    @entry
    def draw_rows(logits: Floats, peaks: Floats, controls: Floats, rows: Words, tokens: Words) -> int:
        for index in prange(len(rows)):
            row = rows[index]
            tokens[row] = _draw_row(logits[row], peaks[row], controls[row])
        return sources

    return draw_rows


_draw_rows = _compiled(SOURCES)


def draw(logits: Floats, controls: Floats) -> tuple[Words, Floats]:
    """`Runner.draw`, on arrays."""
    # numpy's argmax is vectorized, and stops at a NaN.
    tokens, temperatures, forced = logits.argmax(-1), controls[:, 0], controls[:, 5]
    peaks, free = logits[np.arange(len(logits)), tokens], forced < 0
    if len(rows := np.flatnonzero(free & (temperatures > 0))):
        _draw_rows(logits, peaks, controls, rows, tokens)
    return np.where(free, tokens, forced.astype(np.int64)), peaks
