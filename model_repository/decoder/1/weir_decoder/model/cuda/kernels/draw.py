# mypy: disable-error-code="untyped-decorator"
"""Draws a token under top-k, top-p and min-p, without sorting the vocabulary.

Each of them keeps the tokens above some weight. A program finds that weight by bisection, in a pass over its
row for each try. Non-negative floats are ordered as their bits are, so the search is exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def draw(weights: Tensor, limits: Tensor) -> Tensor:
    """A token for each row of float32 `weights`, whose largest is 1. A weight of 0 is never drawn.

    A row of float32 `limits` is top-k (0 for none), top-p, min-p, and a random number below 1.
    """
    rows, size = weights.shape
    tokens = weights.new_empty(rows, dtype=torch.int64)
    width = min(8192, triton.next_power_of_2(size))
    _draw[rows,](weights, limits, tokens, SIZE=size, WIDTH=width, num_warps=16)
    return tokens


@triton.jit
def _block(row: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + start + tl.arange(0, WIDTH), start + tl.arange(0, WIDTH) < SIZE, 0.0)


@triton.jit
def _least_kept(
    row: tl.tensor,
    floor: tl.tensor,
    needed: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The largest weight from `floor` up at which the count, or the sum, of those kept reaches `needed`."""
    low, high = floor.to(tl.int32, bitcast=True), tl.full([], 1.0, tl.float32).to(tl.int32, bitcast=True)
    while low < high:
        pivot = low + (high - low + 1) // 2
        kept = tl.zeros([WIDTH], tl.float32)
        above, below = tl.zeros([WIDTH], tl.int32) + high, tl.zeros([WIDTH], tl.int32) + low
        for start in range(0, SIZE, WIDTH):
            weights = _block(row, start, SIZE, WIDTH)
            bits = weights.to(tl.int32, bitcast=True)
            kept += tl.where(bits >= pivot, 1.0 if COUNT else weights, 0.0)
            above = tl.where(bits >= pivot, tl.minimum(above, bits), above)
            below = tl.where(bits >= pivot, below, tl.maximum(below, bits))
        # A bound moves on to the nearest weight, so a row with few likely tokens takes few passes.
        if tl.sum(kept, 0) >= needed:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _draw(
    weights: tl.tensor, limits: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    row, own = weights + tl.program_id(0).to(tl.int64) * SIZE, limits + tl.program_id(0) * 4
    top_k, top_p, min_p, uniform = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    floor = tl.zeros([], tl.float32)
    if top_k > 0:
        floor = _least_kept(row, floor, top_k, True, SIZE, WIDTH)
    if top_p < 1:
        heavier, count = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
        for start in range(0, SIZE, WIDTH):
            block = _block(row, start, SIZE, WIDTH)
            heavier += tl.where(block > floor, block, 0.0)
            count += tl.where(block > floor, 1.0, 0.0)
        # Top-p is a share of exactly k tokens, however many tie with the last.
        whole = tl.sum(heavier, 0) + (top_k - tl.sum(count, 0)) * floor
        floor = _least_kept(row, floor, top_p * whole, False, SIZE, WIDTH)
    floor = tl.maximum(floor, min_p)

    # The same sums twice, in float64. Whatever rounding lost between the two would go to the last token.
    mass = tl.zeros([], tl.float64)
    for start in range(0, SIZE, WIDTH):
        block = _block(row, start, SIZE, WIDTH)
        mass += tl.sum(tl.where(block >= floor, block, 0.0), 0).to(tl.float64)
    # Find the block where the running sum passes the target, then the token.
    left = uniform.to(tl.float64) * mass
    found, target = tl.zeros([], tl.int32), left
    for start in range(0, SIZE, WIDTH):
        block = _block(row, start, SIZE, WIDTH)
        total = tl.sum(tl.where(block >= floor, block, 0.0), 0)
        reached = (total > 0) & (left >= 0)
        found, target = tl.where(reached, start, found), tl.where(reached, left, target)
        left -= total.to(tl.float64)
    block = _block(row, found, SIZE, WIDTH)
    block, places = tl.where(block >= floor, block, 0.0), tl.arange(0, WIDTH)
    last = tl.max(tl.where(block > 0, places, 0), 0)
    chosen = tl.min(tl.where((block > 0) & (tl.cumsum(block, 0) > target.to(tl.float32)), places, last), 0)
    tl.store(tokens + tl.program_id(0), found + chosen)
