"""Loading a processor and a tower, and encoding each picture once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from tests.engine.model.vision.checkpoints import (
    FAMILIES,
    SOFT,
    encoder_of,
    picture,
    save_checkpoint,
    seeing,
)
from tests.engine.steps.support import random_model
from weir_decoder.backends.local import LocalBackend
from weir_engine.vision import tower
from weir_protocol.errors import WeirError
from weir_protocol.settings.engine import EngineSettings


@pytest.fixture
def encodings(monkeypatch):
    """The thread of each run of a tower."""
    threads, encode = [], tower.Tower.encode

    def counted(self, inputs):
        threads.append(threading.current_thread())
        return encode(self, inputs)

    monkeypatch.setattr(tower.Tower, "encode", counted)
    return threads


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_picture_of_any_shape_has_features_for_each_of_its_soft_tokens(kind):
    encoder = seeing(kind).encoder
    for each in (picture(0, *size) for size in ((9, 1), (3, 90), (90, 3))):
        assert encoder.encode(each).features.shape[1:] == (encoder.expand(each).count(SOFT), 48)
    assert not any("language" in name or "text" in name for name in encoder._tower._model.state_dict())


def test_callers_that_want_one_picture_at_once_or_later_encode_it_once(encodings):
    encoder = seeing("qwen3_vl").encoder
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda _: encoder.encode(picture(10)), range(8)))
    assert len(set(results)) == len(encodings) == 1
    assert not encodings[0].is_alive()


def test_the_cache_drops_the_least_recently_used_picture_when_it_is_full(encodings):
    size = seeing("qwen3_vl").encoder.encode(picture(11)).features.nbytes
    encoder, counts = encoder_of(seeing("qwen3_vl").folder, image_cache_gb=2.5 * size / 2**30), []
    encodings.clear()
    for seed in (1, 2, 1, 3, 1, 2):
        encoder.encode(picture(seed))
        counts.append(len(encodings))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_a_shape_that_the_processor_or_the_tower_fails_on_gets_its_reason():
    with pytest.raises(WeirError, match=r"300 by 1 pixels.*aspect ratio"):
        seeing("qwen3_vl").encoder.expand(picture(0, 300, 1))
    with pytest.raises(WeirError, match="1 by 1 pixels, and the model's vision tower fails"):
        seeing("mistral3").encoder.encode(picture(0, 1, 1))


def test_a_model_that_does_more_with_images_than_weir_applies_refuses_them(monkeypatch):
    monkeypatch.setattr(tower, "_APPLIED", tower._APPLIED - {"deepstack_visual_embeds"})
    with pytest.raises(WeirError, match="takes images as deepstack_visual_embeds"):
        seeing("qwen3_vl").encoder.encode(picture(12))


@pytest.mark.parametrize("part", ["processor", "vision tower"])
def test_a_checkpoint_with_a_broken_part_serves_text_and_says_why(part, tmp_path, caplog):
    save_checkpoint("idefics3", tmp_path)
    if part == "processor":
        (tmp_path / "preprocessor_config.json").write_text("{")
    else:
        weights = load_file(file := tmp_path / "model.safetensors")
        save_file({name: each.clone() for name, each in weights.items() if "connector" not in name}, file)
    backend = LocalBackend(EngineSettings(model=str(tmp_path), kv_cache_gb=0.01))
    assert backend.vision is None
    assert f"serving text alone, since the {part} of {tmp_path} cannot be loaded" in caplog.text
    assert ("preprocessor_config.json" if part == "processor" else "connector") in caplog.text


def test_no_tower_is_loaded_or_missed_for_a_text_model_or_without_an_image_cache(tmp_path, caplog):
    random_model("llama", None)[1].save_pretrained(tmp_path)
    assert encoder_of(tmp_path) is encoder_of(seeing("idefics3").folder, image_cache_gb=0) is None
    assert "serving text" not in caplog.text


def test_new_pictures_wait_while_requests_hold_many_times_the_cache():
    size = seeing("qwen3_vl").encoder.encode(picture(11)).features.nbytes
    encoder = encoder_of(seeing("qwen3_vl").folder, image_cache_gb=size / 2**30)
    held = [encoder.encode(picture(seed)) for seed in range(5)]
    assert encoder.missing([picture(4)]) == []
    with pytest.raises(WeirError, match="too many images are in use"):
        encoder.missing([picture(5)])
    held.clear()
    assert encoder.missing([picture(4), picture(5)]) == [picture(5)]


def test_mistrals_image_has_a_token_for_each_merged_patch_and_one_after_each_row():
    """The expected tokens are from transformers' own processor, which needs torchvision."""
    encoder, row = seeing("mistral3").encoder, ["<image>"] * 3
    tokens = encoder._processor.tokenizer.convert_ids_to_tokens(encoder.expand(picture(1, 20, 13)))
    assert tokens == [*row, "[IMG_BREAK]", *row, "[IMG_END]"]
