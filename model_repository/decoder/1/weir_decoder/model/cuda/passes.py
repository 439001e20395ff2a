"""The two ways to run a step on the GPU: transformers' modules, or the fused Llama-shaped layer."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from transformers import PreTrainedModel

from weir_decoder.model.cuda.device import CudaDevice
from weir_decoder.model.cuda.kernels.attention import attend
from weir_decoder.model.cuda.kernels.layer import add_norm, gated_silu, rotate_and_store
from weir_decoder.model.cuda.modules import Linear, Weights, rows_of
from weir_decoder.model.cuda.step_inputs import StepInputs
from weir_decoder.model.flat_pass import LayerShape, layer_shapes, transformers_logits
from weir_decoder.model.llama_shape import LlamaLayer, LlamaShape
from weir_decoder.model.recurrent import States, is_recurrent

# Each layer's keys and values, (slots, kv_heads, dim).
Cache = list[tuple[Tensor, Tensor]]


class Pass(Protocol):
    shapes: list[LayerShape]
    states: States | None

    def __call__(self, step: StepInputs, cache: Cache) -> Tensor:
        """The logits of the wanted rows, in any float format."""
        ...


class TransformersPass:
    """Runs transformers' own modules. It moves `model` to the GPU in place."""

    def __init__(self, model: PreTrainedModel, weights: Weights) -> None:
        weights.place_all()
        self._model = model
        self.shapes = layer_shapes(model)
        self.states = States(model) if is_recurrent(model.config) else None

    def __call__(self, step: StepInputs, cache: Cache) -> Tensor:
        slots = step.slots.long()

        def paged(layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            keys, values = cache[layer]
            keys.index_copy_(0, slots, k.to(keys.dtype))
            values.index_copy_(0, slots, v.to(keys.dtype))
            q = q.to(keys.dtype).contiguous()
            return attend(q, keys, values, step.positions, step.tables, step.launches, **options)

        with self.states.using(step.states) if self.states else nullcontext():
            past = self.states.past if self.states else None
            return transformers_logits(self._model, step.tokens, step.positions, step.wanted, paged, past)


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: tuple[Tensor, Tensor] | None
    rotary: tuple[Tensor, Tensor] | None
    window: int | None
    o: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class FusedPass:
    """Runs ten kernels per layer. It keeps no reference to the model on the host."""

    states: States | None = None

    def __init__(self, shape: LlamaShape, weights: Weights, gpu: CudaDevice, context: int) -> None:
        self.shapes = [LayerShape(shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim)] * len(
            shape.layers
        )
        self._eps, self._scale = shape.eps, shape.scale
        cos, sin = shape.rotary_table(context)
        self._rotary = cos.to(gpu.device), sin.to(gpu.device)
        self._embedding, self._lm_head = weights.embedding, weights.linear(shape.lm_head)
        self._norm = weights.placed(shape.norm)
        self._layers = [self._layer(layer, weights) for layer in shape.layers]

    def __call__(self, step: StepInputs, cache: Cache) -> Tensor:
        eps, positions = self._eps, step.positions
        residual, update = rows_of(self._embedding, step.tokens, self._norm.dtype), None
        for layer, (keys, values) in zip(self._layers, cache, strict=True):
            qkv = layer.qkv(add_norm(residual, update, layer.attention_norm, eps))
            q = rotate_and_store(
                qkv, keys, values, step.slots, positions, rotary=layer.rotary, norms=layer.head_norms, eps=eps
            )
            mixed = attend(
                q, keys, values, positions, step.tables, step.launches, scale=self._scale, window=layer.window
            )
            normed = add_norm(residual, layer.o(mixed.flatten(1)), layer.mlp_norm, eps)
            update = layer.down(gated_silu(layer.gate_up(normed)))
        return self._lm_head.forward(add_norm(residual, update, self._norm, eps).index_select(0, step.wanted))

    def _layer(self, layer: LlamaLayer, weights: Weights) -> _Layer:
        head_norms = None
        if layer.q_norm is not None and layer.k_norm is not None:
            head_norms = weights.placed(layer.q_norm), weights.placed(layer.k_norm)
        return _Layer(
            attention_norm=weights.placed(layer.attention_norm),
            qkv=weights.linear(layer.q, layer.k, layer.v),
            head_norms=head_norms,
            rotary=self._rotary if layer.rotary else None,
            window=layer.window,
            o=weights.linear(layer.o),
            mlp_norm=weights.placed(layer.mlp_norm),
            gate_up=weights.linear(layer.gate, layer.up),
            down=weights.linear(layer.down),
        )
