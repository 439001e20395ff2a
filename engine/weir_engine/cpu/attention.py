"""Paged attention. It goes through the keys in chunks with a running softmax, as FlashAttention does."""

from array import array
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import types

from weir_engine.cpu.native import (
    Octets,
    Words,
    address,
    aligned,
    call_address,
    exp,
    kernel,
    larger,
    operation,
)
from weir_engine.cpu.tile import ROWS, STRIPS
from weir_engine.cpu.work_queue import num_threads, tasks
from weir_engine.patches.flat_pass import LayerShape
from weir_engine.runner import BLOCK_SIZE, Batch, Floats, Ints

# An attention sink's logit that gets no weight, for models without sinks.
NO_SINK = -1e30
# How many queries (tokens times the heads that share a KV head) are processed together.
_QUERIES = 8 * ROWS
_CHUNK_BLOCKS = 16
# With fewer tasks than this for each thread, a long context is split between several tasks.
_TASKS_PER_THREAD = 6
# The columns of a query's scratch row: its softmax so far, a chunk's scores, its output, and last itself.
_PEAK, _TOTAL, _SCORES = 0, 1, 16
_RESULT = _SCORES + _CHUNK_BLOCKS * BLOCK_SIZE
_NO_HORIZONS = np.empty((0, 2), np.int32)
_tile = operation(types.void(*[types.int64] * 9))(call_address)


class RowLayout(NamedTuple):
    """Where a step's rows are in the cache."""

    positions: Ints
    horizons: Ints  # (rows, 2) as in `ImageRows`, or empty if no row looks ahead
    tables: Ints
    tiles: Ints  # (tiles, 3): a sequence, a first row and a number of rows

    @classmethod
    def of(cls, batch: Batch, group: int) -> "RowLayout":
        ahead = batch.images.horizons if batch.images else None
        horizons = _NO_HORIZONS if ahead is None else ahead.numpy()
        height, tiles = max(1, _QUERIES // group), array("i")
        if len(batch.tokens) == len(batch.lengths):
            rows = batch.starts[:-1]
            return cls(
                batch.positions,
                horizons,
                batch.padded_tables(),
                np.stack([rows, rows, np.ones_like(rows)], 1),
            )
        for sequence, (start, stop) in enumerate(pairwise(batch.starts.tolist())):
            for first in range(start, stop, height):
                tiles.fromlist([sequence, first, min(height, stop - first)])
        return cls(batch.positions, horizons, batch.padded_tables(), np.asarray(tiles).reshape(-1, 3))


class Heads(NamedTuple):
    """One layer's attention parameters."""

    value_dim: int
    scale: np.float32
    window: int  # 0 is none
    softcap: np.float32  # 0 is none
    sinks: Floats  # (heads,)


class Pages(NamedTuple):
    """One layer's cache, as bytes, and the tile kernel for its type."""

    keys: Octets
    values: Octets
    tile: int


def new_scratch(threads: int, shapes: list[LayerShape]) -> Floats:
    """Room for each task in progress: a row for each query, and one for lists of addresses."""
    queries = max([_QUERIES, *(shape.heads // shape.kv_heads for shape in shapes)])
    width = _RESULT + max((shape.key_dim + shape.value_dim for shape in shapes), default=0)
    # An odd number of cache lines, or the rows would evict one another.
    lines = (width // 16 + STRIPS + 2) | 1
    return aligned((threads * _TASKS_PER_THREAD, queries + 1, lines * 16), np.float32)


@kernel
def _multiply(
    tile: int, rows: int, x: int, out: int, stride: int, pieces: Words, depth: int, add: bool
) -> None:
    """The tile kernel, for any number of rows."""
    for left in range((rows + ROWS - 1) // ROWS if len(pieces) * depth else 0, 0, -1):
        height = (rows + left - 1) // left
        _tile(tile, height, x, out, stride, address(pieces), len(pieces), depth, add)
        rows, x, out = rows - height, x + height * stride, out + height * stride


@kernel
def _weigh(row: Floats, start: int, stop: int, end: int, softcap: np.float32, width: int) -> None:
    """Turn a query's scores from `start` to `stop` into weights, and the others before `end` into zeros."""
    scores, result = row[_SCORES + start : _SCORES + stop], row[_RESULT:]
    if softcap:
        for index in range(len(scores)):
            scores[index] = softcap * np.tanh(scores[index] / softcap)
    peak, total = row[_PEAK], np.float32(0)
    for index in range(len(scores)):
        peak = larger(peak, scores[index])
    for index in range(len(scores)):
        weight = exp(scores[index] - peak)
        scores[index] = weight
        total += weight
    if peak != row[_PEAK]:
        fading = exp(row[_PEAK] - peak)
        row[_PEAK], row[_TOTAL] = peak, row[_TOTAL] * fading
        for index in range(width):
            result[index] *= fading
    row[_TOTAL] += total
    row[_SCORES : _SCORES + start] = 0
    row[_SCORES + stop : _SCORES + end] = 0


@kernel
def _horizon(rows: RowLayout, row: int, config: Heads) -> int:
    """The last position that a row sees."""
    return int(rows.horizons[row, 1 if config.window else 0] if len(rows.horizons) else rows.positions[row])


@kernel
def _attend_blocks(
    rows: RowLayout, table: Ints, low: int, high: int, row: int, count: int, head: int, config: Heads,
    pages: Pages, query_at: int, work: Floats,
) -> None:  # fmt: skip
    """The `count` queries in `work`, from the row `row` on, against the blocks from `low` to `high`.

    While it reads a chunk's keys it prefetches their values, and then the next chunk's keys.
    """
    keys, values, tile = pages
    group, strips, stride = len(config.sinks) // keys.shape[1], values.shape[2], work.strides[0]
    length, strip_bytes = _horizon(rows, row + count // group - 1, config) + 1, values.strides[2]
    pieces = work[-1, : _CHUNK_BLOCKS * 4 * STRIPS].view(np.int64).reshape(_CHUNK_BLOCKS, 2 * STRIPS)
    head_keys, head_values = address(keys[0, head]), address(values[0, head])
    queries = address(work) + 4 * query_at
    for first in range(low, high, _CHUNK_BLOCKS):
        blocks, offset = min(_CHUNK_BLOCKS, high - first), first * BLOCK_SIZE
        for index in range(0, blocks, STRIPS):
            for side in range(STRIPS):
                block = table[first + min(index + side, blocks - 1)]
                pieces[0, side] = head_keys + block * keys.strides[0]
                pieces[0, STRIPS + side] = head_values + block * values.strides[0]
            scores = address(work) + 4 * (_SCORES + index * BLOCK_SIZE)
            _multiply(tile, count, queries, scores, stride, pieces[:1], keys.shape[2], False)

        end = min(blocks * BLOCK_SIZE, length - offset)
        for query in range(count):
            own = row + query // group
            stop = _horizon(rows, own, config) + 1 - offset
            start = min(max(0, rows.positions[own] + 1 - offset - config.window), end) if config.window else 0
            _weigh(work[query], start, min(max(start, stop), end), end, config.softcap, config.value_dim)

        # Don't read past the sequence's end: stale values there may be NaN.
        whole, rest = divmod(end, BLOCK_SIZE)
        for strip in range(0, strips, STRIPS):
            for index in range(blocks):
                block, later = table[first + index], table[min(first + _CHUNK_BLOCKS + index, high - 1)]
                for side in range(STRIPS):
                    within = min(strip + side, strips - 1) * strip_bytes
                    pieces[index, side] = head_values + block * values.strides[0] + within
                    pieces[index, STRIPS + side] = head_keys + later * keys.strides[0] + within
            weights, result = address(work) + 4 * _SCORES, address(work) + 4 * (_RESULT + strip * BLOCK_SIZE)
            _multiply(tile, count, weights, result, stride, pieces[:whole], BLOCK_SIZE, True)
            weights += 4 * BLOCK_SIZE * whole
            _multiply(tile, count, weights, result, stride, pieces[whole : whole + 1], rest, True)


@kernel
def _attend_share(
    rows: RowLayout, tile: int, head: int, share: int, shares: int, config: Heads,
    pages: Pages, q: Floats, work: Floats,
) -> None:  # fmt: skip
    """The queries of one tile's rows that use the key head `head`, against one share of their keys."""
    table, first, height = rows.tables[rows.tiles[tile, 0]], rows.tiles[tile, 1], rows.tiles[tile, 2]
    _, kv_heads, depth, _ = pages.keys.shape
    group, position = len(config.sinks) // kv_heads, rows.positions[first]
    query_at = _RESULT + (pages.values.shape[2] + STRIPS - 1) // STRIPS * STRIPS * BLOCK_SIZE
    for query in range(height * group):
        source = q[first + query // group, (head * group + query % group) * depth :]
        target = work[query, query_at:]
        for index in range(depth):
            target[index] = source[index] * config.scale
        work[query, _PEAK], work[query, _TOTAL] = NO_SINK, 0
        work[query, _RESULT:query_at] = 0
    low = max(0, position + 1 - config.window) // BLOCK_SIZE if config.window else 0
    blocks = _horizon(rows, first + height - 1, config) // BLOCK_SIZE + 1 - low
    start, stop = low + blocks * share // shares, low + blocks * (share + 1) // shares
    _attend_blocks(rows, table, start, stop, first, height * group, head, config, pages, query_at, work)


@kernel
def _finish(
    rows: RowLayout, tile: int, head: int, group: int, config: Heads, shares: Floats, out: Floats
) -> None:
    """Join the shares' softmaxes and the sink's."""
    first, size = rows.tiles[tile, 1], config.value_dim
    for query in range(rows.tiles[tile, 2] * group):
        own = head * group + query % group
        peak, target = config.sinks[own], out[first + query // group, own * size :]
        for share in range(len(shares)):
            peak = larger(peak, shares[share, query, _PEAK])
        total = exp(config.sinks[own] - peak)
        for share in range(len(shares)):
            total += shares[share, query, _TOTAL] * exp(shares[share, query, _PEAK] - peak)
        target[:size] = 0
        for share in range(len(shares)):
            source, weight = shares[share, query, _RESULT:], exp(shares[share, query, _PEAK] - peak) / total
            for index in range(size):
                target[index] += source[index] * weight


@kernel
def attend(
    queue: Words, thread: int, rows: RowLayout, config: Heads, pages: Pages,
    q: Floats, out: Floats, scratch: Floats,
) -> None:  # fmt: skip
    """Attention on the work queue. A row of `q` or `out` starts with its heads, concatenated."""
    tiles, group = len(rows.tiles), len(config.sinks) // pages.keys.shape[1]
    jobs, blocks = tiles * pages.keys.shape[1], rows.tables.shape[1]
    if config.window:
        blocks = min(blocks, config.window // BLOCK_SIZE)
    shares = max(1, min(num_threads(queue) * _TASKS_PER_THREAD // jobs, blocks // _CHUNK_BLOCKS))
    for task in tasks(queue, thread, jobs * shares):
        (head, tile), place = divmod(task // shares, tiles), task if shares > 1 else thread
        _attend_share(rows, tile, head, task % shares, shares, config, pages, q, scratch[place])
        if shares == 1:
            _finish(rows, tile, head, group, config, scratch[place : place + 1], out)
    if shares == 1:
        return
    for job in tasks(queue, thread, jobs):
        head, tile = divmod(job, tiles)
        _finish(rows, tile, head, group, config, scratch[job * shares : (job + 1) * shares], out)
