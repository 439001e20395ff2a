"""The KV cache of each attention layer, and the phases of a program that write and read it."""

import math
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from weir_engine.cpu.attention import Heads, Pages, RowLayout, attend, new_scratch
from weir_engine.cpu.native import Words, aligned, kernel
from weir_engine.cpu.program import Argument, Program
from weir_engine.cpu.tile import tile_kernel
from weir_engine.cpu.work_queue import tasks
from weir_engine.patches.flat_pass import LayerShape
from weir_engine.runner import BLOCK_SIZE, Batch, Floats, Ints

# numba has no arrays of float16, so they are held as their bits.
_HELD_AS = {torch.float32: np.float32, torch.float16: np.uint16}


class PagedLayer:
    """A block's keys have their tokens innermost, and its values are in strips of BLOCK_SIZE features."""

    def __init__(self, shape: LayerShape, window: int, dtype: torch.dtype) -> None:
        self.shape, self.window, self._tile = shape, window, tile_kernel(dtype)
        strips = -(-shape.value_dim // BLOCK_SIZE)
        sizes = (shape.key_dim, BLOCK_SIZE), (strips, BLOCK_SIZE, BLOCK_SIZE)
        self.keys, self.values = (
            Argument(np.empty((0, shape.kv_heads, *of), _HELD_AS[dtype])) for of in sizes
        )
        self.block_bytes = dtype.itemsize * shape.kv_heads * sum(map(math.prod, sizes))
        self.pages = Argument(self._pages())

    def allocate(self, blocks: int) -> None:
        for array in (self.keys, self.values):
            array.set(aligned((blocks, *array.value.shape[1:]), array.value.dtype.type))
        self.pages.set(self._pages())

    def _pages(self) -> Pages:
        return Pages(self.keys.value.view(np.uint8), self.values.value.view(np.uint8), self._tile)


class _Places:
    """Where a step's rows and their sequences are in one pool of blocks."""

    def __init__(self) -> None:
        ints, table = np.empty(0, np.int32), np.empty((0, 0), np.int32)
        self.slots, self.layout = Argument(ints), Argument(RowLayout(ints, table, table, table))

    def set(self, slots: Ints, layout: RowLayout) -> None:
        self.slots.set(slots)
        self.layout.set(layout)


class PagedLayers:
    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self.layers: list[PagedLayer] = []
        # The widest of any layer, or 0.
        self.window = 0
        self._dtype, self._threads = dtype, threads
        self._full, self._windowed = _Places(), _Places()
        self._scratch = Argument(np.empty((0, 0, 0), np.float32))
        self._group = 1

    def block_bytes(self, windowed: bool | None = None) -> int:
        """Of the layers with a window, of those without, or of all."""
        return sum(layer.block_bytes for layer in self.layers if windowed in (None, bool(layer.window)))

    def record_store(
        self, program: Program, shape: LayerShape, k: Argument, v: Argument, window: int = 0
    ) -> PagedLayer:
        """A new layer. A row of `k` or `v` starts with its heads, concatenated."""
        self.layers.append(layer := PagedLayer(shape, window, self._dtype))
        self.window, self._group = max(self.window, window), max(self._group, shape.heads // shape.kv_heads)
        program.call(_store, self._places(layer).slots, k, v, shape.value_dim, layer.keys, layer.values)
        return layer

    def record_attention(
        self, program: Program, layer: PagedLayer, config: Heads | Argument, q: Argument, out: Argument
    ) -> None:
        program.call(attend, self._places(layer).layout, config, layer.pages, q, out, self._scratch)

    def allocate(self, blocks: int, window_blocks: int) -> None:
        self._scratch.set(new_scratch(self._threads, [layer.shape for layer in self.layers]))
        for layer in self.layers:
            layer.allocate(window_blocks if layer.window else blocks)

    def start(self, batch: Batch) -> None:
        slots, layout = batch.slots, RowLayout.of(batch, self._group)
        self._full.set(slots, layout)
        if (places := batch.window_places) is not None:
            slots = places[slots // BLOCK_SIZE] * BLOCK_SIZE + slots % BLOCK_SIZE
            layout = layout._replace(tables=places[layout.tables])
        if self.window:
            self._windowed.set(slots, layout)

    def _places(self, layer: PagedLayer) -> _Places:
        return self._windowed if layer.window else self._full


@intrinsic  # type: ignore[untyped-decorator]
def _as_held(_: Any, cache: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, __: Any, given: Any) -> Any:
        if cache.dtype == types.float32:
            return given[1]
        return builder.bitcast(builder.fptrunc(given[1], ir.HalfType()), ir.IntType(16))

    return cache.dtype(cache, types.float32), generate


@kernel
def _store(
    queue: Words, thread: int, slots: Ints, k: Floats, v: Floats, value_dim: int,
    keys: NDArray[Any], values: NDArray[Any],
) -> None:  # fmt: skip
    heads, key_dim = keys.shape[1], keys.shape[2]
    for task in tasks(queue, thread, len(k) * heads):
        head, row = divmod(task, len(k))
        block, place = divmod(slots[row], BLOCK_SIZE)
        key, columns = k[row, head * key_dim :], keys[block, head]
        for index in range(key_dim):
            columns[index, place] = _as_held(keys, key[index])
        for strip in range(values.shape[2]):
            value, target = (
                v[row, head * value_dim + strip * BLOCK_SIZE :],
                values[block, head, strip, place],
            )
            for index in range(min(BLOCK_SIZE, value_dim - strip * BLOCK_SIZE)):
                target[index] = _as_held(values, value[index])
