"""Packs the weights of a model that runs on transformers' modules, and stands in for those that use them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from transformers import PreTrainedModel

from weir_engine.cpu.matrix import Matrix
from weir_engine.cpu.native import SOURCES, Octets, Words, entry
from weir_engine.cpu.products import new_workspace, project, project_experts
from weir_engine.cpu.program import Launcher
from weir_engine.cpu.work_queue import new_board, num_threads
from weir_engine.families.parts import Linear
from weir_engine.patches.modules import replace_lookup, replace_modules
from weir_engine.runner import Floats, Ints


def _compiled(sources: int) -> Callable[..., object]:
    """A pass has hundreds of products, and a `Launcher` takes longer to start one."""

    @entry
    def linear(queue: Words, matrix: int, x: Floats, out: Floats, workspace: Octets) -> int:
        for thread in prange(num_threads(queue)):
            project(queue, thread, matrix, x, out, False, workspace)
        return sources

    return linear


_linear = _compiled(SOURCES)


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
        _linear(self._queue, matrix.handle, rows, out, self._workspace)
        return torch.from_numpy(out.reshape(*x.shape[:-1], matrix.outputs))


class _Stacked(NamedTuple):
    matrices: list[Matrix]
    handles: Words


class Weights:
    """Converts `model` in place to float32 compute, with its large weights packed at their stored width."""

    def __init__(self, model: PreTrainedModel, quantize: str, threads: int) -> None:
        self._quantize, self._queue, self._workspace = quantize, new_board(threads), new_workspace(threads)
        self._project_experts = Launcher(project_experts, threads)
        embedding: Any = model.get_input_embeddings()
        # Only identities, since the experts keep this object, and it must not keep the unpacked weights.
        self._head, self._embedding_weight = id(model.get_output_embeddings()), id(embedding.weight)
        self._tied: Matrix | None = None
        replace_modules(model, self)
        if isinstance(embedding, nn.Embedding):
            table = self._tied or Matrix.of([Linear(embedding)], quantize, True)
            replace_lookup(embedding, lambda ids: torch.from_numpy(table.rows(ids.numpy())))
            embedding.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        nn.Module.float(model)
        for module in model.modules():
            # Loading rounded Gemma's scale to the checkpoint's type.
            if hasattr(module, "scalar_embed_scale"):
                module.embed_scale = torch.tensor(module.scalar_embed_scale)
        # A copy, since one small weight left in place would keep the whole checkpoint mapped.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()

    def stand_in(self, linear: nn.Module, exact: bool) -> nn.Module:
        matrix = Matrix.of([Linear(linear)], "none" if exact else self._quantize, id(linear) == self._head)
        if id(linear.weight) == self._embedding_weight:
            self._tied = matrix
        return PackedLinear(matrix, self._queue, self._workspace)

    def experts(self, linears: Sequence[Linear]) -> _Stacked:
        matrices = [Matrix.of([each], self._quantize) for each in linears]
        return _Stacked(matrices, np.array([each.handle for each in matrices], np.int64))

    def through_experts(
        self, x: Tensor, chosen: Tensor, up: _Stacked, activation: Callable[[Tensor], Tensor], down: _Stacked
    ) -> Tensor:
        experts = chosen.numpy().ravel()
        order = experts.argsort(kind="stable").astype(np.int32)
        starts = experts[order].searchsorted(np.arange(len(up.matrices) + 1)).astype(np.int32)

        def times(stacked: _Stacked, inputs: Tensor, sources: Ints) -> Tensor:
            rows = np.ascontiguousarray(inputs.numpy(), np.float32)
            out = np.empty((len(order), stacked.matrices[0].outputs), np.float32)
            self._project_experts(stacked.handles, starts, sources, rows, out, self._workspace)
            return torch.from_numpy(out)

        in_order = times(down, activation(times(up, x, order // chosen.shape[1])), order[:0])
        return in_order.index_select(0, torch.from_numpy(order.argsort()))
