"""Products in FP8 against an emulation in torch, and a host that stands in for a card that has them."""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from torch._subclasses import FakeTensorMode
from torch.nn.functional import pad
from triton.runtime import interpreter

from tests.engine.model.kernel_checks import TOLERANCE, randn
from weir_engine.cuda.fp8 import Fp8Matrix, Scaling
from weir_engine.cuda.kernels.matrix import multiply_routed
from weir_engine.cuda.kernels.rounding import round_to_fp8
from weir_engine.cuda.kernels.routing import Routes
from weir_engine.cuda.linear import Linear
from weir_engine.cuda.packing import pack_fp8, stack_experts
from weir_engine.loading.weight_forms import E4M3, QuantizedWeight

FP8 = torch.float8_e4m3fn
# The outputs and the inputs that share a scale, and the inputs' own scale if it is stated.
SCALINGS = {
    "row": (1, None, None),
    "block": (128, 128, None),
    "tensor": (None, None, None),
    "tensor, with a stated scale that clips": (None, None, 2.5 / 448),
}


def with_fp8(host, monkeypatch):
    """`host` as a card with FP8. Returns the list that gets the kind of each `torch._scaled_mm`."""
    convert, kinds = interpreter._convert_float, []

    def converted(values, source, target, rounding):
        # The interpreter's own rounding to FP8 loses a carry into the exponent.
        if target != tl.float8e4nv:
            return convert(values, source, target, rounding)
        return torch.from_numpy(np.array(values)).to(FP8).view(torch.uint8).numpy()

    def scaled_mm(a, b, scale_a, scale_b, *, out_dtype):
        kinds.append(_kind_on_a_card(a, b, scale_a, scale_b))
        return (_scaled(a, scale_a) @ _scaled(b, scale_b)).to(out_dtype)

    monkeypatch.setattr(interpreter, "_convert_float", converted)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    host.fp8_scalings = frozenset(Scaling)
    return kinds


def _scaled(codes, scales):
    scales = scales.view(1, 1) if scales.numel() == 1 else scales
    for axis in (0, 1):
        scales = scales.repeat_interleave(codes.shape[axis] // scales.shape[axis], axis)
    return codes.float() * scales


def _kind_on_a_card(a, b, scale_a, scale_b):
    """Fails on a layout that torch would refuse on CUDA, or that cuBLAS would refuse or misread."""
    given = a, b, scale_a, scale_b
    with FakeTensorMode():
        fakes = (torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda") for t in given)
        torch.ops.aten._scaled_mm.default(*fakes, out_dtype=torch.bfloat16)
    (rows, inputs), outputs = a.shape, b.shape[1]
    assert all(each.data_ptr() % 16 == 0 for each in given)
    if scale_a.numel() == 1:
        return "tensor"
    if scale_a.shape[1] == 1:
        assert (scale_a.stride(), scale_b.stride()) == ((1, 1), (outputs, 1))
        return "row"
    assert (scale_a.stride(), scale_b.stride()) == ((1, rows), (1, inputs // 128))
    assert rows % 4 == inputs % 512 == outputs % 128 == 0
    return "block"


def random_weight(scaling, outputs, inputs):
    """Its scales differ by up to 8 times."""
    height, group, input_scale = SCALINGS[scaling]
    height, group = height or outputs, group or inputs
    scales = 8 ** -torch.rand(-(-outputs // height), -(-inputs // group)) / (64 * inputs**0.5)
    codes = (torch.randn(outputs, inputs) * 64).to(FP8).view(torch.uint8)
    weight = QuantizedWeight(codes, 8, group, scales.repeat_interleave(height, 0)[:outputs], table=E4M3)
    return replace(weight, fp8_inputs=True, input_scale=input_scale)


def rounded(x, group, scale):
    """`x` as a product in FP8 sees it."""
    groups = pad(x.float(), (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) * (1 / 448)
    scales = scales if scale is None else torch.full_like(scales, scale)
    codes = (groups * (1 / scales)).clamp(-448, 448).to(FP8)
    return (codes.float() * scales).flatten(-2)[..., : x.shape[-1]]


def emulated(x, weight):
    return rounded(x, weight.group, weight.input_scale) @ weight.dequantize().to(x.device).T


def uneven_inputs(card, rows, inputs):
    sizes = 4 ** -torch.rand(rows, -(-inputs // 128), device=card.device)
    return randn(card, rows, inputs) * sizes.repeat_interleave(128, 1)[:, :inputs].to(card.dtype)


def assert_rows_close(card, actual, expected):
    """Well within the 2.6% by which rounding the inputs changes a product."""
    errors = (actual.float() - expected).norm(dim=-1)
    assert (errors <= min(TOLERANCE[card.dtype], 0.012) * expected.norm(dim=-1)).all()


def check_rounding(card, rows, inputs, group, scale):
    torch.manual_seed(0)
    x = uneven_inputs(card, rows, inputs)
    x[0], x[1, 3] = 0, torch.nan
    codes, scales = round_to_fp8(x, group, scale)
    values = codes.float() * scales.T.repeat_interleave(group, 1)[:, :inputs]
    assert values[1, 3].isnan()
    assert values[0].count_nonzero() == values[rows:].count_nonzero() == 0
    assert_rows_close(card, values[2:rows], rounded(x[2:], group, scale))


def check_linear(card, scaling, rows, inputs, widths):
    """One layer with a matrix of each of these `widths`."""
    torch.manual_seed(0)
    weights = [random_weight(scaling, outputs, inputs) for outputs in widths]
    x, bias = uneven_inputs(card, rows, inputs), randn(card, sum(widths)) / 16
    layer = Linear([Fp8Matrix.of(weight, card.device) for weight in weights], bias, card.dtype)
    assert len(layer.matrices) == 1
    assert_rows_close(card, layer(x[None])[0], torch.cat([emulated(x, each) for each in weights], 1) + bias)


def check_experts(card, scaling, experts, chosen, inputs, outputs):
    """`chosen` has a row of experts for each token."""
    torch.manual_seed(0)
    weights = [random_weight(scaling, outputs, inputs) for _ in range(experts)]
    stacked = stack_experts([pack_fp8(weight, card.device) for weight in weights])
    x, chosen = uneven_inputs(card, len(chosen), inputs), chosen.to(card.device)
    bias = randn(card, experts, outputs) / 16
    every = torch.stack([emulated(x, weight) for weight in weights], 1) + bias
    actual = multiply_routed(x, stacked, bias, Routes.of(chosen.flatten(), experts))
    assert_rows_close(card, actual, every.take_along_dim(chosen[..., None], 1).flatten(0, 1))
