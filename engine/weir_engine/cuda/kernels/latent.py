# mypy: disable-error-code="untyped-decorator"
"""What latent attention does between its projections and its attention. Arithmetic is in float32."""

import triton
import triton.language as tl
from torch import Tensor

from weir_engine.families.parts import Norm


def rotate_and_store_latent(
    q: Tensor,  # (rows, heads, rotated) the features to rotate, as a view of the whole queries
    compressed: Tensor,  # (rows, rank + rotated), perhaps some columns of a wider tensor
    keys: Tensor,  # (slots, 1, rotated)
    latents: Tensor,  # (slots, 1, rank)
    slots: Tensor,
    positions: Tensor,
    *,
    rotary: tuple[Tensor, Tensor],  # cos and sin, (context, rotated / 2)
    norm: Norm,
) -> Tensor:
    """Write the latent's norm and the rotated key to the cache, and return the rotated `q`."""
    (rows, heads, rotated), rank = q.shape, latents.shape[2]
    out = q.new_empty(q.shape)
    _rotate_and_store_latent[rows,](
        *(q, q.stride(0), q.stride(1), compressed, compressed.stride(0), out, keys, latents),
        *(slots, positions, *rotary, norm.weight),
        EPS=norm.eps,
        HEADS=heads,
        LANES=triton.next_power_of_2(heads),
        PAIRS=rotated // 2,
        PAIR_WIDTH=triton.next_power_of_2(rotated // 2),
        RANK=rank,
        RANK_WIDTH=triton.next_power_of_2(rank),
    )
    return out


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, live: tl.tensor, c: tl.tensor, s: tl.tensor, PAIRS: tl.constexpr
) -> None:
    """Both point to the first feature of each pair."""
    first = tl.load(source, live, 0.0).to(tl.float32)
    second = tl.load(source + PAIRS, live, 0.0).to(tl.float32)
    tl.store(target, first * c - second * s, live)
    tl.store(target + PAIRS, second * c + first * s, live)


@triton.jit
def _rotate_and_store_latent(
    q: tl.tensor,
    row_stride: tl.int32,
    head_stride: tl.int32,
    compressed: tl.tensor,
    stride: tl.int32,
    out: tl.tensor,
    keys: tl.tensor,
    latents: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIR_WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, own = tl.load(slots + row).to(tl.int64), compressed + row * stride
    dims = tl.arange(0, RANK_WIDTH)
    latent = tl.load(own + dims, dims < RANK, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent, 0) / RANK + EPS)
    tl.store(latents + slot * RANK + dims, latent * tl.load(weight + dims, dims < RANK, 0.0), dims < RANK)

    head, pair = tl.arange(0, LANES)[:, None], tl.arange(0, PAIR_WIDTH)[None, :]
    angle, inside = tl.load(positions + row).to(tl.int64) * PAIRS + pair, pair < PAIRS
    c, s = tl.load(cos + angle, inside, 1.0), tl.load(sin + angle, inside, 0.0)
    _rotate(own + RANK + pair, keys + slot * 2 * PAIRS + pair, inside, c, s, PAIRS)
    source, target = q + row * row_stride + head * head_stride, out + (row * HEADS + head) * 2 * PAIRS
    _rotate(source + pair, target + pair, inside & (head < HEADS), c, s, PAIRS)
