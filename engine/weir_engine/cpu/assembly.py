"""Each part of a model's description, in the recorder's operations."""

from typing import assert_never

import numpy as np
import torch

from weir_engine.cpu import routing, row_kernels
from weir_engine.cpu.activations import Buffer
from weir_engine.cpu.program import floats
from weir_engine.cpu.recorder import Recorder
from weir_engine.families import parts
from weir_engine.families.parts import Norm
from weir_engine.loading.weight_forms import dense
from weir_engine.patches.flat_pass import LayerShape


def record_block(r: Recorder, block: parts.Block, x: Buffer) -> None:
    x.rows.reclaim()
    if block.scale == block.carry == 1:
        _part(r, block.branch, x, x, add=True)
        return
    result = x.rows.temporary(x.width)
    _part(r, block.branch, x, result, add=False)
    r.call(row_kernels.accumulate, result, float(block.scale), float(block.carry), x, x.width)


def _part(r: Recorder, part: parts.Part, x: Buffer, out: Buffer, add: bool) -> None:
    """out (+)= part(x)."""
    match part:
        case parts.Branch():
            return _branch(r, part, x, out, add)
        case parts.Experts():
            return _experts(r, part, x, out, add)
        case parts.Mlp():
            inner = _mlp(r, part, x)
        case parts.LayerInput():
            inner = _layer_input(r, part, x)
        case parts.Attention():
            inner = _attention(r, part, x)
        case parts.LatentAttention():
            inner = _latent_attention(r, part, x)
        case parts.ShortConvolution():
            inner = _short_convolution(r, part, x)
        case parts.GatedDelta():
            inner = _gated_delta(r, part, x)
        case parts.Mamba2():
            inner = _mamba2(r, part, x)
        case _:
            assert_never(part)
    r.project(r.pack(part.out), inner, out, add)
    return None


def _branch(r: Recorder, branch: parts.Branch, x: Buffer, out: Buffer, add: bool) -> None:
    normed = r.normalize(branch.before, x) if branch.before else x
    total = x.rows.temporary(x.width) if branch.after else out
    for index, part in enumerate(branch.parts):
        _part(r, part, normed, total, add=index > 0 or (add and total is out))
    if branch.after:
        r.normalize(branch.after, total, out, add)


def _mlp(r: Recorder, mlp: parts.Mlp, x: Buffer) -> Buffer:
    gate, up, *weight = r.project_each(x, mlp.gate, mlp.up, mlp.weight)
    inner = r.activate(mlp.activation, gate, up, mlp.gate.width)
    if weight:
        r.call(row_kernels.scale_by_sigmoid, inner, *weight, inner.width, True)
    return inner


def _layer_input(r: Recorder, part: parts.LayerInput, x: Buffer) -> Buffer:
    assert r.layer_inputs
    [gate] = r.project_each(x, part.gate)
    return r.activate(part.activation, gate, r.layer_inputs.at(part.layer * gate.width), gate.width)


def _experts(r: Recorder, part: parts.Experts, x: Buffer, out: Buffer, add: bool) -> None:
    router, count, rows = part.router, len(part.gate_up), x.rows
    routed, x = (r.normalize(norm, x) for norm in part.norms) if part.norms else (x, x)
    logits = r.project(r.pack_exactly(router.logits.weight(), router.logits.bias()), routed)
    scale, bias = floats(router.scale, count), floats(router.bias, count)
    rule = routing.Routing(
        router.chosen, router.sigmoid, router.normalized, np.float32(router.eps), scale, bias,
        router.groups, router.open_groups,
    )  # fmt: skip
    experts, places, sources = (rows.temporary(0, router.chosen, np.int32) for _ in range(3))
    weights = rows.temporary(0, router.chosen)
    r.call(routing.route, logits, rule, rows.temporary(count + router.groups), experts, weights)
    # Not shared with other layers: a thread that has fallen behind still counts its tasks from it.
    starts = np.zeros(count + 1, np.int32)
    r.call(routing.sort_choices, experts, router.chosen, starts, places, sources)
    both = r.project_experts(part.gate_up, starts, x, sources)
    inner = r.activate(part.activation, both, both.at(both.width // 2), both.width // 2)
    results = r.project_experts(part.down, starts, inner)
    r.call(routing.combine, results, places, weights, out, results.width, add)


def _attention(r: Recorder, part: parts.Attention, x: Buffer) -> Buffer:
    size = part.head_dim

    def prepared(heads: Buffer, count: int, norm: Norm | None, rotary: parts.Rotary | None) -> Buffer:
        if norm:
            heads = r.normalize(Norm(norm.weight.expand(count, -1), norm.eps), heads)
        if rotary:
            r.rotate(rotary, heads, count, size)
        return heads

    q, *others = r.project_each(x, part.q, *(part.kv or ()), part.gate)
    q = prepared(q, part.heads, part.q_norm, part.rotary)
    if part.kv:
        count = part.kv[0].width // size
        k = prepared(others[0], count, part.k_norm, part.rotary)
        v = prepared(others[1], count, part.v_norm, None)
        r.caches[part.cache] = r.store(LayerShape(part.heads, count, size, size), k, v, part.window)
    out = r.attend(r.caches[part.cache], q, part.scale, part.sinks)
    if part.gate:
        r.call(row_kernels.scale_by_sigmoid, out, others[-1], out.width, False)
    return out


def _latent_attention(r: Recorder, part: parts.LatentAttention, x: Buffer) -> Buffer:
    """All heads attend to the latent itself: `expand` is applied to their queries and outputs instead."""
    heads, plain = part.heads, part.plain_dim
    rank, size = part.latent_norm.weight.numel(), part.latent.width
    rotated = size - rank
    to_keys, to_values = dense(part.expand.weight()).view(heads, -1, rank).tensor_split([plain], dim=1)

    q, compressed = r.project_each(x, part.q_down[0] if part.q_down else part.q, part.latent)
    if part.q_down:
        [q] = r.project_each(r.normalize(part.q_down[1], q), part.q)
    key = r.normalize(part.latent_norm, compressed, x.rows.temporary(size))
    r.call(row_kernels.copy_heads, compressed.at(rank), 0, key.at(rank), 0, 1, rotated)
    r.rotate(part.rotary, key.at(rank), 1, size)
    queries = x.rows.temporary(heads * size)
    for head, weight in enumerate(to_keys):
        r.project(r.pack_exactly(weight.T), q.at(head * (plain + rotated)), queries.at(head * size))
    r.call(row_kernels.copy_heads, q.at(plain), plain + rotated, queries.at(rank), size, heads, rotated)
    r.rotate(part.rotary, queries.at(rank), heads, size)

    latents = r.attend(r.store(LayerShape(heads, 1, size, rank), key, key), queries, part.scale)
    out = x.rows.temporary(heads * to_values.shape[1])
    for head, weight in enumerate(to_values):
        r.project(r.pack_exactly(weight), latents.at(head * rank), out.at(head * len(weight)))
    return out


def _short_convolution(r: Recorder, part: parts.ShortConvolution, x: Buffer) -> Buffer:
    [thirds], width = r.project_each(x, part.projection), len(part.convolution.taps)
    gated, out = x.rows.temporary(width), x.rows.temporary(width)
    r.call(row_kernels.multiply_rows, thirds, thirds.at(2 * width), gated, width)
    convolved = r.convolve(part.convolution, gated, silu=False)
    r.call(row_kernels.multiply_rows, convolved, thirds.at(width), out, width)
    return out


def _gated_delta(r: Recorder, part: parts.GatedDelta, x: Buffer) -> Buffer:
    shape, size = part.recurrence, part.recurrence.key_dim
    qkv, gate, strengths, steps = r.project_each(x, part.qkv, part.gate, part.strength, part.step)
    qkv = r.convolve(part.convolution, qkv, silu=True)
    # Queries get a length of size ** -0.5, and keys one of 1.
    weights = torch.tensor([1 / size, size**-0.5]).repeat_interleave(shape.key_heads)
    qk = r.normalize(Norm(weights[:, None].expand(-1, size), 1e-6 / size), qkv)
    out = r.scan(shape, qk, qk.at(qk.width // 2), qkv.at(qk.width), steps, strengths=strengths)
    return r.activate(parts.SILU, gate, r.normalize(part.norm, out), out.width)


def _mamba2(r: Recorder, part: parts.Mamba2, x: Buffer) -> Buffer:
    [gate], shape = r.project_each(x, part.projection), part.recurrence
    width, keys = shape.heads * shape.value_dim, shape.key_heads * shape.key_dim
    v = r.convolve(part.convolution, gate.at(width), silu=True)
    out = r.scan(shape, v.at(width + keys), v.at(width), v, gate.at(width + v.width), skip=part.skip)
    return r.normalize(part.norm, r.activate(parts.SILU, gate, out, width))
