"""A stored tensor that the model has no place for is refused, unless it is known to change nothing."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.engine.model.architectures import SIZES, tiny
from tests.engine.model.checkpoints.editing import changed, edited, refusal, restated, weights_of
from tests.engine.model.checkpoints.writers.reference import FIXTURES
from weir_engine.loading.load import open_checkpoint
from weir_engine.loading.stored import CheckpointError
from weir_engine.vision.tower import Tower

LAYER, EXPERT = "model.layers.0", "model.layers.1.mlp.experts.1"


def adding(*names, value=1.0):
    return lambda weights: weights.update({name: torch.full((4,), value) for name in names})


@pytest.mark.parametrize(
    ("fixture", "tensor"),
    [
        ("gptq", f"{LAYER}.mlp.up_proj.bias"),
        ("gptq", f"{LAYER}.self_attn.o_proj.bias"),
        ("awq", f"{EXPERT}.up_proj.bias"),
        ("awq", "lm_head.bias"),
        ("modelopt-nvfp4", f"{LAYER}.mlp.up_proj.pre_quant_scale"),
        ("ct-fp8_dynamic", f"{LAYER}.mlp.up_proj.weight_zero_point"),
        ("ct-w4a16", "lm_head.weight_scale"),
        ("ct-w4a16", f"{LAYER}.self_attn.q_proj.lora_A.weight"),
        ("ct-w4a16", f"{LAYER}.self_attn.sinks"),
        ("ct-w4a16", "model.layers.1.mlp.experts.3.input_gate.weight"),
        ("ct-w4a16", "model.layers.2.input_layernorm.weight"),
        ("ct-w4a16", "model.embed_positions.weight"),
    ],
)
def test_a_tensor_that_may_change_the_result_is_refused_by_name(fixture, tensor, tmp_path):
    assert f"no use for: {tensor}." in refusal(changed(fixture, tmp_path, adding(tensor)))


def test_biases_that_the_configuration_denies_are_refused(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    assert "k_proj.bias and 7 more" in refusal(restated(tmp_path, attention_bias=False))


def test_harmless_tensors_change_nothing(tmp_path):
    harmless = [
        *(f"{LAYER}.self_attn.{name}" for name in ("k_scale", "v_proj.v_scale", "k_proj.k_bias", "kv_scale")),
        *(f"{EXPERT}.up_proj.{name}" for name in ("input_scale", "input_global_scale", "activation_scale")),
        *(f"{LAYER}.self_attn.rotary_emb.{name}" for name in ("inv_freq", "cos_cached", "sin_cached")),
        *(f"{LAYER}.mlp.up_proj.input_quantizer._amax", f"{LAYER}.mlp._extra_state"),
        *("mtp.fc.weight", "model.mtp_layers.0.input_proj.weight", "v_head.summary.weight"),
        *("model.visual.blocks.0.attn.qkv.bias", "audio_tower.conv1.weight", "model.image_newline"),
        # Two layers that predict further tokens: one that the configuration counts, and one that shows it.
        *(
            "model.layers.2.mlp.up_proj.weight",
            "model.layers.3.eh_proj.weight",
            "model.layers.3.enorm.weight",
        ),
    ]
    folder = changed("gptq", tmp_path, adding(*harmless))
    edited(folder, adding(f"{LAYER}.mlp.up_proj.bias", f"{EXPERT}.up_proj.bias", value=0.0))
    restated(folder, num_nextn_predict_layers=1)
    torch.testing.assert_close(weights_of(folder), weights_of(FIXTURES / "gptq"), atol=0, rtol=0)


def test_gemma_4_may_store_keys_and_values_for_the_layers_that_share_a_cache(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
    tiny("gemma4_text", num_kv_shared_layers=2, **layers, **sizes).save_pretrained(tmp_path)
    assert weights_of(edited(tmp_path, adding("model.layers.3.self_attn.k_proj.weight")))
    assert "no use for" in refusal(edited(tmp_path, adding("model.layers.1.self_attn.k_proj.bias")))


@pytest.fixture
def with_tower(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SIZES | {"model_type": "llama"}
    config = AutoConfig.for_model("idefics3", text_config=text, vision_config=tower, image_token_id=5)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    return tmp_path


def test_in_a_model_that_takes_images_only_the_language_models_tensors_count(with_tower):
    assert weights_of(edited(with_tower, adding("model.resampler.queries", "model.connector.proj.bias")))
    assert "no use for: model.gain." in refusal(edited(with_tower, adding("model.text_model.gain")))


def test_the_towers_layers_are_checked_when_it_is_loaded(with_tower):
    bias = "model.connector.modality_projection.proj.bias"
    checkpoint = open_checkpoint(str(edited(with_tower, adding(bias))))
    with pytest.raises(CheckpointError, match=f"no use for: {bias}"):
        Tower(checkpoint.whole_config(), checkpoint.whole_tensors(), torch.device("cpu"))
