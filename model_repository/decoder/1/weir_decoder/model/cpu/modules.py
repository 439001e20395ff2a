"""Stand-ins for a model's linear layers, embeddings and experts, on packed weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from weir_decoder.model.cpu.matrix import Matrix, format_of, padded
from weir_decoder.model.cpu.native import Words
from weir_decoder.model.cpu.ops import linear
from weir_decoder.model.runner import FEWEST_INT8_OUTPUTS


class PackedLinear(nn.Module):
    def __init__(self, matrix: Matrix, queue: Words) -> None:
        super().__init__()
        self._matrix, self._queue = matrix, queue
        # Models ask a layer's weight for its dtype and device.
        self.weight = torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        matrix = self._matrix
        rows = np.ascontiguousarray(x.numpy(), np.float32).reshape(-1, matrix.inputs)
        out = np.empty((len(rows), padded(matrix.outputs)), np.float32)
        self._queue.fill(0)
        linear(self._queue, int(matrix.form), matrix.panels, rows, out)
        return torch.from_numpy(
            np.ascontiguousarray(out[:, : matrix.outputs]).reshape(*x.shape[:-1], matrix.outputs)
        )


class _PackedLookup(nn.Embedding):
    """A base class for the model's own embedding class, which may scale the rows that this looks up."""

    matrix: Matrix

    def forward(self, input: Tensor) -> Tensor:
        return torch.from_numpy(self.matrix.rows(input.numpy().ravel())).view(
            *input.shape, self.matrix.inputs
        )


class PackedExperts(nn.Module):
    """A mixture's experts, as transformers' experts interface describes them."""

    def __init__(self, experts: Any, quantize: bool, queue: Words) -> None:
        super().__init__()
        self._up = self._take(experts, "gate_up_proj" if experts.has_gate else "up_proj", quantize, queue)
        self._down = self._take(experts, "down_proj", quantize, queue)
        self._activate = experts.float()._apply_gate if experts.has_gate else experts.act_fn

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)

    @staticmethod
    def _take(experts: Any, name: str, quantize: bool, queue: Words) -> list[PackedLinear]:
        weights = getattr(experts, name)
        biases = getattr(experts, f"{name}_bias") if experts.has_bias else [None] * len(weights)
        delattr(experts, name)
        form = format_of(weights.dtype, quantize)
        return [
            PackedLinear(Matrix(weight.T if experts.is_transposed else weight, bias, form), queue)
            for weight, bias in zip(weights, biases, strict=True)
        ]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, rank = torch.where(top_k_index == expert)
            output = self._down[expert](self._activate(self._up[expert](hidden_states[rows])))
            result.index_add_(0, rows, output * top_k_weights[rows, rank, None])
        return result


def pack(model: nn.Module, quantize: bool, queue: Words) -> None:
    """Convert `model` in place to float32 compute, with its large weights packed at their stored width."""
    matrices: dict[int, Matrix] = {}

    def matrix_of(weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(weight, bias, format_of(weight.dtype, quantize and len(weight) >= FEWEST_INT8_OUTPUTS))

    places = [(parent, name, child) for parent in model.modules() for name, child in parent.named_children()]
    for parent, name, child in places:
        if type(child) is nn.Linear:
            matrices[id(child.weight)] = matrix = matrix_of(child.weight, child.bias)
            setattr(parent, name, PackedLinear(matrix, queue))
        elif type(child) is Conv1D:
            setattr(parent, name, PackedLinear(matrix_of(child.weight.T, child.bias), queue))
        elif PackedExperts.fits(child):
            setattr(parent, name, PackedExperts(child, quantize, queue))
    for _, _, child in places:
        if isinstance(child, nn.Embedding) and child is model.get_input_embeddings():  # type: ignore[operator]
            own = () if type(child) is nn.Embedding else (type(child),)
            matrix = matrices.get(id(child.weight)) or matrix_of(child.weight)
            child.__class__ = type("PackedEmbedding", (*own, _PackedLookup), {"matrix": matrix})
            child.weight = nn.Parameter(torch.empty(0), requires_grad=False)
    model.float()
    for module in model.modules():
        # Loading rounded Gemma's scale to the checkpoint's type.
        if hasattr(module, "scalar_embed_scale"):
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    # A copy, since one small weight left in place would keep the whole checkpoint mapped.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
