"""The Llama-shaped families, with no Python between the embedding and the logits."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from weir_decoder.model.cpu.attention import NO_SINK, RowLayout, cache_shapes, new_scratch
from weir_decoder.model.cpu.fused_kernel import Buffers, Weights, forward
from weir_decoder.model.cpu.matrix import Matrix
from weir_decoder.model.cpu.native import Floats, Words, aligned
from weir_decoder.model.cpu.products import new_workspace
from weir_decoder.model.cpu.work_queue import new_board
from weir_decoder.model.flat_pass import LayerShape
from weir_decoder.model.llama_shape import LlamaLayer, LlamaShape
from weir_decoder.model.runner import Batch


class FusedModel:
    """Runs the whole pass in one kernel. It keeps no reference to the transformers model."""

    states = None

    def __init__(self, shape: LlamaShape, quantize: str, context: int, threads: int) -> None:
        self.shapes = [LayerShape(shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim)] * len(
            shape.layers
        )
        head = Matrix.joined([shape.lm_head], quantize, vocabulary=True)
        tied = shape.embedding.weight is shape.lm_head.weight
        self._embedding = head if tied else Matrix.joined([shape.embedding], quantize, vocabulary=True)
        self.vocab_size = head.outputs
        self._matrices = [head]
        self._weights = _weights(shape, quantize, self._matrices, context, threads)
        self._queue = new_board(threads)
        self._scratch = new_scratch(threads, self.shapes, context)
        self._buffers = self._new_buffers(0)
        self._logits: Floats = aligned((0, self.vocab_size), np.float32)

    def allocate(self, blocks: int) -> None:
        self._cache = [
            aligned((len(self.shapes), blocks, *of), np.float32) for of in cache_shapes(self.shapes[0])
        ]

    def logits(self, batch: Batch) -> torch.Tensor:
        count, wanted, shape = len(batch.tokens), len(batch.wanted), self.shapes[0]
        if count > len(self._buffers.x):
            self._buffers = self._new_buffers(count)
        if wanted > len(self._logits):
            self._logits = aligned((wanted, self._logits.shape[1]), np.float32)
        self._buffers.x[:count, : self._weights.hidden] = self._embedding.rows(batch.tokens)
        self._queue.fill(0)
        rows = RowLayout.of(batch, shape.heads // shape.kv_heads)
        forward(
            self._queue,
            self._weights,
            self._buffers,
            rows,
            batch.wanted,
            *self._cache,
            self._scratch,
            self._logits,
        )
        return torch.from_numpy(self._logits[:wanted, : self.vocab_size])

    def _new_buffers(self, rows: int) -> Buffers:
        w, (heads, kv_heads, size, _) = self._weights, self.shapes[0]
        widths = (w.hidden, max(w.hidden, w.inner), (heads + 2 * kv_heads) * size, heads * size, 2 * w.inner)
        # One more cache line, or rows a power of two apart would evict one another.
        return Buffers(*(aligned((rows, -(-width // 16) * 16 + 16), np.float32) for width in widths))


def _weights(shape: LlamaShape, quantize: str, kept: list[Matrix], context: int, threads: int) -> Weights:
    layers, head = shape.layers, kept[0]

    def stacked(parts: Callable[[LlamaLayer], Sequence[torch.nn.Linear]]) -> Words:
        kept.extend(Matrix.joined(parts(layer), quantize) for layer in layers)
        return np.array([matrix.handle for matrix in kept[-len(layers) :]])

    def floats(*tensors: torch.Tensor | None) -> Floats:
        return np.array([[] if each is None else each.float().numpy() for each in tensors], np.float32)

    cos, sin = shape.rotary_table(context)
    return Weights(
        workspace=new_workspace(threads),
        hidden=head.inputs,
        inner=layers[0].down.in_features,
        eps=np.float32(shape.eps),
        scale=np.float32(shape.scale),
        qkv=stacked(lambda layer: (layer.q, layer.k, layer.v)),
        o=stacked(lambda layer: (layer.o,)),
        gate_up=stacked(lambda layer: (layer.gate, layer.up)),
        down=stacked(lambda layer: (layer.down,)),
        head=head.handle,
        norms=np.array([floats(layer.attention_norm, layer.mlp_norm) for layer in layers]),
        head_norms=np.array([floats(layer.q_norm, layer.k_norm) for layer in layers]),
        norm=floats(shape.norm)[0],
        rotary=np.array([layer.rotary for layer in layers], np.int32),
        windows=np.array([layer.window or 0 for layer in layers], np.int32),
        cos=cos.numpy(),
        sin=sin.numpy(),
        sinks=np.full(shape.heads, NO_SINK, np.float32),
    )
