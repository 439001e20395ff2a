"""One matrix product at a time, for models that run on transformers' own modules."""

from collections.abc import Callable

from numba import prange

from weir_decoder.model.cpu.native import SOURCES, Octets, Words, entry
from weir_decoder.model.cpu.products import project
from weir_decoder.model.cpu.work_queue import num_threads
from weir_decoder.model.runner import Floats


def _compiled(sources: int) -> Callable[..., object]:
    @entry
    def linear(queue: Words, matrix: int, x: Floats, out: Floats, workspace: Octets) -> int:
        for thread in prange(num_threads(queue)):
            project(queue, thread, matrix, x, out, False, workspace)
        return sources

    return linear


linear = _compiled(SOURCES)
