"""The kernels one at a time, for models that run on transformers' own modules."""

from collections.abc import Callable

from numba import prange

from weir_decoder.model.cpu.attention import Heads, RowLayout, attend, store
from weir_decoder.model.cpu.matrix import project
from weir_decoder.model.cpu.native import SOURCES, Floats, Octets, Words, entry
from weir_decoder.model.cpu.work_queue import members


def _compiled(sources: int) -> tuple[Callable[..., object], Callable[..., object]]:
    @entry
    def linear(board: Words, form: int, panels: Octets, x: Floats, out: Floats) -> int:
        for member in prange(members(board)):
            project(board, member, form, panels, x, x.shape[1], out, False)
        return sources

    @entry
    def attention(
        board: Words, rows: RowLayout, how: Heads, keys: Floats, values: Floats,
        q: Floats, k: Floats, v: Floats, out: Floats, scratch: Floats,
    ) -> int:  # fmt: skip
        for row in range(len(k)):
            for head in range(k.shape[1]):
                store(keys, values, rows.slots[row], head, k[row, head], v[row, head])
        for member in prange(members(board)):
            attend(board, member, rows, how, keys, values, q, out, scratch)
        return sources

    return linear, attention


linear, attention = _compiled(SOURCES)
