# mypy: disable-error-code="untyped-decorator"
"""What lies between the matrix products of a Llama-shaped layer. Arithmetic is in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Add `update` to `residual` in place, and return the RMS norm of the sum."""
    rows, size = residual.shape
    out = torch.empty_like(residual)
    width = triton.next_power_of_2(size)
    warps = 8 if width > 2048 else 4
    _add_norm[rows,](residual, update, weight, out, EPS=eps, SIZE=size, WIDTH=width, num_warps=warps)
    return out


def rotate_and_store(
    qkv: Tensor,  # (rows, (heads + 2 * kv_heads) * dim)
    keys: Tensor,  # (slots, kv_heads, dim)
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    *,
    rotary: tuple[Tensor, Tensor] | None,  # cos and sin, (context, dim / 2)
    norms: tuple[Tensor, Tensor] | None,  # of each head of q, and of k
    eps: float,
) -> Tensor:
    """Write k and v to the cache, and return q as (rows, heads, dim)."""
    _, kv_heads, dim = keys.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    q = qkv.new_empty(len(qkv), heads, dim)
    _rotate_and_store[len(qkv), kv_heads](
        *(qkv, q, keys, values, slots, positions, *(rotary or (None, None)), *(norms or (None, None))),
        EPS=eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        LANES=triton.next_power_of_2(heads // kv_heads + 2),
        HALF=dim // 2,
        WIDTH=triton.next_power_of_2(dim // 2),
        num_warps=2,
    )
    return q


def gated_silu(gate_up: Tensor) -> Tensor:
    """silu of the left half of each row, times its right half."""
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _gated_silu[rows, triton.cdiv(size, 1024)](gate_up, out, SIZE=size, WIDTH=1024)
    return out


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    inside = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    x *= tl.rsqrt(tl.sum(x * x, 0) / SIZE + EPS)
    tl.store(out + at, x * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LANES: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    # The lanes are the query heads of one KV head, then its key, then its value.
    group = HEADS // KV_HEADS
    lane, dims = tl.arange(0, LANES)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = dims < HALF
    is_q, is_k, is_v = (lane < group) & inside, (lane == group) & inside, (lane == group + 1) & inside
    head = tl.where(lane < group, kv_head * group + lane, HEADS + (lane - group) * KV_HEADS + kv_head)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + dims
    low = tl.load(source, is_q | is_k | is_v, 0.0).to(tl.float32)
    high = tl.load(source + HALF, is_q | is_k | is_v, 0.0).to(tl.float32)

    cached = (tl.load(slots + row).to(tl.int64) * KV_HEADS + kv_head) * (2 * HALF) + 0 * lane + dims
    tl.store(values + cached, low, is_v)
    tl.store(values + cached + HALF, high, is_v)

    if q_norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPS)[:, None]
        low *= factor * tl.where(
            is_q, tl.load(q_norm + dims, inside, 0.0), tl.load(k_norm + dims, inside, 0.0)
        )
        rest = HALF + dims
        high *= factor * tl.where(
            is_q, tl.load(q_norm + rest, inside, 0.0), tl.load(k_norm + rest, inside, 0.0)
        )
    if cos is not None:
        angle = tl.load(positions + row).to(tl.int64) * HALF + dims
        c, s = tl.load(cos + angle, inside, 0.0), tl.load(sin + angle, inside, 0.0)
        low, high = low * c - high * s, high * c + low * s

    tl.store(keys + cached, low, is_k)
    tl.store(keys + cached + HALF, high, is_k)
    target = q + (row * HEADS + head) * (2 * HALF) + dims
    tl.store(target, low, is_q)
    tl.store(target + HALF, high, is_q)


@triton.jit
def _gated_silu(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = columns < SIZE
    gate = tl.load(gate_up + row * 2 * SIZE + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, gate * tl.sigmoid(gate) * up, inside)
