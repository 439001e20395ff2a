import copy

import pytest
import torch

from tests.engine.model.architectures import own_logits, prompts, tiny
from tests.engine.model.batches import runner_logits
from tests.engine.model.checkpoints.writers.reference import FIXTURES
from weir_decoder.backends import local
from weir_engine.cpu.runner import CpuRunner
from weir_engine.loading.load import plug_in
from weir_engine.loading.quantizers import quantized
from weir_protocol.errors import WeirError
from weir_protocol.settings.engine import EngineSettings


def weights(outputs=1100, inputs=1000):
    """With heavy tails, as real ones have, and more than are rounded at once."""
    torch.manual_seed(0)
    return (torch.randn(outputs, inputs) * torch.randn(outputs, inputs).mul(0.3).exp() / 50).bfloat16()


def test_int8_is_within_half_a_step():
    weight = weights()
    rounded = quantized(weight, "int8")
    steps = rounded.scales.repeat_interleave(rounded.group, 1)[:, : weight.shape[1]]
    assert ((rounded.dequantize() - weight).abs() <= 0.501 * steps).all()
    assert steps.max() <= weight.abs().max().float() / 126


def test_fp8_is_within_a_sixteenth_of_each_weight_and_leaves_a_vocabulary_alone():
    weight = weights()
    rounded = quantized(weight, "fp8")
    # The smallest codes are 2 ** -9 apart.
    assert ((rounded.dequantize() - weight).abs() <= weight.abs() / 16 + rounded.scales / 2**10).all()
    assert rounded.scales.flatten().equal(weight.float().abs().amax(1) / 448)
    assert quantized(weight, "fp8", vocabulary=True) is weight


@pytest.mark.formats
def test_a_cpu_computes_with_the_fp8_weights():
    model, batch = tiny("llama", num_hidden_layers=1), prompts(5)
    settings = EngineSettings(quantize="fp8", kv_cache_gb=0.001)
    actual = runner_logits(CpuRunner(plug_in(copy.deepcopy(model)), settings, 64), batch, [5])
    for module in model.model.layers.modules():
        if type(module) is torch.nn.Linear:
            rounded = quantized(module.weight, "fp8")
            module.weight.copy_(rounded if rounded is module.weight else rounded.dequantize())
    torch.testing.assert_close(actual, own_logits(model, batch), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("name", "accepted"), [("block-fp8", True), ("ct-fp8_dynamic", True), ("awq", False)]
)
def test_fp8_may_be_asked_of_a_checkpoint_that_is_in_fp8_already(monkeypatch, name, accepted):
    def loading(checkpoint, dtype):
        raise WeirError("it would load", "model")

    monkeypatch.setattr(local, "load_checkpoint", loading)
    with pytest.raises(WeirError, match="it would load" if accepted else "quantized already"):
        local.LocalBackend(EngineSettings(model=str(FIXTURES / name), quantize="fp8"))


def test_int4_is_closer_than_rounding_by_each_groups_largest_weight():
    weight = weights(inputs=1024)
    groups = weight.float().unflatten(1, (-1, 32))
    scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    simple = ((groups / scales).round().clamp(-8, 7) * scales).flatten(1)
    assert (quantized(weight, "int4").dequantize() - weight).norm() < 0.96 * (simple - weight).norm()


@pytest.mark.parametrize("setting", ["fp8", "int8", "int4"])
def test_zeros_stay_zeros(setting):
    weight = weights(40, 100)
    weight[3], weight[:, 70:] = 0, 0
    assert not quantized(weight, setting).dequantize()[weight == 0].any()


def test_a_router_and_a_quantized_checkpoint_are_left_alone_and_a_vocabulary_keeps_8_bits():
    router, once = weights(8, 64), quantized(weights(40, 64), "int8")
    assert quantized(router, "int4") is router
    assert quantized(once, "int4") is once
    assert quantized(weights(40, 64), "int4", vocabulary=True).bits == 8
