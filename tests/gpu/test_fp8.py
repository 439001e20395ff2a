"""Products in FP8 on a GPU, against an emulation in float32."""

import pytest
import torch

from tests.engine.model import fp8_checks as checks
from weir_engine.cuda.fp8 import Fp8Matrix, Scaling
from weir_engine.cuda.fp8_check import Fp8Check

pytestmark = pytest.mark.gpu


@pytest.fixture(params=checks.SCALINGS, ids=lambda name: name.replace(",", "").replace(" ", "-"))
def scaling(request, gpu, monkeypatch):
    if gpu.device.type != "cuda":
        checks.with_fp8(gpu, monkeypatch)
    if (Scaling.BLOCK if request.param == "block" else Scaling.ROW) not in gpu.fp8_scalings:
        pytest.skip("this card keeps the inputs of such weights in 16 bits")
    return request.param


def test_inputs_are_rounded_as_torch_rounds_them(gpu, sized, scaling):
    _, group, scale = checks.SCALINGS[scaling]
    checks.check_rounding(gpu, sized(300, 3), 14_336, group or 14_336, scale)


@pytest.mark.parametrize("rows", [1, 37, 1001])
@pytest.mark.parametrize(("inputs", "widths"), [(14_336, [1024]), (2560, [2048, 384, 384])])
def test_a_layer_equals_the_emulation(gpu, sized, scaling, rows, inputs, widths):
    checks.check_linear(gpu, scaling, sized(rows, 1), inputs, sized(widths, [128]))


@pytest.mark.parametrize("tokens", [1, 100, 400, 3000])
def test_experts_equal_the_emulation(gpu, sized, scaling, tokens):
    count = sized(32, 4)
    checks.check_experts(gpu, scaling, count, torch.rand(sized(tokens, 1), count).topk(4).indices, 768, 256)


def test_the_check_at_start_passes(gpu, sized, scaling):
    weights = [checks.random_weight(scaling, *sized((1024, 4096), (128, 512))) for _ in range(2)]
    Fp8Check(gpu).dense(Fp8Matrix.of(weights[0], gpu.device))
    Fp8Check(gpu).experts(weights)
