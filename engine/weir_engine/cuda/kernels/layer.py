# mypy: disable-error-code="untyped-decorator"
"""What lies between the matrix products of a fused layer. Arithmetic is in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from weir_engine.families.parts import Activation, Norm


def add_norm(
    residual: Tensor, update: Tensor | None, norm: Norm | None, scale: float = 1, carry: float = 1
) -> Tensor:
    """Make `residual` into `carry * (residual + scale * update)`, and return its norm, or else itself."""
    groups, size = norm.weight.shape if norm else (1, residual.shape[1])
    out = torch.empty_like(residual) if norm else residual
    width = triton.next_power_of_2(size)
    _add_norm[len(residual), groups](
        *(residual, update, norm and norm.weight, out, float(scale), float(carry)),
        EPS=norm.eps if norm else 0.0,
        SIZE=size,
        WIDTH=width,
        num_warps=min(8, max(1, width // 512)),
    )
    return out


def rotate_and_store(
    qkv: Tensor,  # (rows, (heads + 2 * kv_heads) * dim), perhaps some columns of a wider tensor
    keys: Tensor,  # (slots, kv_heads, dim)
    values: Tensor,
    slots: Tensor | None,  # None for a layer that has only q, and reads another layer's cache
    positions: Tensor,
    *,
    rotary: tuple[Tensor, Tensor] | None,  # cos and sin, (context, pairs); a head's later features stay
    norms: tuple[Norm, Norm] | None,  # of each head of q, and of k
    v_norm: Norm | None = None,  # only with `norms`, whose `eps` it has
) -> Tensor:
    """Write k and v to the cache, and return q as (rows, heads, dim)."""
    _, kv_heads, dim = keys.shape
    heads = qkv.shape[1] // dim - (0 if slots is None else 2 * kv_heads)
    q = qkv.new_empty(len(qkv), heads, dim)
    _rotate_and_store[len(qkv), kv_heads](
        *(qkv, qkv.stride(0), q, keys, values, slots, positions, *(rotary or (None, None))),
        *((norms[0].weight, norms[1].weight) if norms else (None, None)),
        v_norm and v_norm.weight,
        EPS=norms[0].eps if norms else 0.0,
        HEADS=heads,
        KV_HEADS=kv_heads,
        LANES=triton.next_power_of_2(heads // kv_heads + 2),
        DIM=dim,
        PAIRS=rotary[0].shape[1] if rotary else 0,
        WIDTH=triton.next_power_of_2(dim),
    )
    return q


def activate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """Both may be columns of wider tensors."""
    rows, size = gate.shape
    out = gate.new_empty(rows, size)
    _activate[rows, triton.cdiv(size, 1024)](
        *(gate, gate.stride(0), up, up.stride(0), out, *map(float, activation)), SIZE=size, WIDTH=1024
    )
    return out


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scale: tl.float32,
    carry: tl.float32,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    inside = tl.arange(0, WIDTH) < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * tl.num_programs(1) * SIZE + columns
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        x = carry * (x + scale * tl.load(update + at, inside, 0.0).to(tl.float32))
        tl.store(residual + at, x, inside)
    if weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 0) / SIZE + EPS)
        tl.store(out + at, x * tl.load(weight + columns, inside, 0.0), inside)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    stride: tl.int32,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    v_norm: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LANES: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    # The lanes are the query heads of one KV head, then its key, then its value.
    group = HEADS // KV_HEADS
    lane, dims = tl.arange(0, LANES)[:, None], tl.arange(0, WIDTH)[None, :]
    inside, rotated = dims < DIM, dims < 2 * PAIRS
    is_q, is_k, is_v = (lane < group) & inside, (lane == group) & inside, (lane == group + 1) & inside
    if slots is None:
        is_k, is_v = is_q, is_q
    head = tl.where(lane < group, kv_head * group + lane, HEADS + (lane - group) * KV_HEADS + kv_head)
    source = qkv + row * stride + head * DIM
    # The feature that each is rotated with.
    partners = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)
    x = tl.load(source + dims, is_q | is_k | is_v, 0.0).to(tl.float32)
    partner = tl.load(source + partners, (is_q | is_k) & rotated, 0.0).to(tl.float32)

    if q_norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + EPS)[:, None]
    if slots is not None:
        cached = (tl.load(slots + row).to(tl.int64) * KV_HEADS + kv_head) * DIM + 0 * lane + dims
        value = x if v_norm is None else x * factor * tl.load(v_norm + dims, inside, 0.0)
        tl.store(values + cached, value, is_v)

    if q_norm is not None:
        x *= factor * tl.where(is_q, tl.load(q_norm + dims, inside, 0.0), tl.load(k_norm + dims, inside, 0.0))
        partner *= factor * tl.where(
            is_q, tl.load(q_norm + partners, rotated, 0.0), tl.load(k_norm + partners, rotated, 0.0)
        )
    if cos is not None:
        angle = tl.load(positions + row).to(tl.int64) * PAIRS + dims % PAIRS
        c, s = tl.load(cos + angle, rotated, 1.0), tl.load(sin + angle, rotated, 0.0)
        x = x * c + partner * tl.where(dims < PAIRS, -s, s)

    if slots is not None:
        tl.store(keys + cached, x, is_k)
    tl.store(q + (row * HEADS + head) * DIM + dims, x, is_q)


@triton.jit
def _activate(
    gates: tl.tensor,
    gate_stride: tl.int32,
    ups: tl.tensor,
    up_stride: tl.int32,
    out: tl.tensor,
    slope: tl.float32,
    cubic: tl.float32,
    shift: tl.float32,
    limit: tl.float32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = columns < SIZE
    gate = tl.load(gates + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, inside, 0.0).to(tl.float32)
    # Not `minimum`, which would turn a NaN into the limit.
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    result = gate * tl.sigmoid(gate * (slope + cubic * gate * gate)) * (up + shift)
    tl.store(out + row * SIZE + columns, result, inside)
