"""Paged attention. KV blocks are laid out like weight panels, so `tile.multiply` does both products."""

from array import array
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from weir_decoder.model.cpu.native import Floats, Words, address, aligned, exp, kernel, larger
from weir_decoder.model.cpu.tile import ROWS, Format, multiply
from weir_decoder.model.cpu.work_queue import claim
from weir_decoder.model.flat_pass import LayerShape
from weir_decoder.model.runner import BLOCK_SIZE, Batch, Ints

_CACHE = int(Format.CACHE)
# How many queries (tokens times the heads that share a KV head) are processed together per block.
_QUERIES = 4 * ROWS


class RowLayout(NamedTuple):
    """Where a step's rows are in the cache."""

    positions: Ints
    slots: Ints
    tables: Ints
    tiles: Ints  # (tiles, 3): a sequence, a first row and a number of rows

    @classmethod
    def of(cls, batch: Batch, group: int) -> "RowLayout":
        height, tiles = max(1, _QUERIES // group), array("i")
        for sequence, (start, stop) in enumerate(pairwise(batch.starts.tolist())):
            for first in range(start, stop, height):
                tiles.fromlist([sequence, first, min(height, stop - first)])
        return cls(batch.positions, batch.slots, batch.tables, np.asarray(tiles).reshape(-1, 3))


def cache_shapes(shape: LayerShape) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """One block's keys, with tokens innermost, and its values, in strips of BLOCK_SIZE features."""
    strips = -(-shape.value_dim // BLOCK_SIZE)
    return (shape.kv_heads, shape.key_dim, BLOCK_SIZE), (shape.kv_heads, strips, BLOCK_SIZE, BLOCK_SIZE)


def new_scratch(threads: int, shapes: list[LayerShape], context: int) -> Floats:
    """Each thread's scratch space. A row holds one query, its output and its attention scores."""
    queries = max([_QUERIES, *(shape.heads // shape.kv_heads for shape in shapes)])
    width = max((shape.key_dim + shape.value_dim for shape in shapes), default=0) + context + 4 * BLOCK_SIZE
    return aligned((threads, queries, width // BLOCK_SIZE * BLOCK_SIZE), np.float32)


@kernel
def store(keys: Floats, values: Floats, slot: int, head: int, key: Floats, value: Floats) -> None:
    block, place = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    column = keys[block, head]
    for index in range(len(key)):
        column[index, place] = key[index]
    for strip in range(values.shape[2]):
        source, target = value[strip * BLOCK_SIZE :], values[block, head, strip, place]
        for index in range(min(BLOCK_SIZE, len(source))):
            target[index] = source[index]


@kernel
def _softmax(scores: Floats, softcap: np.float32, sink: np.float32) -> np.float32:
    """An unnormalized softmax in place. Returns the denominator."""
    if softcap:
        for index in range(len(scores)):
            scores[index] = softcap * np.tanh(scores[index] / softcap)
    peak = sink
    for index in range(len(scores)):
        peak = larger(peak, scores[index])
    total: np.float32 = exp(sink - peak)
    for index in range(len(scores)):
        weight = exp(scores[index] - peak)
        scores[index] = weight
        total += weight
    return total


class Heads(NamedTuple):
    """One layer's attention parameters."""

    value_dim: int
    scale: np.float32
    window: int  # 0 is none
    softcap: np.float32  # 0 is none
    sinks: Floats  # (heads,)


# An attention sink's logit that gets no weight, for models without sinks.
NO_SINK = -1e30


@kernel
def _attend_tile(
    rows: RowLayout,
    tile: int,
    head: int,
    config: Heads,
    keys: Floats,
    values: Floats,
    q: Floats,
    out: Floats,
    work: Floats,
) -> None:
    """The queries of one tile's rows that share the key head `head`."""
    table, first, height = rows.tables[rows.tiles[tile, 0]], rows.tiles[tile, 1], rows.tiles[tile, 2]
    group, depth, strips = len(config.sinks) // keys.shape[1], keys.shape[2], values.shape[2]
    count, stride, position = height * group, work.strides[0], rows.positions[first]
    result_at = (depth + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE
    scores_at = result_at + strips * BLOCK_SIZE
    for query in range(count):
        source, target = q[first + query // group, (head * group + query % group) * depth :], work[query]
        for index in range(depth):
            target[index] = source[index] * config.scale

    length = position + height
    low = max(0, position + 1 - config.window) // BLOCK_SIZE if config.window else 0
    high = (length + BLOCK_SIZE - 1) // BLOCK_SIZE
    for block_index in range(low, high):
        scores = address(work[0, scores_at + block_index * BLOCK_SIZE :])
        ahead = (
            address(keys[table[block_index + 1], head])
            if block_index + 1 < high
            else address(values[table[low], head])
        )
        panel = address(keys[table[block_index], head])
        multiply(_CACHE, count, address(work), stride, panel, depth, scores, stride, False, ahead)

    for query in range(count):
        weights, stop = work[query, scores_at:], position + query // group + 1
        start = max(0, stop - config.window) if config.window else 0
        # The query is no longer needed, so its first element stores the softmax denominator.
        work[query, 0] = _softmax(
            weights[start:stop], config.softcap, config.sinks[head * group + query % group]
        )
        weights[low * BLOCK_SIZE : start] = 0
        weights[stop:length] = 0

    for block_index in range(low, high):
        scores = address(work[0, scores_at + block_index * BLOCK_SIZE :])
        # Don't read past the sequence's end: stale values there may be NaN.
        filled = min(BLOCK_SIZE, length - block_index * BLOCK_SIZE)
        block, following = (
            values[table[block_index], head],
            values[table[min(block_index + 1, high - 1)], head],
        )
        for strip in range(strips):
            panel, ahead = address(block[strip]), address(following[strip])
            result = address(work[0, result_at + strip * BLOCK_SIZE :])
            multiply(_CACHE, count, scores, stride, panel, filled, result, stride, block_index > low, ahead)

    for query in range(count):
        source, share = work[query, result_at:], np.float32(1) / work[query, 0]
        target = out[first + query // group, (head * group + query % group) * config.value_dim :]
        for index in range(config.value_dim):
            target[index] = source[index] * share


@kernel
def attend(
    queue: Words,
    thread: int,
    rows: RowLayout,
    config: Heads,
    keys: Floats,
    values: Floats,
    q: Floats,
    out: Floats,
    scratch: Floats,
) -> None:
    """Attention as one phase of the work queue. A row of `q` or `out` starts with its heads, concatenated."""
    tiles = len(rows.tiles)
    while True:
        start, stop = claim(queue, thread, tiles * keys.shape[1])
        if start == stop:
            return
        for task in range(start, stop):
            _attend_tile(rows, task % tiles, task // tiles, config, keys, values, q, out, scratch[thread])
