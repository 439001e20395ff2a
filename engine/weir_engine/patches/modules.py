"""Replaces the modules that hold a model's matrices, with ones that run on a device's own form of them."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from weir_engine.families.parts import Linear
from weir_engine.patches.internals import computes_in_float32, expert_functions

# One projection of all the experts of a layer, as a device keeps it.
S = TypeVar("S")
_EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


class DeviceWeights(Protocol[S]):
    def stand_in(self, linear: nn.Module, exact: bool) -> nn.Module:
        """What computes a linear layer. `exact` is for one that the model wants in float32."""

    def experts(self, linears: Sequence[Linear]) -> S: ...

    def through_experts(
        self, x: Tensor, chosen: Tensor, up: S, activation: Callable[[Tensor], Tensor], down: S
    ) -> Tensor:
        """A row for each row's each chosen expert."""


def is_matrix(model: PreTrainedModel, module: nn.Module, name: str) -> bool:
    """Whether a device takes this parameter in a form of its own, so that it need never be in the model."""
    if _is_experts(module):
        return name in _EXPERT_MATRICES
    embeds = isinstance(module, nn.Embedding) and module is model.get_input_embeddings()
    return name == "weight" and (_is_linear(module) or embeds)


def replace_modules(model: PreTrainedModel, weights: DeviceWeights[S]) -> None:
    """Replace the linear layers and the experts, in place."""

    def replace_children(parent: nn.Module, path: str) -> None:
        for name, child in list(parent.named_children()):
            if _is_linear(child):
                exact = computes_in_float32(model, f"{path}{name}.weight")
                setattr(parent, name, weights.stand_in(child, exact))
                continue
            replace_children(child, f"{path}{name}.")
            if _is_experts(child):
                setattr(parent, name, _Experts(child, weights))

    replace_children(model, "")


def replace_lookup(embedding: nn.Module, rows_of: Callable[[Tensor], Tensor]) -> None:
    """Take its rows from `rows_of`. It keeps its own class, which may scale them."""

    class Lookup(nn.Embedding):
        def forward(self, input: Tensor) -> Tensor:
            return rows_of(input.flatten()).reshape(*input.shape, -1)

    own = () if type(embedding) is nn.Embedding else (type(embedding),)
    embedding.__class__ = type("PackedEmbedding", (*own, Lookup), {})


def _is_linear(module: nn.Module) -> bool:
    # A subclass computes something else, so it keeps its weight.
    return type(module) in (nn.Linear, Conv1D)


def _is_experts(module: nn.Module) -> bool:
    return hasattr(module, "is_transposed")


class _Experts(nn.Module, Generic[S]):
    """A mixture's experts, as transformers' experts interface describes them."""

    def __init__(self, source: Any, weights: DeviceWeights[S]) -> None:
        super().__init__()

        def take(name: str) -> S:
            stacked = weights.experts([Linear(source, name, e) for e in range(len(getattr(source, name)))])
            delattr(source, name)
            return stacked

        self._up, self._down = take("gate_up_proj" if source.has_gate else "up_proj"), take("down_proj")
        self._through = weights.through_experts
        self._activation, self._norm = expert_functions(source)
        # What is left of it has the weights of those two, which move with the model.
        self.source = source

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = self._through(hidden_states, top_k_index, self._up, self._activation, self._down)
        if self._norm:
            out = self._norm(out, top_k_index.flatten())
        return (out.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
