"""The kernels one at a time, for models that run on transformers' own modules."""

from collections.abc import Callable

from numba import prange

from weir_decoder.model.cpu.attention import Heads, RowLayout, attend, store
from weir_decoder.model.cpu.native import SOURCES, Floats, Octets, Words, entry
from weir_decoder.model.cpu.products import project
from weir_decoder.model.cpu.work_queue import num_threads


def _compiled(sources: int) -> tuple[Callable[..., object], Callable[..., object]]:
    @entry
    def linear(queue: Words, matrix: int, x: Floats, out: Floats, workspace: Octets) -> int:
        for thread in prange(num_threads(queue)):
            project(queue, thread, matrix, x, out, False, workspace)
        return sources

    @entry
    def attention(
        queue: Words, rows: RowLayout, config: Heads, keys: Floats, values: Floats,
        q: Floats, k: Floats, v: Floats, out: Floats, scratch: Floats,
    ) -> int:  # fmt: skip
        for row in range(len(k)):
            for head in range(k.shape[1]):
                store(keys, values, rows.slots[row], head, k[row, head], v[row, head])
        for thread in prange(num_threads(queue)):
            attend(queue, thread, rows, config, keys, values, q, out, scratch)
        return sources

    return linear, attention


linear, attention = _compiled(SOURCES)
