"""Models that have no fused pass: transformers' modules, with packed weights and paged attention."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from weir_decoder.model.cpu.attention import NO_SINK, Heads
from weir_decoder.model.cpu.modules import pack
from weir_decoder.model.cpu.paged_layers import PagedLayers
from weir_decoder.model.cpu.program import Argument, Program
from weir_decoder.model.cpu.scans import own_scans
from weir_decoder.model.cpu.work_queue import new_board
from weir_decoder.model.flat_pass import LayerShape, layer_shapes, transformers_logits
from weir_decoder.model.recurrent import States, is_recurrent
from weir_decoder.model.runner import Batch
from weir_decoder.model.vision.hooks import showing


class TransformersModel:
    def __init__(self, model: PreTrainedModel, quantize: str, cache: PagedLayers, threads: int) -> None:
        self._cache = cache
        self._q, self._k, self._v, self._out = (Argument(np.empty((0, 0), np.float32)) for _ in range(4))
        self._config = Argument(Heads(0, np.float32(0), 0, np.float32(0), np.empty(0, np.float32)))
        self._layers = [self._record(shape, threads) for shape in layer_shapes(model)]
        self.vocab_size: int = model.config.get_text_config(decoder=True).vocab_size
        pack(model, quantize, new_board(threads))
        self._model = model
        self.states = States(model) if is_recurrent(model.config) else None

    def logits(self, batch: Batch) -> Tensor:
        with showing(self._model, batch.images):
            return self._logits(batch)

    def _logits(self, batch: Batch) -> Tensor:
        self._cache.start(batch)
        rotary = batch.positions if batch.rotary is None else batch.rotary
        tokens, positions, wanted = map(torch.from_numpy, (batch.tokens, rotary, batch.wanted))
        if self.states is None:
            return transformers_logits(self._model, tokens, positions, wanted, self._attend)
        with own_scans(self._model):
            return transformers_logits(self._model, tokens, positions, wanted, self._attend, self.states.past)

    def _record(self, shape: LayerShape, threads: int) -> Program:
        program = Program(threads)
        layer = self._cache.record_store(program, shape, self._k, self._v)
        self._cache.record_attention(program, layer, self._config, self._q, self._out)
        return program

    def _attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, *,
        scale: float, window: int | None, softcap: float | None, sinks: Tensor | None,
    ) -> Tensor:  # fmt: skip
        heads, size = q.shape[1], v.shape[2]
        sink_logits = np.full(heads, NO_SINK, np.float32) if sinks is None else sinks.numpy()
        self._config.set(Heads(size, np.float32(scale), window or 0, np.float32(softcap or 0), sink_logits))
        for argument, states in ((self._q, q), (self._k, k), (self._v, v)):
            argument.set(np.ascontiguousarray(states.flatten(1).numpy()))
        self._out.set(np.empty((len(q), heads * size), np.float32))
        self._layers[layer].run()
        return torch.from_numpy(self._out.value).view(len(q), heads, size)
