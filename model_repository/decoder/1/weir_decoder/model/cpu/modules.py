"""Stand-ins for a model's linear layers, embeddings and experts, on packed weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from weir_decoder.model.cpu.matrix import Matrix
from weir_decoder.model.cpu.native import Octets, Words
from weir_decoder.model.cpu.ops import linear
from weir_decoder.model.cpu.products import new_workspace
from weir_decoder.model.cpu.work_queue import num_threads


class PackedLinear(nn.Module):
    def __init__(self, matrix: Matrix, queue: Words, workspace: Octets) -> None:
        super().__init__()
        self._matrix, self._queue, self._workspace = matrix, queue, workspace
        # Models ask a layer's weight for its dtype and device.
        self.weight = torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        matrix = self._matrix
        rows = np.ascontiguousarray(x.numpy(), np.float32).reshape(-1, matrix.inputs)
        out = np.empty((len(rows), matrix.outputs), np.float32)
        self._queue.fill(0)
        linear(self._queue, matrix.handle, rows, out, self._workspace)
        return torch.from_numpy(out.reshape(*x.shape[:-1], matrix.outputs))


class _PackedLookup(nn.Embedding):
    """A base class for the model's own embedding class, which may scale the rows that this looks up."""

    matrix: Matrix

    def forward(self, input: Tensor) -> Tensor:
        return torch.from_numpy(self.matrix.rows(input.numpy().ravel())).view(
            *input.shape, self.matrix.inputs
        )


class PackedExperts(nn.Module):
    """A mixture's experts, as transformers' experts interface describes them."""

    def __init__(self, experts: Any, quantize: str, queue: Words, workspace: Octets) -> None:
        super().__init__()
        self._up, self._down = (
            [PackedLinear(matrix, queue, workspace) for matrix in self._take(experts, name, quantize)]
            for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
        )
        self._activate = experts.float()._apply_gate if experts.has_gate else experts.act_fn

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)

    @staticmethod
    def _take(experts: Any, name: str, quantize: str) -> list[Matrix]:
        count = len(getattr(experts, name))
        matrices = [Matrix.of_expert(experts, name, expert, quantize) for expert in range(count)]
        delattr(experts, name)
        return matrices

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, rank = torch.where(top_k_index == expert)
            output = self._down[expert](self._activate(self._up[expert](hidden_states[rows])))
            result.index_add_(0, rows, output * top_k_weights[rows, rank, None])
        return result


def pack(model: nn.Module, quantize: str, queue: Words) -> None:
    """Convert `model` in place to float32 compute, with its large weights packed at their stored width."""
    matrices: dict[int, Matrix] = {}
    workspace = new_workspace(num_threads.py_func(queue))  # type: ignore[attr-defined]
    head = model.get_output_embeddings()  # type: ignore[operator]
    places = [(parent, name, child) for parent in model.modules() for name, child in parent.named_children()]
    for parent, name, child in places:
        if type(child) in (nn.Linear, Conv1D):
            matrices[id(child.weight)] = matrix = Matrix.joined([child], quantize, vocabulary=child is head)
            setattr(parent, name, PackedLinear(matrix, queue, workspace))
        elif PackedExperts.fits(child):
            setattr(parent, name, PackedExperts(child, quantize, queue, workspace))
    for _, _, child in places:
        if isinstance(child, nn.Embedding) and child is model.get_input_embeddings():  # type: ignore[operator]
            own = () if type(child) is nn.Embedding else (type(child),)
            matrix = matrices.get(id(child.weight)) or Matrix.joined([child], quantize, vocabulary=True)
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
