"""Writers that store the same weights in different ways, under one label."""

import pytest
import torch

from tests.engine.model.checkpoints.editing import changed, restated, weights_of
from tests.engine.model.checkpoints.writers.reference import FIXTURES

UP = "model.layers.0.mlp.up_proj"


def with_zeros(word, prefix=""):
    def change(weights):
        for key, zeros in weights.items():
            if key.startswith(prefix) and key.endswith("qzeros"):
                zeros.fill_(word - 2**32 * (word >> 31))

    return change


@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("word", [0x77777777, 0x88888888, 0], ids=hex)
def test_a_symmetric_gptq_has_the_middle_code_as_its_zero_whatever_is_stored(label, word, tmp_path):
    folder = restated(changed("gptq", tmp_path, with_zeros(word)), {"checkpoint_format": label})
    torch.testing.assert_close(weights_of(folder), weights_of(FIXTURES / "gptq"), atol=0, rtol=0)


def test_a_module_may_be_asymmetric_in_a_symmetric_checkpoint(tmp_path):
    dynamic = {"-:.*lm_head": {}, r"+:.*\.0\.mlp\.up_proj": {"sym": False}}
    folder = restated(changed("gptq", tmp_path, with_zeros(0x88888888)), {"dynamic": dynamic})
    ours, plain = weights_of(folder), weights_of(FIXTURES / "gptq")
    assert [key for key in plain if not ours[key].equal(plain[key])] == [f"{UP}.weight"]


def test_the_first_gptq_format_takes_one_from_each_zero_point_with_a_borrow(tmp_path):
    # Each 0 among these makes GPTQModel's subtraction from the whole word borrow.
    word = 0x35F07009
    second = changed("gptq-v2", tmp_path / "second", with_zeros(word))
    first = changed("gptq-v2", tmp_path / "first", with_zeros(word - 0x11111111))
    restated(first, {"checkpoint_format": "gptq"})
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=0, rtol=0)


def test_gptqmodels_fp8_scales_are_inverses(tmp_path):
    def invert(weights):
        weights |= {key: 1 / each.float() for key, each in weights.items() if key.endswith("scale_inv")}

    scheme = {"weight_scale_semantics": "inverse", "fmt": "float8_e4m3fn"}
    folder = restated(changed("block-fp8", tmp_path, invert), scheme)
    torch.testing.assert_close(weights_of(folder), weights_of(FIXTURES / "block-fp8"))
