"""Gives transformers' layers for the gated delta rule and Mamba-2 the fused pass's kernel.

Their own code for a CPU is slow. They only hand their state on, so it has the kernel's layout.
"""

import importlib.util
import sys
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from weir_engine.cpu.lanes import LANES
from weir_engine.cpu.native import aligned
from weir_engine.cpu.program import Launcher
from weir_engine.cpu.recurrence import Scan, Sequences, scan, state_shape
from weir_engine.families.parts import Recurrence, mamba_recurrence

# By model family, since another family may use the same function names for different arithmetic.
_FAMILIES = {
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid"),
    *("mamba2", "granitemoehybrid", "nemotron_h", "bamba", "falcon_h1"),
}


def replace_scans(model: nn.Module, threads: int) -> None:
    """The layers call functions of their Python module. They get a copy of it, so no other model changes."""
    spec = sys.modules[type(model).__module__].__spec__
    if not (spec and spec.loader and str(spec.parent).rpartition(".")[2] in _FAMILIES):
        return
    own, scans = importlib.util.module_from_spec(spec), _Scans(threads)
    spec.loader.exec_module(own)
    vars(own).update(
        torch_recurrent_gated_delta_rule=scans.delta_rule,
        torch_chunk_gated_delta_rule=scans.delta_rule,
        mamba2_scan_forward=scans.mamba,
    )
    for module in model.modules():
        if hasattr(module, "A_log"):
            module.__class__ = getattr(own, type(module).__name__)


class _Scans:
    """Inputs are (sequences, tokens, ...)."""

    def __init__(self, threads: int) -> None:
        self._scan, self._lanes = Launcher(scan, threads), aligned((threads, LANES), np.float32)
        self._layers: dict[object, Scan] = {}

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None,
        **_: object,
    ) -> tuple[Tensor, Tensor]:
        (key_heads, key_dim), (heads, value_dim) = k.shape[2:], v.shape[2:]
        if (sizes := (heads, key_heads, key_dim, value_dim)) not in self._layers:
            shape = Recurrence(*sizes, torch.ones(heads), torch.zeros(heads))
            self._layers[sizes] = Scan.of(shape, delta=True, activated=True)
        q, k = _of_length(key_dim**-0.5, q), _of_length(1, k)
        return self._run(self._layers[sizes], initial_state, q, k, v, g, beta)

    def mamba(
        self, module: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any, **_: object
    ) -> Tensor:
        if module not in self._layers:
            self._layers[module] = Scan.of(mamba_recurrence(module), delta=False, skip=module.D)
        before = cache.get_recurrent_state(module.layer_idx, state_idx=0) if cache is not None else None
        out, after = self._run(self._layers[module], before, C, B, x, dt, dt)
        if cache is not None:
            cache.update_recurrent_state(after, module.layer_idx)
        return out

    def _run(self, layer: Scan, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The output, in the shape of the values, and `state` after it has been updated in place."""
        count, length = inputs[0].shape[:2]
        q, k, v, steps, strengths = (each.contiguous().numpy().reshape(count * length, -1) for each in inputs)
        if state is None:
            state = torch.zeros(
                count, *state_shape(len(layer.rates), k.shape[1] // layer.key_heads, layer.value_dim)
            )
        sequences, out = _rectangle(count, length), np.empty_like(v)
        self._scan(sequences, layer, q, k, v, steps, strengths, state.numpy(), out, self._lanes)
        return torch.from_numpy(out).view(inputs[2].shape), state


def _of_length(length: float, heads: Tensor) -> Tensor:
    x = heads.numpy()
    return torch.from_numpy(x * (length / np.sqrt(np.einsum("...i,...i", x, x) + 1e-6))[..., None])


@lru_cache(maxsize=1)
def _rectangle(count: int, length: int) -> Sequences:
    each = np.arange(count + 1, dtype=np.int32)
    return Sequences(each * length, each[:-1, None].repeat(2, 1))
