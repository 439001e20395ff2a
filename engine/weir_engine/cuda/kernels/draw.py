# mypy: disable-error-code="untyped-decorator"
"""Draws a token under a temperature, top-k, top-p and min-p, in one kernel and with no sort.

A program reads its row of logits once, in blocks, and notes each block's highest logit and its mass. Each of
the three limits keeps the tokens above some weight. Bisection finds that weight, and reads again only the
blocks that reach it. Non-negative floats are ordered as their bits are, so the search is exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_INFINITY = tl.constexpr(float("inf"))


def draw(logits: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
    """`Runner.draw`, with its `controls` on the device. The logits stay as they are."""
    rows, size = logits.shape
    tokens, peaks = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    width = min(8192, triton.next_power_of_2(size))
    blocks = max(2, triton.next_power_of_2(triton.cdiv(size, width)))
    _draw[rows,](
        *(logits, controls, tokens, peaks),
        SIZE=size,
        WIDTH=width,
        BLOCKS=blocks,
        num_warps=16,
        # With fused multiply-adds, each thread rounds a sum of products in its own way. The threads could
        # then take different turns in the bisection, and wait for one another at different barriers.
        enable_fp_fusion=False,
    )
    return tokens, peaks


@triton.jit
def _block(row: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + start + tl.arange(0, WIDTH), start + tl.arange(0, WIDTH) < SIZE, -_INFINITY)


@triton.jit
def _weigh(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Weights relative to the likeliest token's, which is what min-p compares with."""
    return tl.exp((logits - peak) / temperature)


@triton.jit
def _at(by_block: tl.tensor, starts: tl.tensor, start: tl.tensor) -> tl.tensor:
    """The value of the block that begins at `start`."""
    return tl.sum(tl.where(starts == start, by_block, 0), 0)


@triton.jit
def _survey(
    row: tl.tensor, starts: tl.tensor, temperature: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each block's highest logit, and its mass relative to that. A NaN counts as infinity."""
    tops, masses = tl.full(starts.shape, -_INFINITY, tl.float32), tl.zeros(starts.shape, tl.float32)
    for start in range(0, SIZE, WIDTH):
        logits = _block(row, start, SIZE, WIDTH)
        top = tl.max(tl.where(logits <= _INFINITY, logits, _INFINITY), 0)
        mass = tl.sum(_weigh(logits, tl.where(tl.abs(top) < _INFINITY, top, 0.0), temperature), 0)
        tops, masses = tl.where(starts == start, top, tops), tl.where(starts == start, mass, masses)
    return tops, masses


@triton.jit
def _least_kept(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    starts: tl.tensor,
    heaviest: tl.tensor,
    floor: tl.tensor,
    needed: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The largest weight from `floor` up at which the count, or the sum, of those kept reaches `needed`."""
    low, high = floor.to(tl.int32, bitcast=True), tl.full([], 1.0, tl.float32).to(tl.int32, bitcast=True)
    reach = heaviest.to(tl.int32, bitcast=True)
    while low < high:
        pivot = low + (high - low + 1) // 2
        kept = tl.zeros([WIDTH], tl.float32)
        above, below = tl.zeros([WIDTH], tl.int32) + high, tl.zeros([WIDTH], tl.int32) + low
        for start in range(0, SIZE, WIDTH):
            if _at(reach, starts, start) >= pivot:
                weights = _weigh(_block(row, start, SIZE, WIDTH), peak, temperature)
                bits = weights.to(tl.int32, bitcast=True)
                kept += tl.where(bits >= pivot, 1.0 if COUNT else weights, 0.0)
                above = tl.where(bits >= pivot, tl.minimum(above, bits), above)
                below = tl.where(bits >= pivot, below, tl.maximum(below, bits))
        # A bound moves on to the nearest weight, so a row with few likely tokens takes few tries.
        if tl.sum(kept, 0) >= needed:
            low = tl.min(above, 0)
        else:
            high = tl.maximum(tl.max(below, 0), tl.max(tl.where(reach < pivot, reach, 0), 0))
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _masses_from(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    starts: tl.tensor,
    heaviest: tl.tensor,
    floor: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each block's sum of the weights from `floor` up, and how many of those the row has."""
    masses, count = tl.zeros(starts.shape, tl.float32), tl.zeros([WIDTH], tl.float32)
    for start in range(0, SIZE, WIDTH):
        if _at(heaviest, starts, start) >= floor:
            weights = _weigh(_block(row, start, SIZE, WIDTH), peak, temperature)
            masses = tl.where(starts == start, tl.sum(tl.where(weights >= floor, weights, 0.0), 0), masses)
            count += tl.where(weights >= floor, 1.0, 0.0)
    return masses, tl.sum(count, 0)


@triton.jit
def _sample(
    row: tl.tensor,
    own: tl.tensor,
    peak: tl.tensor,
    starts: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    heaviest = _weigh(tops, peak, temperature)
    masses *= heaviest
    floor, whole = tl.zeros([], tl.float32), tl.sum(masses, 0)
    if (top_k > 0) & (top_k < SIZE):
        floor = _least_kept(row, peak, temperature, starts, heaviest, floor, top_k, True, SIZE, WIDTH)
    if top_p < 1:
        if floor > 0:
            masses, count = _masses_from(row, peak, temperature, starts, heaviest, floor, SIZE, WIDTH)
            # Top-p is a share of exactly k tokens, however many tie with the last.
            whole = tl.sum(masses, 0) - (count - top_k) * floor
        # All the tokens below this weight together are less than top-p leaves out.
        floor = tl.maximum(floor, (1 - top_p) * whole / (2 * SIZE))
        needed = top_p * whole
        floor = _least_kept(row, peak, temperature, starts, heaviest, floor, needed, False, SIZE, WIDTH)
    floor = tl.maximum(floor, tl.load(own + 3))
    if floor > 0:
        masses, count = _masses_from(row, peak, temperature, starts, heaviest, floor, SIZE, WIDTH)

    # The block where the running sum passes the target. In float64, or a light block's share would be lost.
    exact = masses.to(tl.float64)
    before = tl.sum(tl.where(starts[None, :] < starts[:, None], exact[None, :], 0.0), 1)
    target = tl.load(own + 4).to(tl.float64) * tl.sum(exact, 0)
    found = tl.max(tl.where((masses > 0) & (before <= target), starts, 0), 0)
    share = ((target - _at(before, starts, found)) / _at(exact, starts, found)).to(tl.float32)
    # Then the token.
    weights, places = _weigh(_block(row, found, SIZE, WIDTH), peak, temperature), tl.arange(0, WIDTH)
    weights = tl.where(weights >= floor, weights, 0.0)
    running, last = tl.cumsum(weights, 0), tl.max(tl.where(weights > 0, places, 0), 0)
    return found + tl.min(tl.where((weights > 0) & (running > share * tl.max(running, 0)), places, last), 0)


@triton.jit
def _draw(
    logits: tl.tensor,
    controls: tl.tensor,
    tokens: tl.tensor,
    peaks: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, own = logits + tl.program_id(0).to(tl.int64) * SIZE, controls + tl.program_id(0) * 6
    temperature, forced = tl.load(own), tl.load(own + 5).to(tl.int32)
    starts = tl.arange(0, BLOCKS) * WIDTH
    tops, masses = _survey(row, starts, tl.where(temperature > 0, temperature, 1.0), SIZE, WIDTH)
    peak, token = tl.max(tops, 0), tl.maximum(forced, 0)
    if (forced < 0) & (tl.abs(peak) < _INFINITY):
        if temperature > 0:
            token = _sample(row, own, peak, starts, tops, masses, SIZE, WIDTH)
        else:
            found = tl.min(tl.where(tops == peak, starts, SIZE), 0)
            best = _block(row, found, SIZE, WIDTH) == peak
            token = found + tl.min(tl.where(best, tl.arange(0, WIDTH), WIDTH), 0)
    tl.store(tokens + tl.program_id(0), token)
    tl.store(peaks + tl.program_id(0), peak)
