# mypy: disable-error-code="untyped-decorator"
"""Paged attention, for prefill, drafts and decode alike.

A program runs one task for all the heads that share a KV head, so it reads each key once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from weir_engine.cuda.kernels.tasks import MAX_PIECES, Field, Tasks, padded, wide_tile_rows
from weir_engine.cuda.kernels.tiles import launch_fitting, tiles_for
from weir_engine.runner import BLOCK_SIZE

# A kernel may read only globals of this type.
_LOG2E = tl.constexpr(math.log2(math.e))
_FIELDS = tl.constexpr(len(Field))
_FIRST_ROW = tl.constexpr(Field.FIRST_ROW.value)
_ROWS = tl.constexpr(Field.ROWS.value)
_TABLE = tl.constexpr(Field.TABLE.value)
_PIECE = tl.constexpr(Field.PIECE.value)
_PIECES = tl.constexpr(Field.PIECES.value)
_PREFIX = tl.constexpr(Field.PREFIX.value)
_FIRST_MEMBER = tl.constexpr(Field.FIRST_MEMBER.value)
_PREFIX_PIECES = tl.constexpr(Field.PREFIX_PIECES.value)


def attend(
    q: Tensor,  # (rows, heads, key_dim)
    keys: Tensor,  # (slots, kv_heads, key_dim), with this step's rows written
    values: Tensor,  # (slots, kv_heads, value_dim)
    positions: Tensor,
    tables: Tensor,
    launches: list[Tasks],
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    horizons: Tensor | None = None,  # (rows,) the last position that each sees, if not its own
    # (rows, heads, value_dim) for latent attention, whose values are a part of its keys too
    value_q: Tensor | None = None,
) -> Tensor:
    """(rows, heads, value_dim). All tensors are contiguous, and each row is in one tile."""
    rows, heads, key_dim = q.shape
    _, kv_heads, value_dim = values.shape
    key_width, value_width = padded(key_dim), padded(value_dim)
    out = q.new_empty(rows, heads, value_dim)
    tiles, priors, prior_totals = tiles_for(q.device), None, None
    for table, tile_rows, splittable, members, results in launches:
        # Within a window, the rows of a group see different keys.
        if members is not None and window:
            continue
        own_rows = min(tile_rows, wide_tile_rows(heads, kv_heads, key_dim, value_dim))
        lanes = padded(own_rows * heads // kv_heads)
        # Each piece's own softmax result, and the log of its denominator.
        places = (max(splittable, 1), tile_rows) if members is None else (results, 1)
        parts = q.new_empty(*places, heads, value_dim, dtype=torch.float32)
        totals = parts.new_empty(parts.shape[:3])
        shape = {"HEADS": heads, "VALUE_DIM": value_dim, "VALUE_WIDTH": value_width, "TILE_ROWS": tile_rows}
        at_once, warps, stages = tiles.narrow if lanes == 16 else tiles.wide
        launch_fitting(
            _attend[kv_heads, len(table), triton.cdiv(tile_rows, own_rows)],
            *(q, keys, values, sinks, horizons, positions, tables, table, out, parts, totals, float(scale)),
            *(members, priors, prior_totals, value_q),
            **shape,
            KV_HEADS=kv_heads,
            KEY_DIM=key_dim,
            KEY_WIDTH=key_width,
            WINDOW=window or 0,
            SOFTCAP=float(softcap or 0),
            OWN_ROWS=own_rows,
            LANES=lanes,
            KEYS=max(16, min(at_once, at_once * 128 // max(key_width, value_width))),
            BLOCK=BLOCK_SIZE,
            num_warps=warps if lanes * value_width > 8192 else 4,
            num_stages=stages,
        )
        # The narrow tasks come next, and start from the shared prefixes' results.
        priors, prior_totals = (None, None) if members is None else (parts, totals)
        if splittable:
            _join[splittable, heads, 4 if lanes > 16 else 1](
                table, parts, totals, out, **shape, PIECES=MAX_PIECES
            )
    return out


@triton.jit
def _sweep(
    state: tl.tuple,
    query: tl.tensor,
    value_query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    position: tl.tensor,
    horizon: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Carry a running softmax, in base 2, over these keys. Without MASKED every lane sees them all."""
    top, total, mixed = state
    key_dims, value_dims = tl.arange(0, query.shape[1])[None, :], tl.arange(0, mixed.shape[1])[None, :]
    for base in range(start, end, KEYS):
        place = base + tl.arange(0, KEYS)
        # Slots past the end hold anything, NaN too, so they are never read.
        written = place < end if MASKED else tl.full([KEYS], 1, tl.int1)
        block = tl.load(blocks + place // BLOCK, written, 0)
        slot = ((block.to(tl.int64) * BLOCK + place % BLOCK) * KV_HEADS)[:, None]
        key = tl.load(keys + slot * KEY_DIM + key_dims, written[:, None] & (key_dims < KEY_DIM), 0.0)
        value = tl.load(
            values + slot * VALUE_DIM + value_dims, written[:, None] & (value_dims < VALUE_DIM), 0.0
        )
        scores, factor = tl.dot(query, tl.trans(key)), scale * _LOG2E
        if value_query is not None:
            scores = tl.dot(value_query, tl.trans(value), scores)
        if SOFTCAP > 0:
            scores = SOFTCAP / scale * (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1)
        if MASKED:
            seen = written[None, :] & (place[None, :] <= horizon)
            if WINDOW:
                seen = seen & (place[None, :] > position - WINDOW)
            scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - new_top[:, None])
        fade = tl.exp2(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None])
        top = new_top
    return top, total, mixed


@triton.jit
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    horizons: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    scale: tl.float32,
    members: tl.tensor,
    priors: tl.tensor,
    prior_totals: tl.tensor,
    value_q: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    kv_head, task = tl.program_id(0), tl.program_id(1)
    fields = tasks + task * _FIELDS
    first_row, count, table = tl.load(fields + _FIRST_ROW), tl.load(fields + _ROWS), tl.load(fields + _TABLE)
    piece, pieces = tl.load(fields + _PIECE), tl.load(fields + _PIECES)
    # The tile's rows that go to programs before this one.
    before = tl.program_id(2) * OWN_ROWS if OWN_ROWS < TILE_ROWS else 0
    if OWN_ROWS < TILE_ROWS:
        first_row, count = first_row + before, tl.minimum(tl.maximum(count - before, 0), OWN_ROWS)
    if count == 0:
        return

    # A lane is one head of one row.
    row = tl.arange(0, LANES) // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, LANES) % (HEADS // KV_HEADS)
    live = (row < count)[:, None]
    own = first_row + row if members is None else tl.load(members + first_row + row, row < count, 0)
    lane = (own.to(tl.int64) * HEADS + head)[:, None]
    key_dims, value_dims = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    query = tl.load(q + lane * KEY_DIM + key_dims, live & (key_dims < KEY_DIM), 0.0)
    kept = live & (value_dims < VALUE_DIM)
    value_query = None if value_q is None else tl.load(value_q + lane * VALUE_DIM + value_dims, kept, 0.0)

    first_position = tl.load(positions + first_row) if members is None else tl.load(fields + _PREFIX)
    position = (first_position + row)[:, None]
    oldest = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    if members is not None:
        horizon, length = position, first_position
    elif horizons is None:
        horizon, length = position, first_position + count
    else:
        horizon = tl.load(horizons + first_row + row, row < count, 0)[:, None]
        length = tl.load(horizons + first_row + count - 1) + 1

    # Finite, so that a lane that has seen no key yet never computes inf - inf.
    top = tl.full([LANES], -1e30, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    mixed = tl.zeros([LANES, VALUE_WIDTH], tl.float32)
    if sinks is not None and members is None:
        top = tl.where(piece == 0, tl.load(sinks + head).to(tl.float32) * _LOG2E, top)
        total = tl.where(piece == 0, total + 1.0, total)
    if priors is not None:
        oldest, prefix_pieces = tl.load(fields + _PREFIX), tl.load(fields + _PREFIX_PIECES)
        first_prior = (tl.load(fields + _FIRST_MEMBER) + before + row) * prefix_pieces * HEADS + head
        for each in range(tl.where(piece == 0, prefix_pieces, 0)):
            prior = first_prior + each * HEADS
            log_total = tl.load(prior_totals + prior, row < count, 0.0)
            new_top = tl.maximum(top, log_total)
            fade, share = tl.exp2(top - new_top), tl.exp2(log_total - new_top)
            result = tl.load(priors + prior[:, None] * VALUE_DIM + value_dims, kept, 0.0)
            top, total = new_top, total * fade + share
            mixed = mixed * fade[:, None] + result * share[:, None]

    span = tl.cdiv(tl.cdiv(length - oldest, pieces), KEYS) * KEYS
    start = oldest + piece * span
    end = tl.minimum(start + span, length)
    keys, values, state = keys + kv_head * KEY_DIM, values + kv_head * VALUE_DIM, (top, total, mixed)
    if LANES > 16 and not WINDOW:
        # A wide tile is bound by arithmetic, and most of its keys need no mask.
        masked = start + tl.maximum(tl.minimum(end, first_position) - start, 0) // KEYS * KEYS
        state = _sweep(
            state, query, value_query, keys, values, tables + table, start, masked, position, horizon, scale,
            False, KV_HEADS, KEY_DIM, VALUE_DIM, WINDOW, SOFTCAP, KEYS, BLOCK,
        )  # fmt: skip
        start = masked
    top, total, mixed = _sweep(
        state, query, value_query, keys, values, tables + table, start, end, position, horizon, scale,
        True, KV_HEADS, KEY_DIM, VALUE_DIM, WINDOW, SOFTCAP, KEYS, BLOCK,
    )  # fmt: skip

    # The largest weight is about 1, so only a lane that saw nothing has so small a total.
    total = tl.maximum(total, 0.5)
    mixed = mixed / total[:, None]
    if members is None and pieces == 1:
        tl.store(out + lane * VALUE_DIM + value_dims, mixed, kept)
    else:
        place = task * TILE_ROWS + before + row if members is None else (first_row + row) * pieces + piece
        part = place * HEADS + head
        tl.store(parts + part[:, None] * VALUE_DIM + value_dims, mixed, kept)
        tl.store(totals + part, top + tl.log2(total), row < count)


@triton.jit
def _join(
    tasks: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Merge a split tile's pieces, weighted by their share of the softmax. Its first task does this."""
    task, head = tl.program_id(0), tl.program_id(1)
    fields = tasks + task * _FIELDS
    first_row, count = tl.load(fields + _FIRST_ROW), tl.load(fields + _ROWS)
    piece, pieces = tl.load(fields + _PIECE), tl.load(fields + _PIECES)
    if (piece > 0) | (pieces <= 1):
        return
    each, dims = tl.arange(0, PIECES), tl.arange(0, VALUE_WIDTH)
    kept = (each < pieces)[:, None] & (dims < VALUE_DIM)[None, :]
    for row in range(tl.program_id(2), count, tl.num_programs(2)):
        part = ((task + each) * TILE_ROWS + row) * HEADS + head
        logs = tl.load(totals + part, each < pieces, float("-inf"))
        shares = tl.exp2(logs - tl.max(logs, 0))
        results = tl.load(parts + part[:, None] * VALUE_DIM + dims[None, :], kept, 0.0)
        mixed = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
        lane = (first_row + row).to(tl.int64) * HEADS + head
        tl.store(out + lane * VALUE_DIM + dims, mixed, dims < VALUE_DIM)
