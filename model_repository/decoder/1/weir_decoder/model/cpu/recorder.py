"""Turns a model's description into a program: packs each part's weights, and records its phases."""

from collections.abc import Iterable
from itertools import accumulate as running_sums
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from weir_decoder.model import parts
from weir_decoder.model.cpu import routing, row_kernels
from weir_decoder.model.cpu.activations import Buffer
from weir_decoder.model.cpu.attention import NO_SINK, Heads
from weir_decoder.model.cpu.lanes import LANES
from weir_decoder.model.cpu.matrix import Matrix
from weir_decoder.model.cpu.native import Floats, aligned
from weir_decoder.model.cpu.paged_layers import PagedLayer, PagedLayers
from weir_decoder.model.cpu.products import new_workspace, project, project_experts
from weir_decoder.model.cpu.program import Argument, Program
from weir_decoder.model.cpu.recurrence import Scan, Sequences, convolve, scan, state_shape
from weir_decoder.model.flat_pass import LayerShape
from weir_decoder.model.parts import Linear, Norm
from weir_decoder.model.quantizers import quantized
from weir_decoder.model.weight_forms import QuantizedWeight, Weight

_NO_INTS, _NO_PAIRS = np.empty(0, np.int32), np.empty((0, 2), np.int32)


class Recorder:
    """Its public attributes are what the program needs to be given before it runs."""

    def __init__(self, quantize: str, cache: PagedLayers, threads: int) -> None:
        self.program = Program(threads)
        self.sequences = Argument(Sequences(_NO_INTS, _NO_PAIRS))
        # Each recurrent state's pool, whose first axis is the slot.
        self.pools: list[Argument] = []
        self.rotations: dict[parts.Rotary, tuple[Argument, Argument]] = {}
        self.layer_inputs: Buffer | None = None
        self.matrices: list[Matrix] = []
        self._quantize, self._cache = quantize, cache
        self._call = self.program.call
        self._workspace = new_workspace(threads)
        self._lanes = aligned((threads, LANES), np.float32)
        self._layers: dict[int, PagedLayer] = {}

    def block(self, block: parts.Block, x: Buffer) -> None:
        x.rows.reclaim()
        if block.scale == block.carry == 1:
            self._part(block.branch, x, x, add=True)
            return
        result = x.rows.temporary(x.width)
        self._part(block.branch, x, result, add=False)
        self._call(row_kernels.accumulate, result, float(block.scale), float(block.carry), x, x.width)

    def normalize(self, norm: Norm, x: Buffer, out: Buffer | None = None, add: bool = False) -> Buffer:
        out = out or x.rows.temporary(norm.weight.numel())
        self._call(row_kernels.normalize, x, _floats(norm.weight), float(norm.eps), out, add)
        return out

    def pack(self, *linears: Linear, vocabulary: bool = False, exact: bool = False) -> Matrix:
        form = "none" if exact else self._quantize
        weights = (quantized(each.weight(), form, vocabulary) for each in linears)
        return self._matrix(weights, [each.bias() for each in linears])

    def project(self, matrix: Matrix, x: Buffer, out: Buffer | None = None, add: bool = False) -> Buffer:
        out = out or x.rows.temporary(matrix.outputs)
        self._call(project, matrix.handle, x, out, add, self._workspace)
        return out

    def _matrix(self, weights: Iterable[Weight], biases: Iterable[Tensor | None] = (None,)) -> Matrix:
        self.matrices.append(Matrix(weights, biases))
        return self.matrices[-1]

    def _project_each(self, x: Buffer, *linears: Linear) -> list[Buffer]:
        """Several products of one input, as one."""
        out = self.project(self.pack(*linears), x)
        return [out.at(start) for start in running_sums((each.shape[0] for each in linears[:-1]), initial=0)]

    def _part(self, part: parts.Part, x: Buffer, out: Buffer, add: bool) -> None:
        """out (+)= part(x)."""
        match part:
            case parts.Branch():
                self._branch(part, x, out, add)
                return
            case parts.Experts():
                self._experts(part, x, out, add)
                return
            case parts.Attention():
                inner = self._attention(part, x)
            case parts.LatentAttention():
                inner = self._latent_attention(part, x)
            case parts.ShortConvolution():
                inner = self._short_convolution(part, x)
            case parts.GatedDelta():
                inner = self._gated_delta(part, x)
            case parts.Mamba2():
                inner = self._mamba2(part, x)
            case parts.Mlp():
                inner = self._mlp(part, x)
            case parts.LayerInput():
                inner = self._layer_input(part, x)
            case _:
                assert_never(part)
        self.project(self.pack(part.out), inner, out, add)

    def _branch(self, branch: parts.Branch, x: Buffer, out: Buffer, add: bool) -> None:
        normed = self.normalize(branch.before, x) if branch.before else x
        total = x.rows.temporary(x.width) if branch.after else out
        for index, part in enumerate(branch.parts):
            self._part(part, normed, total, add=index > 0 or (add and total is out))
        if branch.after:
            self.normalize(branch.after, total, out, add)

    def _activate(self, activation: parts.Activation, gate: Buffer, up: Buffer, width: int) -> Buffer:
        out = gate.rows.temporary(width, gate.per_row)
        self._call(
            row_kernels.activate, gate, up, row_kernels.Curve(*map(np.float32, activation)), out, width
        )
        return out

    def _mlp(self, mlp: parts.Mlp, x: Buffer) -> Buffer:
        gate, up, *weight = self._project_each(x, *filter(None, (mlp.gate, mlp.up, mlp.weight)))
        inner = self._activate(mlp.activation, gate, up, mlp.gate.shape[0])
        if weight:
            self._call(row_kernels.scale_by_sigmoid, inner, *weight, inner.width, True)
        return inner

    def _layer_input(self, part: parts.LayerInput, x: Buffer) -> Buffer:
        assert self.layer_inputs
        gate = self.project(self.pack(part.gate), x)
        return self._activate(
            part.activation, gate, self.layer_inputs.at(part.layer * gate.width), gate.width
        )

    def _experts(self, part: parts.Experts, x: Buffer, out: Buffer, add: bool) -> None:
        router, count, rows = part.router, len(part.gate_up), x.rows
        routed, x = (self.normalize(norm, x) for norm in part.norms) if part.norms else (x, x)
        logits = self.project(self.pack(router.logits, exact=True), routed)
        scale, bias = (_floats(each, count) for each in (router.scale, router.bias))
        rule = routing.Routing(
            router.chosen, router.sigmoid, router.normalized, np.float32(router.eps), scale, bias,
            router.groups, router.open_groups,
        )  # fmt: skip
        experts, places, sources = (rows.temporary(0, router.chosen, np.int32) for _ in range(3))
        weights = rows.temporary(0, router.chosen)
        self._call(routing.route, logits, rule, rows.temporary(count + router.groups), experts, weights)
        # Not shared with other layers: a thread that has fallen behind still counts its tasks from it.
        starts = np.zeros(count + 1, np.int32)
        self._call(routing.sort_choices, experts, router.chosen, starts, places, sources)

        def through(linears: list[Linear], inputs: Buffer, order: object) -> Buffer:
            handles = np.array([self.pack(each).handle for each in linears], np.int64)
            results = rows.temporary(linears[0].shape[0], router.chosen)
            self._call(project_experts, handles, starts, order, inputs, results, self._workspace)
            return results

        both = through(part.gate_up, x, sources)
        inner = self._activate(part.activation, both, both.at(both.width // 2), both.width // 2)
        results = through(part.down, inner, _NO_INTS)
        self._call(routing.combine, results, places, weights, out, results.width, add)

    def _attention(self, part: parts.Attention, x: Buffer) -> Buffer:
        size = part.head_dim
        q, *others = self._project_each(x, part.q, *(part.kv or ()), *filter(None, [part.gate]))

        def prepared(heads: Buffer, count: int, norm: Norm | None, rotary: parts.Rotary | None) -> Buffer:
            if norm:
                heads = self.normalize(Norm(norm.weight.expand(count, -1), norm.eps), heads)
            if rotary:
                self._rotate(rotary, heads, count, size)
            return heads

        q = prepared(q, part.heads, part.q_norm, part.rotary)
        if part.kv:
            count = part.kv[0].shape[0] // size
            k, v = (
                prepared(others[0], count, part.k_norm, part.rotary),
                prepared(others[1], count, part.v_norm, None),
            )
            self._layers[part.cache] = self._cache.record_store(
                self.program, LayerShape(part.heads, count, size, size), k, v
            )
        out = self._attend(self._layers[part.cache], q, part.scale, part.window, part.sinks)
        if part.gate:
            self._call(row_kernels.scale_by_sigmoid, out, others[-1], out.width, False)
        return out

    def _latent_attention(self, part: parts.LatentAttention, x: Buffer) -> Buffer:
        """All heads attend to the latent itself: `expand` is applied to their queries and outputs instead."""
        heads, plain, rank = part.heads, part.plain_dim, part.latent_norm.weight.numel()
        q, compressed = self._project_each(x, part.q_down[0] if part.q_down else part.q, part.latent)
        if part.q_down:
            q = self.project(self.pack(part.q), self.normalize(part.q_down[1], q))
        size = part.latent.shape[0]
        rotated = size - rank
        key, queries = x.rows.temporary(size), x.rows.temporary(heads * size)
        self.normalize(part.latent_norm, compressed, key)
        self._call(row_kernels.copy_heads, compressed.at(rank), 0, key.at(rank), 0, 1, rotated)
        self._rotate(part.rotary, key.at(rank), 1, size)
        expand = part.expand.weight()
        by_head = (expand.dequantize() if isinstance(expand, QuantizedWeight) else expand).view(
            heads, -1, rank
        )
        for head, weight in enumerate(by_head):
            self.project(
                self._matrix([weight[:plain].T]), q.at(head * (plain + rotated)), queries.at(head * size)
            )
        self._call(
            row_kernels.copy_heads, q.at(plain), plain + rotated, queries.at(rank), size, heads, rotated
        )
        self._rotate(part.rotary, queries.at(rank), heads, size)
        latents = self._attend(
            self._cache.record_store(self.program, LayerShape(heads, 1, size, rank), key, key),
            queries,
            part.scale,
        )
        value_dim = by_head.shape[1] - plain
        out = x.rows.temporary(heads * value_dim)
        for head, weight in enumerate(by_head):
            self.project(self._matrix([weight[plain:]]), latents.at(head * rank), out.at(head * value_dim))
        return out

    def _rotate(self, rotary: parts.Rotary, x: Buffer, heads: int, size: int) -> None:
        unset = np.empty((0, 0), np.float32)
        cos, sin = self.rotations.setdefault(rotary, (Argument(unset), Argument(unset)))
        self._call(row_kernels.rotate, x, heads, size, cos, sin)

    def _attend(
        self,
        cache: PagedLayer,
        q: Buffer,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Buffer:
        heads, value_dim = cache.shape.heads, cache.shape.value_dim
        logits = _floats(NO_SINK if sinks is None else sinks, heads)
        config = Heads(value_dim, np.float32(scale), window or 0, np.float32(0), logits)
        out = q.rows.temporary(heads * value_dim)
        self._cache.record_attention(self.program, cache, config, q, out)
        return out

    def _short_convolution(self, part: parts.ShortConvolution, x: Buffer) -> Buffer:
        thirds, width = self.project(self.pack(part.projection), x), len(part.convolution.taps)
        gated, out = x.rows.temporary(width), x.rows.temporary(width)
        self._call(row_kernels.multiply_rows, thirds, thirds.at(2 * width), gated, width)
        convolved = self._convolve(part.convolution, gated, silu=False)
        self._call(row_kernels.multiply_rows, convolved, thirds.at(width), out, width)
        return out

    def _gated_delta(self, part: parts.GatedDelta, x: Buffer) -> Buffer:
        qkv, gate, strengths, steps = self._project_each(x, part.qkv, part.gate, part.strength, part.step)
        qkv, shape = self._convolve(part.convolution, qkv, silu=True), part.recurrence
        # Keys get a length of 1, and queries one of key_dim ** -0.5.
        lengths = torch.tensor([shape.key_dim**-0.5, 1]).repeat_interleave(shape.key_heads)[:, None]
        qk = self.normalize(
            Norm(lengths.expand(-1, shape.key_dim) * shape.key_dim**-0.5, 1e-6 / shape.key_dim), qkv
        )
        out = self._scan(shape, qk, qk.at(qk.width // 2), qkv.at(qk.width), steps, strengths=strengths)
        return self._activate(parts.SILU, gate, self.normalize(part.norm, out), out.width)

    def _mamba2(self, part: parts.Mamba2, x: Buffer) -> Buffer:
        gate, shape = self.project(self.pack(part.projection), x), part.recurrence
        width, keys = shape.heads * shape.value_dim, shape.key_heads * shape.key_dim
        v = self._convolve(part.convolution, gate.at(width), silu=True)
        out = self._scan(shape, v.at(width + keys), v.at(width), v, gate.at(width + v.width), skip=part.skip)
        return self.normalize(part.norm, self._activate(parts.SILU, gate, out, width))

    def _convolve(self, convolution: parts.Convolution, x: Buffer, silu: bool) -> Buffer:
        features, length = convolution.taps.shape
        taps, bias = _floats(convolution.taps.T), _floats(convolution.bias, features)
        out = x.rows.temporary(features)
        self._call(convolve, self.sequences, x, taps, bias, silu, self._pool(length - 1, features), out)
        return out

    def _scan(
        self, shape: parts.Recurrence, q: Buffer, k: Buffer, v: Buffer, steps: Buffer,
        strengths: Buffer | None = None, skip: Tensor | None = None,
    ) -> Buffer:  # fmt: skip
        rates, bias, skips = (_floats(each, shape.heads) for each in (shape.rates, shape.step_bias, skip))
        limits = np.array(shape.step_limits, np.float32)
        layer = Scan(strengths is not None, shape.key_heads, shape.value_dim, rates, bias, limits, skips)
        pool = self._pool(*state_shape(shape.heads, shape.key_dim, shape.value_dim))
        out = q.rows.temporary(shape.heads * shape.value_dim)
        self._call(scan, self.sequences, layer, q, k, v, steps, strengths or steps, pool, out, self._lanes)
        return out

    def _pool(self, *shape: int) -> Argument:
        self.pools.append(Argument(np.empty((0, *shape), np.float32)))
        return self.pools[-1]


def _floats(values: Tensor | float | None, count: int = 0) -> Floats:
    """A copy, since a view would keep the checkpoint mapped. A number is repeated, and None is zeros."""
    if isinstance(values, Tensor):
        return np.array(values.float().numpy(), order="C")
    return np.full(count, values or 0, np.float32)
