"""CPU kernels for the two recurrences of hybrid models: the gated delta rule and Mamba-2.

transformers looks these functions up by name, so that a GPU library can replace its slow reference code, and
these replace it the same way. They go token by token and update a head's state in place, in the core's cache.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from weir_decoder.model.cpu.native import SOURCES, entry, kernel
from weir_decoder.model.runner import Floats

# Matched by model family, since another family may use the same function names for different arithmetic.
_DELTA_FAMILIES = {"qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid"}
_MAMBA_FAMILIES = {"mamba2", "granitemoehybrid", "nemotron_h", "bamba", "falcon_h1"}


@kernel
def _delta_token(
    state: Floats, q: Floats, k: Floats, v: Floats, decay: np.float32, beta: np.float32, out: Floats
) -> None:
    """`state` is (key, value). `v` is overwritten with the delta: `v` minus the state's prediction."""
    for row in range(len(state)):
        memory, weight = state[row], k[row] * decay
        for index in range(len(v)):
            v[index] -= memory[index] * weight
    for row in range(len(state)):
        memory, weight, query = state[row], k[row] * beta, q[row]
        for index in range(len(v)):
            kept = memory[index] * decay + v[index] * weight
            memory[index] = kept
            out[index] += kept * query


@kernel
def _mamba_token(state: Floats, x: Floats, b: Floats, c: Floats, decay: np.float32, out: Floats) -> None:
    """`state` is (features, state size)."""
    for row in range(len(state)):
        memory, weight, total = state[row], x[row], np.float32(0)
        for index in range(len(b)):
            kept = memory[index] * decay + b[index] * weight
            memory[index] = kept
            total += kept * c[index]
        out[row] = total


def _compiled(sources: int) -> tuple[Callable[..., object], Callable[..., object]]:
    """States are (sequences, heads, ...), and the rest (sequences, tokens, heads or their groups, ...)."""

    @entry
    def delta(
        state: Floats, q: Floats, k: Floats, v: Floats, decay: Floats, beta: Floats, out: Floats
    ) -> int:
        heads = state.shape[1]
        for task in prange(len(state) * heads):
            s, h = np.int64(task) // heads, np.int64(task) % heads
            g = h * k.shape[2] // heads
            for t in range(k.shape[1]):
                at = s, t, h
                _delta_token(state[s, h], q[s, t, g], k[s, t, g], v[at], decay[at], beta[at], out[at])
        return sources

    @entry
    def mamba(state: Floats, x: Floats, b: Floats, c: Floats, decay: Floats, out: Floats) -> int:
        heads = state.shape[1]
        for task in prange(len(state) * heads):
            s, h = np.int64(task) // heads, np.int64(task) % heads
            g = h * b.shape[2] // heads
            for t in range(b.shape[1]):
                _mamba_token(state[s, h], x[s, t, h], b[s, t, g], c[s, t, g], decay[s, t, h], out[s, t, h])
        return sources

    return delta, mamba


_delta, _mamba = _compiled(SOURCES)


def _arrays(*tensors: Tensor) -> list[Floats]:
    return [tensor.contiguous().numpy() for tensor in tensors]


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **_: object
) -> tuple[Tensor, Tensor]:
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    out = torch.zeros(v.shape)
    _delta(initial_state.numpy(), *_arrays(q * q.shape[-1] ** -0.5, k, v.clone(), g.exp(), beta, out))
    return out, initial_state


def _mamba_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *, D: Tensor, dt_bias: Tensor,
    initial_states: Tensor, dt_limit: tuple[float, float] = (0, math.inf), **_: object,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    dt = nn.functional.softplus(dt + dt_bias).clamp(*dt_limit)
    out = torch.empty(x.shape)
    _mamba(initial_states.numpy(), *_arrays(x * dt[..., None], B, C, (dt * A).exp(), out))
    return out.addcmul_(x, D[:, None]), initial_states


def _mamba_step(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, *,
    dt_bias: Tensor, z: Tensor | None = None, **_: object,
) -> Tensor:  # fmt: skip
    """One decode step. transformers passes per-head values repeated for each of the head's features."""
    inputs = x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None]
    out = _mamba_scan(*inputs, D=D[:, 0], dt_bias=dt_bias[:, 0], initial_states=state)[0][:, 0]
    return out if z is None else out * nn.functional.silu(z)


@contextmanager
def own_scans(model: nn.Module) -> Iterator[None]:
    """Patch in these kernels for one pass, and then restore transformers' own functions."""
    module = vars(sys.modules[type(model).__module__])
    family = module["__package__"].rpartition(".")[2]
    ours: dict[str, object] = {}
    if family in _DELTA_FAMILIES:
        ours = {"torch_recurrent_gated_delta_rule": _delta_rule, "torch_chunk_gated_delta_rule": _delta_rule}
    elif family in _MAMBA_FAMILIES:
        ours = {"mamba2_selective_state_update": _mamba_step, "mamba2_chunk_scan": _mamba_scan}
    theirs = {name: module[name] for name in ours}
    module.update(ours)
    try:
        yield
    finally:
        module.update(theirs)
