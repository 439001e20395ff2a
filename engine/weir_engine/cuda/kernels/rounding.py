# mypy: disable-error-code="untyped-decorator"
"""Rounds a product's inputs to FP8. No row's scale depends on another row, so no request affects another."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from weir_engine.loading.weight_forms import LARGEST_E4M3

# cuBLAS takes scales for blocks only with a multiple of 4 rows. With 16, Triton needs only one variant too.
_ROW_MULTIPLE = 16
_INPUTS_AT_ONCE = 4096


class Rounded(NamedTuple):
    """An input is its code times its group's scale. The added rows are zeros."""

    codes: Tensor  # float8_e4m3fn (padded rows, inputs)
    scales: Tensor  # float32 (groups, padded rows)


def round_to_fp8(x: Tensor, group: int, scale: float | None) -> Rounded:
    """Each `group` inputs of a row share a scale. A given `scale` serves all, and clips what exceeds it."""
    rows, inputs = x.shape
    padded, groups = triton.cdiv(rows, _ROW_MULTIPLE) * _ROW_MULTIPLE, triton.cdiv(inputs, group)
    codes = x.new_empty(padded, inputs, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(groups, padded, dtype=torch.float32)
    width = triton.next_power_of_2(group)
    at_once = min(triton.next_power_of_2(groups), max(1, _INPUTS_AT_ONCE // width))
    _round_to_fp8[padded, triton.cdiv(groups, at_once)](
        *(x.contiguous(), codes, scales, rows, scale),
        INPUTS=inputs,
        GROUP=group,
        WIDTH=width,
        GROUPS=at_once,
        LARGEST=LARGEST_E4M3,
        num_warps=min(16, max(1, at_once * width // 1024)),
    )
    return Rounded(codes, scales)


@triton.jit(do_not_specialize=["rows"])
def _round_to_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.int32,
    given: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    within = tl.arange(0, WIDTH)[None, :]
    column = group[:, None] * GROUP + within
    inside = (within < GROUP) & (column < INPUTS)
    values = tl.load(x + row * INPUTS + column, inside & (row < rows), 0.0).to(tl.float32)
    if given is None:
        # A group of zeros must not divide by zero.
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) * (1 / LARGEST)
    else:
        scale = tl.zeros([GROUPS], tl.float32) + given
    # A plain division is approximate, and inputs of 16 bits often lie just halfway between two codes.
    values *= tl.div_rn(tl.full([GROUPS], 1, tl.float32), scale)[:, None]
    # Not `clamp`, which would turn a NaN into a limit.
    values = tl.where(values > LARGEST, LARGEST, tl.where(values < -LARGEST, -LARGEST, values))
    tl.store(codes + row * INPUTS + column, values.to(tl.float8e4nv), inside)
    tl.store(scales + group * tl.num_programs(0) + row, scale, group * GROUP < INPUTS)
