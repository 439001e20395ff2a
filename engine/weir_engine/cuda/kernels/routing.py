# mypy: disable-error-code="untyped-decorator"
"""Around the experts' products: choose each row's experts, sort the rows by expert, and sum the results."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Routes(NamedTuple):
    """Which expert each row goes to. No shape depends on the choices, so a graph can replay it."""

    chosen: Tensor
    rows: Tensor  # sorted by expert
    starts: Tensor  # (experts + 1,) where each expert's rows start in `rows`

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "Routes":
        chosen = chosen.long().contiguous()
        rows, starts = torch.empty_like(chosen), chosen.new_empty(experts + 1, dtype=torch.int32)
        _sort_routes[experts + 1,](chosen, rows, starts, len(chosen), WIDTH=2048, num_warps=8)
        return cls(chosen, rows, starts)


def choose_experts(logits: Tensor, count: int, normalized: bool) -> tuple[Tensor, Tensor]:
    """The `count` experts with the highest softmax in each row, and their float32 shares."""
    chosen = logits.new_empty(len(logits), count, dtype=torch.int64)
    shares, experts = torch.empty_like(chosen, dtype=torch.float32), logits.shape[1]
    _choose_experts[len(logits),](
        *(logits, chosen, shares, experts, triton.next_power_of_2(experts)),
        *(count, triton.next_power_of_2(count), normalized),
        num_warps=1,
    )
    return chosen, shares


def mix_experts(results: Tensor, shares: Tensor) -> Tensor:
    """Each row's results, summed by their float32 shares."""
    (rows, count), size = shares.shape, results.shape[1]
    out = results.new_empty(rows, size)
    _mix_experts[rows, triton.cdiv(size, 1024)](results, shares.contiguous(), out, count, size, 1024)
    return out


@triton.jit
def _choose_experts(
    logits: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PLACES: tl.constexpr,
    NORMALIZED: tl.constexpr,
) -> None:
    row, each, places = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, PLACES)
    scores = tl.load(logits + row * EXPERTS + each, each < EXPERTS, float("-inf")).to(tl.float32)
    scores = tl.exp(scores - tl.max(scores, 0))
    total = tl.sum(scores, 0)
    # A row of NaN must still name real experts.
    scores = tl.where(each < EXPERTS, tl.where(scores == scores, scores, 0.0), -1.0)
    ids, kept = tl.zeros([PLACES], tl.int32), tl.zeros([PLACES], tl.float32)
    for place in tl.static_range(COUNT):
        score, best = tl.max(scores, 0, return_indices=True)
        ids, kept = tl.where(places == place, best, ids), tl.where(places == place, score, kept)
        scores = tl.where(each == best, -1.0, scores)
    tl.store(chosen + row * COUNT + places, ids, places < COUNT)
    tl.store(shares + row * COUNT + places, kept / (tl.sum(kept, 0) if NORMALIZED else total), places < COUNT)


@triton.jit(do_not_specialize=["count"])
def _sort_routes(
    chosen: tl.tensor, rows: tl.tensor, starts: tl.tensor, count: tl.int32, WIDTH: tl.constexpr
) -> None:
    """A counting sort, with a program for each expert."""
    expert, before = tl.program_id(0), tl.zeros([WIDTH], tl.int32)
    for base in range(0, count, WIDTH):
        at = base + tl.arange(0, WIDTH)
        before += (tl.load(chosen + at, at < count, expert) < expert).to(tl.int32)
    start = tl.sum(before, 0)
    tl.store(starts + expert, start)
    for base in range(0, count, WIDTH):
        at = base + tl.arange(0, WIDTH)
        own = (tl.load(chosen + at, at < count, -1) == expert).to(tl.int32)
        tl.store(rows + start + tl.cumsum(own, 0) - 1, at, own > 0)
        start += tl.sum(own, 0)


@triton.jit
def _mix_experts(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for place in tl.static_range(COUNT):
        result = tl.load(results + (row * COUNT + place) * SIZE + column, column < SIZE, 0.0)
        total += result.to(tl.float32) * tl.load(shares + row * COUNT + place)
    tl.store(out + row * SIZE + column, total, column < SIZE)
