"""The two ways to run a step on the GPU: transformers' modules, or the fused Llama-shaped layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from weir_decoder.model.cuda.device import CudaDevice
from weir_decoder.model.cuda.kernels.attention import attend
from weir_decoder.model.cuda.kernels.int8 import Int8Linear
from weir_decoder.model.cuda.kernels.layer import add_norm, gated_silu, rotate_and_store
from weir_decoder.model.cuda.step_inputs import StepInputs
from weir_decoder.model.flat_pass import transformers_logits
from weir_decoder.model.llama_shape import LlamaLayer, LlamaShape
from weir_decoder.model.recurrent import States, is_recurrent
from weir_decoder.model.runner import FEWEST_INT8_OUTPUTS

# Each layer's keys and values, (slots, kv_heads, dim).
Cache = list[tuple[Tensor, Tensor]]
Linear = Callable[[Tensor], Tensor]


class Pass(Protocol):
    states: States | None

    def __call__(self, step: StepInputs, cache: Cache) -> Tensor:
        """The logits of the wanted rows, in any float format."""
        ...


class TransformersPass:
    """Runs transformers' own modules. It moves `model` to the GPU in place."""

    def __init__(self, model: PreTrainedModel, gpu: CudaDevice, int8: bool) -> None:
        stored = model.dtype
        exact = model._keep_in_fp32_modules_strict or ()
        if int8:
            _quantize(model, gpu)
        # Not `model.to(dtype)`: that would round the rotary frequencies too.
        for name, weight in model.named_parameters():
            rounded = weight.dtype == stored and not any(part in name for part in exact)
            weight.data = weight.data.to(gpu.device, gpu.dtype if rounded else weight.dtype)
        self._model = model
        nn.Module.to(model, gpu.device)
        self.states = States(model) if is_recurrent(model.config) else None

    def __call__(self, step: StepInputs, cache: Cache) -> Tensor:
        slots = step.slots.long()

        def paged(layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            keys, values = cache[layer]
            keys.index_copy_(0, slots, k.to(keys.dtype))
            values.index_copy_(0, slots, v.to(keys.dtype))
            q = q.to(keys.dtype).contiguous()
            return attend(q, keys, values, step.positions, step.tables, step.launches, **options)

        past = self.states.past if self.states else None
        return transformers_logits(self._model, step.tokens, step.positions, step.wanted, paged, past)


def _quantize(model: PreTrainedModel, gpu: CudaDevice) -> None:
    embedding = model.get_input_embeddings().weight
    for name, module in list(model.named_modules()):
        # Subclasses compute something else, and a tied output layer would be held twice.
        if type(module) in (nn.Linear, Conv1D) and module.weight is not embedding:
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            if len(weight) >= FEWEST_INT8_OUTPUTS:
                bias = None if module.bias is None else _placed(module.bias, gpu)
                model.set_submodule(name, Int8Linear(weight.to(gpu.device), bias))


def _placed(weight: Tensor, gpu: CudaDevice) -> Tensor:
    return weight.detach().to(gpu.device, gpu.dtype)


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

    def __init__(self, shape: LlamaShape, gpu: CudaDevice, int8: bool, context: int) -> None:
        self._gpu, self._int8 = gpu, int8
        self._eps, self._scale = shape.eps, shape.scale
        cos, sin = shape.rotary_table(context)
        self._rotary = cos.to(gpu.device), sin.to(gpu.device)
        self._embedding = _placed(shape.embedding.weight, gpu)
        tied = shape.lm_head.weight is shape.embedding.weight
        self._lm_head = (
            partial(nn.functional.linear, weight=self._embedding) if tied else self._merged(shape.lm_head)
        )
        self._norm = _placed(shape.norm, gpu)
        self._layers = [self._layer(layer) for layer in shape.layers]

    def __call__(self, step: StepInputs, cache: Cache) -> Tensor:
        eps, positions = self._eps, step.positions
        residual, update = self._embedding.index_select(0, step.tokens), None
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
        return self._lm_head(add_norm(residual, update, self._norm, eps).index_select(0, step.wanted))

    def _layer(self, layer: LlamaLayer) -> _Layer:
        gpu, head_norms = self._gpu, None
        if layer.q_norm is not None and layer.k_norm is not None:
            head_norms = _placed(layer.q_norm, gpu), _placed(layer.k_norm, gpu)
        return _Layer(
            attention_norm=_placed(layer.attention_norm, gpu),
            qkv=self._merged(layer.q, layer.k, layer.v),
            head_norms=head_norms,
            rotary=self._rotary if layer.rotary else None,
            window=layer.window,
            o=self._merged(layer.o),
            mlp_norm=_placed(layer.mlp_norm, gpu),
            gate_up=self._merged(layer.gate, layer.up),
            down=self._merged(layer.down),
        )

    def _merged(self, *parts: nn.Linear) -> Linear:
        """One product in place of several that share their input."""
        weight = torch.cat([_placed(part.weight, self._gpu) for part in parts])
        biases = [_placed(part.bias, self._gpu) for part in parts if part.bias is not None]
        bias = torch.cat(biases) if biases else None
        return (
            Int8Linear(weight, bias)
            if self._int8
            else partial(nn.functional.linear, weight=weight, bias=bias)
        )
