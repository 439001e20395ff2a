"""Moves a model's matrices to the GPU one at a time, and stands in for the modules that use them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from weir_decoder.model import parts
from weir_decoder.model.cuda.device import CudaDevice
from weir_decoder.model.cuda.kernels.matrix import look_up, multiply, multiply_routed
from weir_decoder.model.cuda.kernels.routing import Routes
from weir_decoder.model.cuda.packing import Packed, join_outputs, pack, pack_plain, stack_experts
from weir_decoder.model.quantizers import quantized
from weir_decoder.model.weight_forms import QuantizedWeight, read_weight
from weir_protocol.errors import WeirError

# A 16-bit matrix stays a tensor, for cuBLAS.
Matrix = Tensor | Packed
# One projection of all experts, and its biases.
Stacked = tuple[Packed, Tensor | None]


class Linear(nn.Module):
    """The outputs of one or more matrices, side by side. Neighbours of one form share a product."""

    def __init__(self, matrices: Sequence[Matrix], bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        runs = [[matrices[0]]]
        for matrix in matrices[1:]:
            if _share_form(runs[-1][0], matrix):
                runs[-1].append(matrix)
            else:
                runs.append([matrix])
        self.matrices, self.bias = [_joined(run) for run in runs], bias
        self._bounds = [0, *accumulate(map(_outputs, self.matrices))]
        # Models ask a layer's weight for its type and device.
        first = self.matrices[0]
        self.weight = first if isinstance(first, Tensor) else first.low.new_empty(0, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        if len(self.matrices) == 1 and isinstance(self.matrices[0], Tensor):
            return nn.functional.linear(x, self.weight, self.bias)
        rows = x.reshape(-1, x.shape[-1])
        out = rows.new_empty(len(rows), self._bounds[-1])
        for matrix, start, stop in zip(self.matrices, self._bounds, self._bounds[1:], strict=False):
            bias = None if self.bias is None else self.bias[start:stop]
            if isinstance(matrix, Packed):
                multiply(rows, matrix, bias, out[:, start:stop])
            else:
                out[:, start:stop] = nn.functional.linear(rows, matrix, bias)
        return out.view(*x.shape[:-1], out.shape[1])


class _PackedLookup(nn.Embedding):
    """A base class for the model's own embedding class, which may scale the rows that this looks up."""

    matrix: Packed

    def forward(self, input: Tensor) -> Tensor:
        return look_up(self.matrix, input.flatten(), self.weight.dtype).view(*input.shape, -1)


class Experts(nn.Module):
    """A mixture's experts, as transformers' experts interface describes them."""

    def __init__(self, source: Any, weights: "Weights") -> None:
        super().__init__()
        self._up = self._take(source, "gate_up_proj" if source.has_gate else "up_proj", weights)
        self._down = self._take(source, "down_proj", weights)
        # What is left of it has the activation, and any norm.
        self.source = source

    @staticmethod
    def _take(source: Any, name: str, weights: "Weights") -> Stacked:
        stacked = weights.experts([parts.Linear(source, name, e) for e in range(len(getattr(source, name)))])
        delattr(source, name)
        return stacked

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        source = self.source
        activation = source._apply_gate if source.has_gate else source.act_fn
        out = through_experts(hidden_states, top_k_index, self._up, activation, self._down)
        if getattr(source, "has_post_expert_norm", False):
            out = source._apply_post_expert_norm(out, top_k_index.flatten())
        return (out.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


class Weights:
    """Reads a model's matrices, and gives each the form in which the GPU keeps it."""

    def __init__(self, model: PreTrainedModel, gpu: CudaDevice, quantize: str) -> None:
        self._model, self._gpu, self._quantize = model, gpu, quantize
        self._embedding: Any = model.get_input_embeddings()
        self._embedding_weight = self._embedding.weight
        self._head = model.get_output_embeddings()
        self.embedding = self._matrix(parts.Linear(self._embedding))

    def placed(self, small: Tensor) -> Tensor:
        return small.detach().to(self._gpu.device, self._gpu.dtype)

    def linear(self, *linears: parts.Linear, exact: bool = False) -> Linear:
        """One layer in place of several that share their input. `exact` ignores the `quantize` setting."""
        matrices = [
            self.embedding if each.module.weight is self._embedding_weight else self._matrix(each, exact)
            for each in linears
        ]
        return Linear(matrices, self._biases(linears), self._gpu.dtype)

    def experts(self, linears: Sequence[parts.Linear]) -> Stacked:
        experts = [pack_plain(m) if isinstance(m, Tensor) else m for m in map(self._matrix, linears)]
        if len({expert.form for expert in experts}) > 1:
            raise WeirError("on CUDA, the experts of a layer must all be quantized alike", "model")
        return stack_experts(experts), self._biases(linears)

    def place_all(self) -> None:
        """Move the whole model in place, with stand-ins for the modules that have its matrices."""
        model, gpu, stored = self._model, self._gpu, self._model.dtype
        exact = model._keep_in_fp32_modules_strict or ()
        self._replace_children(model, "", exact)
        embedding, matrix = self._embedding, self.embedding
        if isinstance(matrix, Packed):
            own = () if type(embedding) is nn.Embedding else (type(embedding),)
            embedding.__class__ = type("PackedEmbedding", (*own, _PackedLookup), {})
            embedding.matrix, matrix = matrix, self.placed(torch.empty(0))
        embedding.weight = nn.Parameter(matrix, requires_grad=False)
        # Not `model.to(dtype)`: that would round the rotary frequencies too.
        for name, weight in model.named_parameters():
            rounded = weight.dtype == stored and not any(part in name for part in exact)
            weight.data = weight.data.to(gpu.device, gpu.dtype if rounded else weight.dtype)
        nn.Module.to(model, gpu.device)

    def _replace_children(self, parent: nn.Module, path: str, exact: Iterable[str]) -> None:
        for name, child in list(parent.named_children()):
            # A subclass computes something else, so it keeps its weight.
            if type(child) not in (nn.Linear, Conv1D):
                self._replace_children(child, f"{path}{name}.", exact)
                if hasattr(child, "is_transposed"):
                    setattr(parent, name, Experts(child, self))
            elif not any(part in f"{path}{name}.weight" for part in exact):
                setattr(parent, name, self.linear(parts.Linear(child)))
            elif child.weight.is_meta:
                weight = read_weight(child)
                weight = weight if isinstance(weight, Tensor) else weight.dequantize()
                child.weight = nn.Parameter(weight.float(), requires_grad=False)

    def _biases(self, linears: Sequence[parts.Linear]) -> Tensor | None:
        biases = [each.bias() for each in linears]
        if all(bias is None for bias in biases):
            return None
        filled = (
            torch.zeros(each.width) if b is None else b for each, b in zip(linears, biases, strict=True)
        )
        return torch.cat([self.placed(bias) for bias in filled])

    def _matrix(self, linear: parts.Linear, exact: bool = False) -> Matrix:
        weight = linear.weight()
        if isinstance(weight, Tensor):
            vocabulary = linear.module is self._embedding or linear.module is self._head
            weight = quantized(
                weight.detach().to(self._gpu.device), "none" if exact else self._quantize, vocabulary
            )
        if isinstance(weight, QuantizedWeight):
            return pack(weight, self._gpu.device)
        return weight.to(self._gpu.dtype).contiguous()


def through_experts(
    x: Tensor, chosen: Tensor, up: Stacked, activation: Callable[[Tensor], Tensor], down: Stacked
) -> Tensor:
    """A row for each row's each chosen expert. It reads an expert once, and never syncs with the host.

    transformers' `batched_mm` copies an expert for each token. Its `grouped_mm` takes only 16-bit weights,
    and syncs on all but Hopper and datacenter Blackwell.
    """
    routes = Routes.of(chosen.flatten(), len(up[0].low))
    return multiply_routed(activation(multiply_routed(x, *up, routes)).to(x.dtype), *down, routes)


def rows_of(matrix: Matrix, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix.index_select(0, ids) if isinstance(matrix, Tensor) else look_up(matrix, ids, dtype)


def _outputs(matrix: Matrix) -> int:
    return len(matrix) if isinstance(matrix, Tensor) else matrix.outputs


def _share_form(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Packed) and isinstance(second, Packed):
        return first.shares_form(second)
    return type(first) is type(second)


def _joined(run: list[Any]) -> Matrix:
    if len(run) == 1:
        return run[0]  # type: ignore[no-any-return]
    return torch.cat(run) if isinstance(run[0], Tensor) else join_outputs(run)
