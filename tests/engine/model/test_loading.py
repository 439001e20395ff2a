import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.engine.model.architectures import SERVED, own_logits, prompts, tiny
from tests.engine.model.oracle import flat_logits
from weir_engine.families.describe import describe
from weir_engine.loading.load import context_length, load_model, plug_in
from weir_engine.loading.weight_forms import read_weight
from weir_engine.patches.flat_pass import LayerShape, layer_shapes, transformers_logits
from weir_protocol.errors import WeirError

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 6, "long_factor": [8.0] * 6}
SCALED = {
    "dynamic": (
        "llama",
        512,
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}},
    ),
    "longrope": ("phi3", 32, {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
}


@pytest.mark.parametrize("kind", SERVED)
def test_a_mixed_batch_gives_the_models_own_logits(kind):
    model, batch = tiny(kind), prompts(19, 7, 12)
    expected = own_logits(model, batch)
    torch.testing.assert_close(flat_logits(plug_in(model), batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rope", SCALED)
def test_a_long_request_does_not_change_the_rotary_of_a_short_one(rope):
    kind, context, changes = SCALED[rope]
    model, batch = tiny(kind, **changes), prompts(20, 600)
    [expected] = own_logits(model, batch[:1])
    assert context_length(model.config) == context
    torch.testing.assert_close(flat_logits(plug_in(model), batch)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("stated", "context"), [(40960, 131072), (200000, 200000)])
def test_yarn_extends_the_context_by_its_factor(stated, context):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, "rope_theta": 1e6}
    config = AutoConfig.for_model("qwen3", max_position_embeddings=stated, rope_parameters=yarn)
    assert context_length(config) == context


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("wanted", [[], [0, 2]])
def test_only_the_wanted_rows_get_logits(kind, wanted):
    rows = torch.arange(3, dtype=torch.int32)
    picked = torch.tensor(wanted, dtype=torch.int32)
    logits = transformers_logits(plug_in(tiny(kind)), rows, rows, picked, lambda layer, q, k, v, **_: q)
    assert logits.shape == (len(wanted), 128)


def test_keys_and_values_may_differ_in_size():
    assert layer_shapes(plug_in(tiny("deepseek_v3"))) == [LayerShape(4, 4, 24, 12)] * 2


@pytest.mark.parametrize(("kind", "changes"), [("olmo2", {}), ("llama", {"hidden_act": "gelu"})])
def test_a_lookalike_of_llama_is_not_fused(kind, changes):
    assert describe(tiny(kind, **changes)) is None


def test_a_folder_loads_in_the_dtype_of_its_checkpoint(tmp_path):
    saved = tiny("qwen2").bfloat16()
    saved.save_pretrained(tmp_path)
    model = load_model(str(tmp_path))
    assert model.dtype == torch.bfloat16
    assert torch.equal(read_weight(model.lm_head), saved.lm_head.weight)


def refusal(folder):
    with pytest.raises(WeirError) as caught:
        load_model(str(folder))
    assert caught.value.param == "model"
    return caught.value.message.removeprefix(f"cannot serve {folder}: ")


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("t5", {}, "encoder-decoder"),
        ("bert", {"architectures": ["BertForMaskedLM"]}, "an encoder"),
        ("vit", {}, "no causal language model"),
        ("llama4_text", {}, "chunked_attention"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "attention interface"),
        ("llama", {}, "weights cannot be loaded"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_without_its_weights(tmp_path, kind, changes, reason):
    AutoConfig.for_model(kind, **changes).save_pretrained(tmp_path)
    assert reason in refusal(tmp_path)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (None, "no config.json"),
        ("{", "cannot be read"),
        (json.dumps({"model_type": "novel"}), "novel"),
        (json.dumps({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}), "code of its own"),
    ],
)
def test_a_folder_without_a_usable_config_is_refused(tmp_path, config, reason):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert reason in refusal(tmp_path)


def test_a_mistyped_folder_is_refused(tmp_path):
    assert "no such folder" in refusal(tmp_path / "absent")


def test_a_missing_weight_is_refused_and_not_made_up(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file({name: weight.clone() for name, weight in weights.items()}, tmp_path / "model.safetensors")
    assert "model.norm.weight" in refusal(tmp_path)


def test_attention_that_looks_ahead_is_refused():
    with pytest.raises(WeirError, match="neither causal"):
        plug_in(tiny("bert"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_model_that_would_leak_between_requests_is_refused(layer, dtype):
    model = tiny("llama").to(dtype)
    model.model.layers[layer].mlp.register_forward_hook(lambda module, inputs, out: out + out.roll(1, dims=1))
    with pytest.raises(WeirError, match="mixes tokens outside attention"):
        plug_in(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_would_forget_its_state_between_chunks_is_refused(dtype):
    with pytest.raises(WeirError, match="cannot go on from a saved state"):
        plug_in(tiny("mamba", state_size=8).to(dtype))


def test_a_model_with_a_state_outside_the_cache_is_refused():
    model, seen = tiny("lfm2"), []
    model.model.layers[0].conv.register_forward_hook(lambda _, __, out: seen.append(0) or out + len(seen))
    with pytest.raises(WeirError, match="state outside"):
        plug_in(model)
