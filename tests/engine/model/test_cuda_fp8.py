"""Products in FP8: the kernels in the interpreter, and `torch._scaled_mm` emulated on the host."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from torch import nn

from harness.host_device import HostDevice
from tests.engine.model import fp8_checks as checks
from tests.engine.model.architectures import own_logits, prompts, tiny
from tests.engine.model.batches import runner_logits
from tests.engine.model.checkpoints.writers.reference import FIXTURES
from tests.engine.model.few_programs import use_few_programs
from weir_engine.cuda import fp8_check
from weir_engine.cuda.fp8 import Fp8Matrix, Scaling, scalings_of_card
from weir_engine.cuda.runner import CudaRunner
from weir_engine.loading.load import load_model, plug_in
from weir_engine.loading.quantizers import quantized
from weir_protocol.errors import WeirError
from weir_protocol.settings.engine import EngineSettings

ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_attention_heads": 2, "head_dim": 32}


@pytest.fixture
def card(monkeypatch):
    use_few_programs(monkeypatch)
    monkeypatch.setattr(fp8_check, "_ROWS", 3)
    host = HostDevice()
    host.products = checks.with_fp8(host, monkeypatch)
    return host


def start(model, card, **changes):
    defaults = {"max_sequences": 1, "draft_tokens": 0, "cuda_graphs": False, "quantize": "fp8"}
    return CudaRunner(plug_in(copy.deepcopy(model)), EngineSettings(**defaults | changes), 128, 0, card)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("group", "scale"), [(300, None), (128, None), (300, 1 / 448)])
def test_inputs_are_rounded_as_torch_rounds_them_and_a_nan_stays_in_its_row(card, group, scale):
    checks.check_rounding(card, 4, 300, group, scale)


@pytest.mark.parametrize(
    ("scaling", "widths", "kind"),
    [
        ("row", [48, 16], "row"),
        ("block", [256, 128], "block"),
        ("tensor", [32], "row"),
        ("tensor, with a stated scale that clips", [32], "tensor"),
        ("tensor, with a stated scale that clips", [32, 16], "row"),
    ],
)
def test_a_layer_equals_the_emulation_in_a_layout_that_a_card_takes(card, scaling, widths, kind):
    checks.check_linear(card, scaling, 3, 512, widths)
    assert card.products == [kind]


@pytest.mark.parametrize("scaling", checks.SCALINGS)
def test_experts_equal_the_emulation(card, scaling):
    checks.check_experts(card, scaling, 3, torch.tensor([[0, 2], [2, 0], [0, 2]]), 300, 140)


@pytest.mark.parametrize(
    ("scaling", "outputs", "inputs"),
    [("row", 24, 64), ("row", 32, 72), ("block", 192, 512), ("block", 128, 384)],
)
def test_a_shape_that_cublas_would_refuse_or_misread_keeps_16_bit_inputs(scaling, outputs, inputs):
    assert Fp8Matrix.of(checks.random_weight(scaling, outputs, inputs), "cpu") is None


def test_blocks_whose_outputs_were_interleaved_keep_16_bit_inputs():
    weight = checks.random_weight("block", 256, 512)
    assert Fp8Matrix.of(replace(weight, scales=weight.scales.roll(64, 0)), "cpu") is None


@pytest.mark.parametrize(
    ("capability", "cuda", "scalings"),
    [
        ((8, 6), "13.0", set()),
        ((8, 9), "13.0", {Scaling.ROW}),
        ((9, 0), "12.8", {Scaling.ROW}),
        ((9, 0), "12.10", {Scaling.ROW, Scaling.BLOCK}),
        ((10, 0), "13.0", {Scaling.ROW}),
    ],
)
def test_each_card_gets_the_scalings_that_torch_has_for_it(capability, cuda, scalings):
    assert scalings_of_card(capability, cuda) == scalings


def emulating(model, rounds_inputs):
    """A copy with each linear layer but the head rounded as `--quantize fp8` does."""
    model = copy.deepcopy(model)
    for module in model.model.modules():
        if type(module) is nn.Linear:
            module.weight.copy_(quantized(module.weight, "fp8").dequantize())
            if rounds_inputs:
                module.register_forward_pre_hook(lambda _, x: checks.rounded(x[0], x[0].shape[-1], None))
    return model


@pytest.mark.parametrize(("fused", "products"), [(True, True), (False, True), (True, False)])
def test_a_model_gives_the_logits_of_transformers_with_rounded_weights_and_inputs(card, fused, products):
    model, batch = tiny("llama", **ONE_LAYER), prompts(3)
    actual = runner_logits(start(model, card, fused=fused, fp8_products=products), batch, [3])
    torch.testing.assert_close(actual, own_logits(emulating(model, products), batch), atol=2e-4, rtol=2e-4)
    assert bool(card.products) == products


def test_a_mixture_computes_its_experts_in_fp8_and_stays_close(card):
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 32}
    model, batch = tiny("mixtral", **ONE_LAYER | sizes), prompts(2)
    # The attention's projections are left with no effect, so only the experts can make a difference.
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    [rounded], [weights_only] = (
        runner_logits(start(model, card, fp8_products=each), batch, [2]) for each in (True, False)
    )
    assert 1e-3 < (rounded - weights_only).norm() / weights_only.norm() < 0.08


def test_an_fp8_checkpoint_computes_in_fp8_and_stays_close_to_its_reference(card):
    [run, *_] = json.loads((FIXTURES / "ct-fp8_dynamic.json").read_text())
    card.free, settings = 2**26, EngineSettings(max_sequences=1, draft_tokens=0, cuda_graphs=False)
    runner = CudaRunner(load_model(str(FIXTURES / "ct-fp8_dynamic")), settings, 128, 0, card)
    [logits] = runner_logits(runner, [run["tokens"][:2]], [2])
    assert set(card.products) == {"row"}
    assert logits.amax(1).tolist() == pytest.approx(run["logits"][:2], rel=0.1)


def test_a_card_that_misreads_the_scales_is_refused_at_start(card, monkeypatch):
    right = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda a, b, x, y, **kw: right(a, b, x, y.flip(1), **kw))
    with pytest.raises(
        WeirError, match=r"fp8_products: set it to false, .* 128 x 48 matrix .* differs by \d+"
    ):
        start(tiny("llama", **ONE_LAYER), card)


def test_a_card_that_cannot_multiply_is_refused_at_start_with_the_cause(card, monkeypatch):
    def unsupported(*args, **options):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED\nand much more")

    monkeypatch.setattr(torch, "_scaled_mm", unsupported)
    with pytest.raises(WeirError, match=r"fp8_products: .* fails: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED$"):
        start(tiny("llama", **ONE_LAYER), card)


@pytest.mark.parametrize("scaling", checks.SCALINGS)
def test_the_check_passes_each_scaling_and_catches_experts_with_wrong_scales(card, monkeypatch, scaling):
    torch.manual_seed(0)
    weights = [checks.random_weight(scaling, 128, 512) for _ in range(2)]
    fp8_check.Fp8Check(card).dense(Fp8Matrix.of(weights[0], card.device))
    fp8_check.Fp8Check(card).experts(weights)
    right = fp8_check.pack_fp8
    monkeypatch.setattr(fp8_check, "pack_fp8", lambda w, d: right(replace(w, scales=w.scales * 1.05), d))
    with pytest.raises(WeirError, match=r"128 x 512 expert .* differs by 5"):
        fp8_check.Fp8Check(card).experts(weights)
