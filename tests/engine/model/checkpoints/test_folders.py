"""16-bit checkpoints load as transformers loads them, one matrix at a time."""

import re
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.engine.model.architectures import SERVED, SIZES, own_logits, prompts, tiny
from tests.engine.model.checkpoints.filling import filled
from tests.hybrids import HYBRIDS
from weir_engine.loading import binding
from weir_engine.loading.load import load_model
from weir_engine.loading.weight_forms import read_weight


def tensors(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


@pytest.mark.parametrize("kind", SERVED | HYBRIDS)
def test_every_weight_and_buffer_is_the_one_that_transformers_loads(kind, tmp_path):
    tiny(kind).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    expected = tensors(AutoModelForCausalLM.from_pretrained(tmp_path))
    model = load_model(str(tmp_path))
    assert model.get_input_embeddings().weight.is_meta
    torch.testing.assert_close(tensors(filled(model)), expected, atol=0, rtol=0)


def same_logits(folder, expected):
    model, batch = filled(load_model(str(folder))), prompts(12)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(own_logits(model, batch), own_logits(expected, batch), atol=1e-4, rtol=1e-4)


MROPE = {
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
WITH_VISION = {
    "mistral3": ({"model_type": "mistral"}, VISION),
    "idefics3": ({"model_type": "llama"}, VISION),
    "gemma3": (SERVED["gemma3_text"], VISION),
    "qwen2_5_vl": (MROPE | {"hidden_size": 64}, QWEN_VISION),
    "qwen3_vl": (MROPE, QWEN_VISION),
    "qwen3_vl_moe": (
        MROPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        QWEN_VISION,
    ),
    "qwen3_5": (HYBRIDS["qwen3_5_text"], QWEN_VISION),
}


@pytest.mark.parametrize("kind", WITH_VISION)
def test_a_model_that_takes_images_serves_text_without_its_vision_tower(kind, tmp_path):
    text, vision = WITH_VISION[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=SIZES | text, vision_config=dict(vision))
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(tmp_path)
    if kind == "qwen3_vl_moe":
        # As it is published.
        weights = load_file(tmp_path / "model.safetensors")
        flipped = {key: each.mT if ".experts." in key else each for key, each in weights.items()}
        save_file(
            {key: each.contiguous().clone() for key, each in flipped.items()}, tmp_path / "model.safetensors"
        )
    same_logits(tmp_path, whole)
    assert not any("vis" in name for name, _ in load_model(str(tmp_path)).named_parameters())


def test_pickled_weights_load(tmp_path):
    model = tiny("gpt_oss")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    same_logits(tmp_path, model)


@pytest.mark.parametrize("head", ["absent", "equal", "its own", "alone"])
def test_a_tied_output_layer_is_stored_once_unless_it_differs(head, tmp_path):
    tiny("qwen2").save_pretrained(tmp_path)
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    expected = weights["model.embed_tokens.weight"] + (head == "its own")
    if head != "absent":
        weights["lm_head.weight"] = expected
    if head == "alone":
        del weights["model.embed_tokens.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    model = load_model(str(tmp_path))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "its own")
    assert read_weight(model.lm_head).equal(expected)


def test_matrices_are_read_one_at_a_time_and_not_kept(tmp_path):
    tiny("qwen2_moe").save_pretrained(tmp_path)
    experts = load_model(str(tmp_path)).model.layers[0].mlp.experts
    weight = read_weight(experts, "gate_up_proj", 1)
    assert weight.untyped_storage().nbytes() == weight.nbytes
    alive = weakref.ref(weight)
    del weight
    assert alive() is None


def test_a_slow_load_reports_its_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(binding, "_PROGRESS_EVERY_S", -1)
    tiny("qwen2").save_pretrained(tmp_path)
    with caplog.at_level("INFO", "weir"):
        filled(load_model(str(tmp_path)))
    shares = [int(share) for share in re.findall(r"loaded (\d+)%", caplog.text)]
    assert shares == sorted(shares)
    assert (shares[0] < 50, shares[-1]) == (True, 100)
