"""Lets a model run a trial pass while its matrices are still in their files.

A trial pass shows shapes, and how rows and states flow between the matrices. Neither depends on their values.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from weir_engine.loading.weight_forms import READERS, is_transposed


@contextmanager
def stand_ins(model: nn.Module) -> Iterator[None]:
    """Each matrix that is not in memory has a cheap substitute, the same one every time."""
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as undo:
        for module in model.modules():
            for name, empty in list(module.named_parameters(recurse=False)):
                if not empty.is_meta or name not in getattr(module, READERS, ()):
                    continue
                # Each row is the one before, shifted by one, so a matrix takes the memory of its two edges.
                edges = torch.randn(sum(empty.shape), generator=generator).mul(0.02).to(empty.dtype)
                setattr(module, name, nn.Parameter(edges.as_strided(empty.shape, [1] * empty.ndim), False))
                undo.callback(setattr, module, name, empty)
                if not isinstance(module, nn.Embedding):
                    outputs = empty.shape[is_transposed(module)]
                    vars(module)["forward"] = partial(_project, outputs) if name == "weight" else _route
                    undo.callback(vars(module).pop, "forward", None)
        yield


def _project(outputs: int, x: Tensor) -> Tensor:
    inputs = x.shape[-1]
    normal = torch.rms_norm(x.float(), [inputs], eps=1e-12).to(x.dtype)
    return normal[..., torch.arange(1, outputs + 1) % inputs]


def _route(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return _project(hidden_states.shape[-1], hidden_states)
