# mypy: disable-error-code="untyped-decorator"
"""Products with packed matrices, for linear layers and for experts, and the lookup of an embedding's rows.

Weights are unpacked in registers. They are the left operand, since Hopper's tensor cores take only that one
from registers, and accept a narrow right one. Inputs stay 16-bit, except for experts in FP8.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from weir_engine.cuda.kernels.rounding import round_to_fp8
from weir_engine.cuda.kernels.routing import Routes
from weir_engine.cuda.kernels.tiles import MatrixTile, launch_fitting, tile_for, tiles_for
from weir_engine.cuda.packing import TILE, Packed

_FEWEST_TILES_IN_A_SPLIT = 4
# From this many rows it is faster to unpack a matrix once, for cuBLAS, if it has no more weights than this.
UNPACKED_ROWS, _MOST_UNPACKED = 768, 2**27
_LOOK_UP_TILE = MatrixTile(64, 64, 1, 4, 4)


def multiply(x: Tensor, matrix: Packed, bias: Tensor | None, out: Tensor) -> None:
    """Write `x @ matrix.T + bias` to `out`, which may be some columns of a wider tensor."""
    rows, outputs = out.shape
    if not rows:
        return
    if rows >= UNPACKED_ROWS and outputs * matrix.inputs <= _MOST_UNPACKED and out.is_contiguous():
        weights = look_up(matrix, torch.arange(outputs, device=x.device), x.dtype).T
        if bias is None:
            torch.mm(x, weights, out=out)
        else:
            torch.addmm(bias, x, weights, out=out)
        return
    x = x.contiguous() if matrix.order is None else x.index_select(1, matrix.order[0])
    tile = tile_for(tiles_for(x.device).dense, rows)
    columns = triton.cdiv(outputs, tile.outputs)
    splits = max(1, min(tile.programs // columns, matrix.low.shape[1] // _FEWEST_TILES_IN_A_SPLIT))
    parts = out if splits == 1 else out.new_empty(splits * rows, outputs, dtype=torch.float32)
    launch_fitting(
        _multiply[triton.cdiv(rows, tile.rows), columns, splits],
        *(x, None, None, parts, bias, None, None, rows, 1, parts.stride(0)),
        **_arguments(matrix, tile),
        OUTPUTS=tile.outputs,
        EXPERTS=1,
    )
    if splits > 1:
        _add_splits[rows, triton.cdiv(outputs, 512)](
            parts, out, outputs, out.stride(0), SPLITS=splits, WIDTH=512
        )


def multiply_routed(x: Tensor, experts: Packed, bias: Tensor | None, routes: Routes) -> Tensor:
    """One row for each route. With k routes for each row of `x`, route i takes its row i // k."""
    rows, count = len(routes.rows), len(experts.low)
    if experts.order is not None:
        x = x.repeat_interleave(rows // len(x), 0).gather(1, experts.order[routes.chosen])
    out, copies, choices = x.new_empty(rows, experts.outputs), rows // len(x), tiles_for(x.device)
    inputs: tuple[object, ...] = x.contiguous(), None, None
    if experts.form.fp8:
        codes, scales = round_to_fp8(x, TILE if experts.form.scales else experts.inputs, experts.input_scale)
        inputs, experts = (codes, scales, len(codes)), replace(experts, low=experts.low.view(codes.dtype))
    # Twice the mean, since routing is uneven.
    tile = tile_for(choices.fp8_experts if experts.form.fp8 else choices.experts, 2 * rows // count)
    # Each expert's last tile may be part empty.
    tiles = min(rows, rows // tile.rows + count)
    launch_fitting(
        _multiply[tiles, triton.cdiv(experts.outputs, tile.outputs)],
        *(*inputs, out, bias, routes.rows, routes.starts, rows, copies, experts.outputs),
        **_arguments(experts, tile),
        OUTPUTS=tile.outputs,
        EXPERTS=count,
    )
    return out


def look_up(matrix: Packed, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows `ids` of the matrix."""
    out = torch.empty(len(ids), matrix.inputs, dtype=dtype, device=ids.device)
    _look_up[triton.cdiv(len(ids), _LOOK_UP_TILE.rows), matrix.low.shape[1]](
        ids.long(), out, len(ids), **_arguments(matrix, _LOOK_UP_TILE)
    )
    return out if matrix.order is None else torch.empty_like(out).index_copy_(1, matrix.order[0], out)


def _arguments(matrix: Packed, tile: MatrixTile) -> dict[str, Any]:
    form, fields = matrix.form, ("low", "high", "table", "scales", "offsets", "factors", "outputs", "inputs")
    return {
        **{name: getattr(matrix, name) for name in fields},
        **{"BITS": form.bits, "ZERO": form.zero, "MANTISSA": form.mantissa, "SCALES": max(form.scales, 1)},
        **{"INPUTS": TILE, "ROWS": tile.rows, "num_warps": tile.warps, "num_stages": tile.stages},
    }


@triton.jit
def _plane(plane: tl.tensor, line: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """One plane's bits of a tile's codes.

    With joins and constant shifts, the compiler loads each word into the thread that multiplies by it. With a
    range of shifts, it would pass the unpacked tile through shared memory.
    """
    WIDTH: tl.constexpr = plane.dtype.element_ty.primitive_bitwidth // 8
    words = tl.load(plane + line * (INPUTS // 8) + tl.arange(0, INPUTS // 8)[None, :])
    if WIDTH < 4:
        words = words.to(tl.int32)
    words = tl.join(words, words >> 4 * WIDTH).to(tl.int32)
    words = tl.join(words, words >> 2 * WIDTH)
    words = tl.join(words, words >> WIDTH)
    return words.permute(0, 2, 3, 4, 1).reshape(line.shape[0], INPUTS) & (1 << WIDTH) - 1


@triton.jit
def _unpack(
    line: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    MANTISSA: tl.constexpr,
    SCALES: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """A tile's weights without their factors. `line` is a column, with the index of each output's part."""
    codes = _plane(low, line, INPUTS)
    if high is not None:
        codes |= _plane(high, line, INPUTS) << low.dtype.element_ty.primitive_bitwidth // 8
    codes = codes.reshape(line.shape[0], SCALES, INPUTS // SCALES)

    at = line[:, :, None] * SCALES + tl.arange(0, SCALES)[None, :, None]
    scale = 1.0 if scales is None else tl.load(scales + at).to(tl.float32)
    offset = 0.0 if offsets is None else tl.load(offsets + at).to(tl.float32)
    if table is not None:
        weights = tl.load(table + codes) * scale - offset
    else:
        if MANTISSA:
            moved = codes >> BITS - 1 << 31 | (codes & (1 << BITS - 1) - 1) << 23 - MANTISSA
        else:
            moved = codes << 23 - BITS
            offset = scale * (ZERO / (1 << BITS)) + offset
        # The float may be subnormal, which costs a GPU nothing.
        weights = moved.to(tl.float32, bitcast=True) * (scale * 2.0**126) - offset
    return weights.reshape(line.shape[0], INPUTS)


@triton.jit(do_not_specialize=["rows", "copies"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,  # if `x` is in FP8: (groups, x_rows)
    x_rows: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    routed: tl.tensor,
    starts: tl.tensor,
    rows: tl.int32,
    copies: tl.int32,
    stride: tl.int32,
    low: tl.tensor,
    high: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    outputs: tl.int32,
    inputs: tl.int32,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    MANTISSA: tl.constexpr,
    SCALES: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    if routed is None:
        expert = tl.zeros([], tl.int64)
        row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        used = row < rows
        source = row
    else:
        # The experts' tiles of rows are numbered one after the other. Find this program's.
        each = tl.arange(0, triton.next_power_of_2(EXPERTS))
        counts = tl.load(starts + each + 1, each < EXPERTS, 0) - tl.load(starts + each, each < EXPERTS, 0)
        tiles = tl.cdiv(counts, ROWS)
        passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
        expert = tl.sum(passed.to(tl.int64), 0)
        if expert >= EXPERTS:
            return
        first = tl.load(starts + expert) + (tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS
        used = first + tl.arange(0, ROWS) < tl.load(starts + expert + 1)
        row = tl.load(routed + first + tl.arange(0, ROWS), used, 0)
        source = row // copies

    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    # Outputs past the end repeat the last one, so that no load of weights needs a mask.
    read = tl.minimum(output, outputs - 1)
    split, whole = tl.program_id(2), tl.cdiv(inputs, INPUTS)
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for tile in range(whole * split // tl.num_programs(2), whole * (split + 1) // tl.num_programs(2)):
        line = (expert * whole + tile) * outputs + read
        if BITS == 16 or x_scales is not None:
            weights = tl.load(low + line * INPUTS + tl.arange(0, INPUTS)[None, :])
        else:
            weights = _unpack(line, low, high, table, scales, offsets, BITS, ZERO, MANTISSA, SCALES, INPUTS)
        column = (tile * INPUTS + tl.arange(0, INPUTS))[:, None]
        right = tl.load(x + source[None, :] * inputs + column, used[None, :] & (column < inputs), 0.0)
        if x_scales is None:
            total = tl.dot(weights.to(right.dtype), right, total)
        elif scales is None:
            # Hopper's tensor cores keep few bits of a sum of FP8 products, so each tile's is added apart.
            total = tl.dot(weights, right, total, max_num_imprecise_acc=INPUTS)
        else:
            own = tl.load(x_scales + tile * x_rows + source)[None, :]
            total += tl.dot(weights, right) * (tl.load(scales + line) * own)

    if x_scales is not None and scales is None:
        total *= tl.load(x_scales + source)[None, :]
    if factors is not None:
        total *= tl.load(factors + expert * outputs + read)
    if bias is not None:
        total += tl.load(bias + expert * outputs + read, split == 0, 0.0).to(tl.float32)
    target = out + (split * rows + row)[None, :] * stride + output
    tl.store(target, total, used[None, :] & (output < outputs))


@triton.jit
def _add_splits(
    parts: tl.tensor,
    out: tl.tensor,
    outputs: tl.int32,
    stride: tl.int32,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Not atomic additions, whose order would vary from run to run."""
    row, output = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * tl.num_programs(0) + row) * outputs + output, output < outputs, 0.0)
    tl.store(out + row * stride + output, total, output < outputs)


@triton.jit(do_not_specialize=["rows"])
def _look_up(
    ids: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    low: tl.tensor,
    high: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    outputs: tl.int32,
    inputs: tl.int32,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    MANTISSA: tl.constexpr,
    SCALES: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, tile = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.program_id(1)
    output = tl.load(ids + row, row < rows, 0)
    line = tile.to(tl.int64) * outputs + output
    weights = _unpack(line, low, high, table, scales, offsets, BITS, ZERO, MANTISSA, SCALES, INPUTS)
    column = (tile * INPUTS + tl.arange(0, INPUTS))[None, :]
    weights *= tl.load(factors + output)
    tl.store(out + row * inputs + column, weights, (row < rows) & (column < inputs))
