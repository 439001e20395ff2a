"""Small steps as CUDA graphs, since Python takes longer to launch their kernels than the GPU to run them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weir_engine.cuda.device import CudaDevice
from weir_engine.cuda.step_inputs import StepInputs
from weir_engine.runner import Batch

log = logging.getLogger(__name__)

_DECODE_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
# A mixed step has prompts in it, so only a few of its rows need logits.
_MIXED_ROWS, _MIXED_LOGITS = (*range(128, 512, 64), *range(512, 2049, 128)), 256


class Size(NamedTuple):
    """What a graph's steps are padded to, as in `StepBuffer.upload_padded`."""

    rows: int
    wanted: int = 0  # 0 for a step that only decodes


def graph_sizes(decode_rows: int, mixed_rows: int) -> list[Size]:
    """In the order of preference: for decoding and then for mixed steps, each with the smallest first."""
    largest = next((rows for rows in _DECODE_ROWS if rows >= decode_rows), _DECODE_ROWS[-1])
    mixed = [Size(rows, min(rows, largest, _MIXED_LOGITS)) for rows in _MIXED_ROWS if rows <= mixed_rows]
    return [Size(rows) for rows in _DECODE_ROWS if rows <= largest] + mixed


class Graphs:
    """`forward` gives a step's logits. No sequence of a step that only decodes has over `widest` rows."""

    def __init__(
        self, gpu: CudaDevice, forward: Callable[[StepInputs], Tensor], logits: Tensor, widest: int
    ) -> None:
        self._gpu, self._forward, self._logits, self._widest = gpu, forward, logits, widest
        self.replays: dict[Size, Callable[[], object]] = {}

    def capture(self, sizes: list[Size], padded_step: Callable[[Size], StepInputs]) -> None:
        # The largest first, so that the others fit in its memory.
        replays = {size: self._gpu.capture(partial(self._fill, padded_step(size))) for size in sizes[::-1]}
        self.replays = {size: replay for size in sizes if (replay := replays[size])}
        if left_out := sorted({size.rows for size in sizes if size not in self.replays}):
            log.warning("this model's forward waits for the GPU: no CUDA graphs for %s rows", left_out)

    def size_for(self, batch: Batch) -> Size | None:
        if batch.images:
            return None
        rows, wanted = len(batch.tokens), len(batch.wanted)
        decodes = np.diff(batch.starts).max() <= self._widest
        large = (size for size in self.replays if size.rows >= rows)
        return next((size for size in large if (size.wanted >= wanted if size.wanted else decodes)), None)

    def replay(self, size: Size, wanted: int) -> Tensor:
        """The logits of the step that was just uploaded."""
        self.replays[size]()
        return self._logits[:wanted]

    @torch.inference_mode()
    def _fill(self, step: StepInputs) -> None:
        self._logits[: len(step.wanted)].copy_(self._forward(step))
