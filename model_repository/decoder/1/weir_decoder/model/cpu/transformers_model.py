"""Models that are not Llama-shaped: transformers' modules, with packed weights and paged attention."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from weir_decoder.model.cpu.attention import NO_SINK, Heads, RowLayout, cache_shapes, new_scratch
from weir_decoder.model.cpu.modules import pack
from weir_decoder.model.cpu.native import aligned
from weir_decoder.model.cpu.ops import attention
from weir_decoder.model.cpu.scans import own_scans
from weir_decoder.model.cpu.work_queue import new_board
from weir_decoder.model.flat_pass import layer_shapes, transformers_logits
from weir_decoder.model.recurrent import States, is_recurrent
from weir_decoder.model.runner import Batch


class TransformersModel:
    def __init__(self, model: PreTrainedModel, quantize: str, context: int, threads: int) -> None:
        self.shapes = layer_shapes(model)
        self.vocab_size: int = model.config.get_text_config(decoder=True).vocab_size
        self._queue = new_board(threads)
        self._scratch = new_scratch(threads, self.shapes, context)
        pack(model, quantize, self._queue)
        self._model = model
        self.states = States(model) if is_recurrent(model.config) else None

    def allocate(self, blocks: int) -> None:
        self._cache = [
            [aligned((blocks, *of), np.float32) for of in cache_shapes(shape)] for shape in self.shapes
        ]

    def logits(self, batch: Batch) -> Tensor:
        rows = RowLayout.of(batch, max((shape.heads // shape.kv_heads for shape in self.shapes), default=1))

        def attend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, *,
            scale: float, window: int | None, softcap: float | None, sinks: Tensor | None,
        ) -> Tensor:  # fmt: skip
            heads, size = q.shape[1], v.shape[2]
            sink_logits = np.full(heads, NO_SINK, np.float32) if sinks is None else sinks.numpy()
            layer_config = Heads(size, np.float32(scale), window or 0, np.float32(softcap or 0), sink_logits)
            states = [np.ascontiguousarray(each.numpy()) for each in (q.flatten(1), k, v)]
            out = np.empty((len(q), heads * size), np.float32)
            self._queue.fill(0)
            attention(self._queue, rows, layer_config, *self._cache[layer], *states, out, self._scratch)
            return torch.from_numpy(out).view(len(q), heads, size)

        tokens, positions, wanted = map(torch.from_numpy, (batch.tokens, batch.positions, batch.wanted))
        if self.states is None:
            return transformers_logits(self._model, tokens, positions, wanted, attend)
        with own_scans(self._model):
            return transformers_logits(self._model, tokens, positions, wanted, attend, self.states.past)
