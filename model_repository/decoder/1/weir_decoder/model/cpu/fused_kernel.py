"""A Llama-shaped model's whole pass as one compiled call."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import prange

from weir_decoder.model.cpu.attention import Heads, RowLayout, attend, store
from weir_decoder.model.cpu.native import SOURCES, Floats, Octets, Words, entry, exp, kernel
from weir_decoder.model.cpu.products import project
from weir_decoder.model.cpu.work_queue import claim, num_threads
from weir_decoder.model.runner import Ints


class Weights(NamedTuple):
    """The first axis of all but `head`, `norm` and the rotary tables is the layer."""

    workspace: Octets
    hidden: int
    inner: int
    eps: np.float32
    scale: np.float32
    qkv: Words
    o: Words
    gate_up: Words
    down: Words
    head: int
    norms: Floats  # (layers, 2, hidden): before attention, before the MLP
    head_norms: Floats  # (layers, 2, head_dim) for q and k, or with an empty last axis
    norm: Floats
    rotary: Ints
    windows: Ints
    cos: Floats
    sin: Floats
    sinks: Floats  # (heads,) all without weight


class Buffers(NamedTuple):
    """Activations, one row per token of the step. A row may be wider than needed."""

    x: Floats
    normed: Floats
    qkv: Floats
    attended: Floats
    inner: Floats


@kernel
def _normalize(x: Floats, weight: Floats, eps: np.float32, out: Floats) -> None:
    total = np.float32(0)
    for index in range(len(weight)):
        total += x[index] * x[index]
    factor = np.float32(1) / np.sqrt(total / np.float32(len(weight)) + eps)
    for index in range(len(weight)):
        out[index] = x[index] * factor * weight[index]


@kernel
def _norm_rows(queue: Words, thread: int, x: Floats, weight: Floats, eps: np.float32, out: Floats) -> None:
    while True:
        start, stop = claim(queue, thread, len(x))
        if start == stop:
            return
        for row in range(start, stop):
            _normalize(x[row], weight, eps, out[row])


@kernel
def _rotate(head: Floats, cos: Floats, sin: Floats) -> None:
    upper = head[len(cos) :]
    for index in range(len(cos)):
        low, high = head[index], upper[index]
        head[index] = low * cos[index] - high * sin[index]
        upper[index] = high * cos[index] + low * sin[index]


@kernel
def _rotate_and_store(
    queue: Words,
    thread: int,
    w: Weights,
    layer: int,
    rows: RowLayout,
    qkv: Floats,
    keys: Floats,
    values: Floats,
) -> None:
    """Apply the head norms and rotary embedding to q and k, and write k and v to the cache."""
    heads, kv_heads, size = len(w.sinks), keys.shape[1], keys.shape[2]
    while True:
        start, stop = claim(queue, thread, len(qkv))
        if start == stop:
            return
        for row in range(start, stop):
            position = rows.positions[row]
            for index in range(heads + kv_heads):
                head = qkv[row, index * size : (index + 1) * size]
                if w.head_norms.shape[2]:
                    _normalize(head, w.head_norms[layer, int(index >= heads)], w.eps, head)
                if w.rotary[layer]:
                    _rotate(head, w.cos[position], w.sin[position])
                if index >= heads:
                    value = qkv[row, (index + kv_heads) * size : (index + kv_heads + 1) * size]
                    store(keys, values, rows.slots[row], index - heads, head, value)


@kernel
def _activate_rows(queue: Words, thread: int, inner: Floats, width: int, out: Floats) -> None:
    while True:
        start, stop = claim(queue, thread, len(inner))
        if start == stop:
            return
        for row in range(start, stop):
            gate, up, target = inner[row], inner[row, width:], out[row]
            for index in range(width):
                target[index] = gate[index] * up[index] / (np.float32(1) + exp(-gate[index]))


@kernel
def _keep_rows(queue: Words, thread: int, wanted: Ints, b: Buffers) -> None:
    """Move the rows that need logits to the front. After the last attention the others are not needed."""
    while claim(queue, thread, 1)[1]:
        for place in range(len(wanted)):
            for buffer in (b.x, b.attended):
                source, target = buffer[wanted[place]], buffer[place]
                for index in range(len(source)):
                    target[index] = source[index]


@kernel
def _pass(
    queue: Words, thread: int, w: Weights, b: Buffers, rows: RowLayout, wanted: Ints,
    keys: Floats, values: Floats, scratch: Floats, logits: Floats,
) -> None:  # fmt: skip
    count, size = len(rows.slots), keys.shape[3]
    for layer in range(len(w.qkv)):
        _norm_rows(queue, thread, b.x[:count], w.norms[layer, 0], w.eps, b.normed)
        project(queue, thread, w.qkv[layer], b.normed[:count], b.qkv, False, w.workspace)
        _rotate_and_store(queue, thread, w, layer, rows, b.qkv[:count], keys[layer], values[layer])
        config = Heads(size, w.scale, np.int64(w.windows[layer]), np.float32(0), w.sinks)  # type: ignore[arg-type]
        attend(queue, thread, rows, config, keys[layer], values[layer], b.qkv, b.attended, scratch)
        if layer == len(w.qkv) - 1:
            _keep_rows(queue, thread, wanted, b)
            count = len(wanted)
        project(queue, thread, w.o[layer], b.attended[:count], b.x, True, w.workspace)
        _norm_rows(queue, thread, b.x[:count], w.norms[layer, 1], w.eps, b.normed)
        project(queue, thread, w.gate_up[layer], b.normed[:count], b.inner, False, w.workspace)
        _activate_rows(queue, thread, b.inner[:count], w.inner, b.normed)
        project(queue, thread, w.down[layer], b.normed[:count], b.x, True, w.workspace)
    _norm_rows(queue, thread, b.x[:count], w.norm, w.eps, b.normed)
    project(queue, thread, w.head, b.normed[:count], logits, False, w.workspace)


def _compiled(sources: int) -> Callable[..., object]:
    @entry
    def forward(
        queue: Words, w: Weights, b: Buffers, rows: RowLayout, wanted: Ints,
        keys: Floats, values: Floats, scratch: Floats, logits: Floats,
    ) -> int:  # fmt: skip
        for thread in prange(num_threads(queue)):
            _pass(queue, thread, w, b, rows, wanted, keys, values, scratch, logits)
        return sources

    return forward


forward = _compiled(SOURCES)
