"""A batch as the kernels take it: packed into one array, copied once, and read through views."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from weir_engine.cuda.attention_plan import Plan, Planner, filled
from weir_engine.cuda.kernels.chunked_delta import Span, long_spans
from weir_engine.cuda.kernels.tasks import Field, Tasks
from weir_engine.patches.flat_pass import LayerShape
from weir_engine.runner import BLANK_STATE, BLOCK_SIZE, Batch, Ints
from weir_engine.vision.rows import ImageRows

if TYPE_CHECKING:
    from weir_engine.cuda.device import CudaDevice

# Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4

# Each layer's keys and values, (slots, kv_heads, dim).
Cache = list[tuple[Tensor, Tensor]]


class StepInputs(NamedTuple):
    """Views of the one device buffer. Padded steps of equal size have the same views."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    wanted: Tensor
    tables: Tensor  # each sequence's blocks, end to end
    launches: list[Tasks]
    # As in `Batch`, for a model with recurrent layers.
    starts: Tensor
    states: Tensor
    long: list[Span]
    rotary: Tensor
    images: ImageRows | None
    # (rows, layers * size) the pass's own `LayerEmbedding` of the tokens
    layer_inputs: Tensor | None = None


class StepBuffer:
    def __init__(
        self, gpu: "CudaDevice", shapes: list[LayerShape], rows: int, sequences: int, context: int
    ) -> None:
        self._gpu, self.planner = gpu, Planner(shapes, sequences, context)
        most = self.planner.most(rows)
        plan = (most.shared + most.narrow + most.wide) * len(Field) + most.members
        blocks = sequences * (context // BLOCK_SIZE + 1) + rows
        size = 9 * rows + plan + blocks + 14 * _ALIGNMENT
        self._buffer = torch.zeros(size, dtype=torch.int32, device=gpu.device)

    def upload(self, batch: Batch) -> StepInputs:
        return self._upload(batch, *self.planner.plan(batch))

    def upload_padded(
        self, batch: Batch, rows: int, spare_block: int, spare_state: int = 0, wanted: int = 0
    ) -> StepInputs:
        """Each added row is a sequence of its own in the spare places.

        `wanted` is for a step with prompts in it, and is the number of its rows of logits. Without it, all
        rows get logits, and no tile may be wide.
        """
        (plan, tables), real = self.planner.plan(batch), len(batch.tokens)
        plan = self.planner.padded(plan, range(real, rows), len(tables), wide=wanted > 0)
        whole = replace(
            batch,
            tokens=filled(batch.tokens, rows),
            positions=filled(batch.positions, rows),
            slots=filled(batch.slots, rows, spare_block * BLOCK_SIZE),
            wanted=filled(batch.wanted, wanted or rows),
            rotary=None if batch.rotary is None else filled(batch.rotary, rows),
            states=None,
        )
        if spare_state and batch.states is not None:
            # A graph has as many sequences as rows, so the last ones may be empty.
            starts = np.arange(rows + 1, dtype=np.int32) + real - len(batch.lengths)
            starts[: len(batch.starts)] = batch.starts
            states = filled(batch.states, rows, (BLANK_STATE, spare_state))
            whole = replace(whole, starts=starts.clip(max=rows), states=states)
        return self._upload(whole, plan, filled(tables, len(tables) + 1, spare_block))

    def _upload(self, batch: Batch, plan: Plan[Ints], tables: Ints) -> StepInputs:
        none = batch.tokens[:0]
        recurrent = (none, none) if batch.states is None else (batch.starts, batch.states)
        # `tables` and the carried rows go last, because their sizes vary between replays of one CUDA graph.
        # Of the two, a graph reads only `tables`, from a fixed start.
        arrays: tuple[Ints, ...] = (
            batch.tokens,
            batch.positions,
            batch.positions if batch.rotary is None else batch.rotary,
            batch.slots,
            batch.wanted,
            *recurrent,
            *plan,
        )
        arrays += tables, batch.carried[0] if batch.carried else none
        offsets = np.cumsum([0, *(array.size + -array.size % _ALIGNMENT for array in arrays)]).tolist()
        packed = np.zeros(offsets[-1], np.int32)
        for offset, array in zip(offsets, arrays, strict=False):
            packed[offset : offset + array.size] = array.ravel()
        self._gpu.upload(packed, self._buffer[: len(packed)])
        tokens, positions, rotary, slots, wanted, starts, states, *planned, _, carried = (
            self._buffer[offset : offset + array.size].view(array.shape)
            for offset, array in zip(offsets, arrays, strict=False)
        )
        if batch.carried:
            tokens.index_copy_(0, carried.long(), batch.carried[1].int())
        blocks, launches = self._buffer[offsets[-3] :], self.planner.launches(Plan(*planned))
        long = [] if batch.states is None else long_spans(batch.starts, batch.states)
        images = batch.images and batch.images.to(self._gpu.device)
        return StepInputs(
            tokens, positions, slots, wanted, blocks, launches, starts, states, long, rotary, images
        )
