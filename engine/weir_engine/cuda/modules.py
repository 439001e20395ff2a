"""Moves a model's matrices to the GPU one at a time, and stands in for the modules that use them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from weir_engine.cuda.device import CudaDevice
from weir_engine.cuda.fp8 import Fp8Matrix, scaling_of
from weir_engine.cuda.fp8_check import Fp8Check
from weir_engine.cuda.kernels.matrix import look_up, multiply_routed
from weir_engine.cuda.kernels.routing import Routes
from weir_engine.cuda.linear import Linear, Matrix, Table
from weir_engine.cuda.packing import Packed, pack, pack_fp8, pack_plain, stack_experts
from weir_engine.families import parts
from weir_engine.loading.quantizers import quantized
from weir_engine.loading.weight_forms import QuantizedWeight, Weight, dense, read_weight
from weir_engine.patches.internals import computes_in_float32
from weir_engine.patches.modules import replace_lookup, replace_modules
from weir_protocol.errors import WeirError
from weir_protocol.settings.engine import EngineSettings

# One projection of all experts, and its biases.
Stacked = tuple[Packed, Tensor | None]


class Weights:
    """Reads a model's matrices, and gives each the form in which the GPU keeps it."""

    def __init__(self, model: PreTrainedModel, gpu: CudaDevice, settings: EngineSettings) -> None:
        self._model, self._gpu, self._quantize = model, gpu, settings.quantize
        self._scalings = gpu.fp8_scalings if settings.fp8_products else frozenset()
        self._check = Fp8Check(gpu)
        self._embedding: Any = model.get_input_embeddings()
        self._embedding_weight = self._embedding.weight
        self._head = model.get_output_embeddings()
        self.embedding = self.table(parts.Linear(self._embedding))

    def placed(self, small: Tensor) -> Tensor:
        return small.detach().to(self._gpu.device, self._gpu.dtype)

    def table(self, linear: parts.Linear) -> Table:
        """A matrix whose rows are looked up."""
        return self._packed(self._read(linear, vocabulary=True))

    def linear(self, *linears: parts.Linear, exact: bool = False) -> Linear:
        """One layer in place of several that share their input. `exact` rounds no weight and no input."""
        matrices = [
            self.embedding if each.module.weight is self._embedding_weight else self._matrix(each, exact)
            for each in linears
        ]
        layer = Linear(matrices, self._biases(linears), self._gpu.dtype)
        for matrix in layer.matrices:
            if isinstance(matrix, Fp8Matrix):
                self._check.dense(matrix)
        return layer

    def experts(self, linears: Sequence[parts.Linear]) -> Stacked:
        experts: list[Packed] = []
        samples: list[QuantizedWeight] = []
        for weight in map(self._read, linears):
            if self._in_fp8(weight):
                experts.append(pack_fp8(weight, self._gpu.device))
                samples = [*samples[:1], weight]
            else:
                matrix = self._packed(weight)
                experts.append(pack_plain(matrix) if isinstance(matrix, Tensor) else matrix)
        if len({expert.form for expert in experts}) > 1:
            raise WeirError("on CUDA, the experts of a layer must all be quantized alike", "model")
        if samples:
            self._check.experts(samples)
        return stack_experts(experts), self._biases(linears)

    def place_all(self) -> None:
        """Move the whole model in place, with stand-ins for the modules that have its matrices."""
        model, gpu, stored = self._model, self._gpu, self._model.dtype
        replace_modules(model, self)
        table = self.embedding
        if isinstance(table, Packed):
            replace_lookup(self._embedding, partial(look_up, table, dtype=gpu.dtype))
            table = self.placed(torch.empty(0))
        self._embedding.weight = nn.Parameter(table, requires_grad=False)
        # Not `model.to(dtype)`: that would round the rotary frequencies too.
        for name, weight in model.named_parameters():
            rounded = weight.dtype == stored and not computes_in_float32(model, name)
            weight.data = weight.data.to(gpu.device, gpu.dtype if rounded else weight.dtype)
        nn.Module.to(model, gpu.device)

    def stand_in(self, linear: nn.Module, exact: bool) -> nn.Module:
        if not exact:
            return self.linear(parts.Linear(linear))
        if linear.weight.is_meta:
            linear.weight = nn.Parameter(dense(read_weight(linear)).float(), requires_grad=False)
        return linear

    @staticmethod
    def through_experts(
        x: Tensor, chosen: Tensor, up: Stacked, activation: Callable[[Tensor], Tensor], down: Stacked
    ) -> Tensor:
        """A row for each row's each chosen expert. It reads an expert once, and never syncs with the host.

        transformers' `batched_mm` copies an expert for each token. Its `grouped_mm` takes only 16-bit
        weights, and syncs on all but Hopper and datacenter Blackwell.
        """
        routes = Routes.of(chosen.flatten(), len(up[0].low))
        return multiply_routed(activation(multiply_routed(x, *up, routes)).to(x.dtype), *down, routes)

    def _biases(self, linears: Sequence[parts.Linear]) -> Tensor | None:
        biases = [each.bias() for each in linears]
        if all(bias is None for bias in biases):
            return None
        filled = (
            torch.zeros(each.width) if b is None else b for each, b in zip(linears, biases, strict=True)
        )
        return torch.cat([self.placed(bias) for bias in filled])

    def _matrix(self, linear: parts.Linear, exact: bool = False) -> Matrix:
        weight = self._read(linear, exact, vocabulary=linear.module is self._head)
        if not exact and self._in_fp8(weight) and (matrix := Fp8Matrix.of(weight, self._gpu.device)):
            return matrix
        return self._packed(weight)

    def _read(self, linear: parts.Linear, exact: bool = False, vocabulary: bool = False) -> Weight:
        weight = linear.weight()
        if isinstance(weight, QuantizedWeight):
            return weight
        return quantized(
            weight.detach().to(self._gpu.device), "none" if exact else self._quantize, vocabulary
        )

    def _in_fp8(self, weight: Weight) -> TypeGuard[QuantizedWeight]:
        return isinstance(weight, QuantizedWeight) and scaling_of(weight) in self._scalings

    def _packed(self, weight: Weight) -> Table:
        if isinstance(weight, QuantizedWeight):
            return pack(weight, self._gpu.device)
        return weight.to(self._gpu.dtype).contiguous()
