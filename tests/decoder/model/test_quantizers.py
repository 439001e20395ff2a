import pytest
import torch

from weir_decoder.model.quantizers import quantized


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


def test_int4_is_closer_than_rounding_by_each_groups_largest_weight():
    weight = weights(inputs=1024)
    groups = weight.float().unflatten(1, (-1, 32))
    scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    simple = ((groups / scales).round().clamp(-8, 7) * scales).flatten(1)
    assert (quantized(weight, "int4").dequantize() - weight).norm() < 0.96 * (simple - weight).norm()


@pytest.mark.parametrize("setting", ["int8", "int4"])
def test_zeros_stay_zeros(setting):
    weight = weights(40, 100)
    weight[3], weight[:, 70:] = 0, 0
    assert not quantized(weight, setting).dequantize()[weight == 0].any()


def test_a_router_and_a_quantized_checkpoint_are_left_alone_and_a_vocabulary_keeps_8_bits():
    router, once = weights(8, 64), quantized(weights(40, 64), "int8")
    assert quantized(router, "int4") is router
    assert quantized(once, "int4") is once
    assert quantized(weights(40, 64), "int4", vocabulary=True).bits == 8
