from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decoder.prompt.models import SMOL2, SMOL3, prompter, small_prompter

PARTS = [
    "<think>",
    "</tool_call>",
    "<|im_end|>",
    "<s>",
    "<0x41>",
    "▁",
    " the",
    "  ",
    "\r\n",
    "e\u0301",
    "😀",
    "字",
]


@cache
def vocabulary_of(model):
    return (small_prompter() if model == "sentencepiece" else prompter(model)).vocabulary


@pytest.mark.parametrize("model", [SMOL2, SMOL3, "sentencepiece"])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(PARTS) | st.text(st.characters(min_codepoint=32, max_codepoint=0xD7FF))))
def test_encoded_text_comes_back_byte_for_byte(model, parts):
    vocabulary, text = vocabulary_of(model), "".join(parts)
    assert b"".join(vocabulary.texts[token] for token in vocabulary.encode(text)) == text.encode()


@pytest.mark.parametrize("model", [SMOL2, SMOL3])
def test_ordinary_text_gets_the_tokenizers_own_tokens(model):
    vocabulary, text = vocabulary_of(model), "<think>\nÉté 2024: 字 😀\n</think>\n\n<tool_call>{}"
    assert vocabulary.encode(text) == vocabulary.tokenizer.encode(text, add_special_tokens=False)


def test_sentencepiece_words_stay_whole_and_get_no_dummy_space():
    vocabulary = vocabulary_of("sentencepiece")
    assert [vocabulary.texts[t] for t in vocabulary.encode("he the ü")] == [
        b"he",
        b" the",
        b" ",
        b"\xc3",
        b"\xbc",
    ]


def test_a_marker_is_one_token_in_smollm3_and_several_in_smollm2():
    assert vocabulary_of(SMOL3).single("</think>") == 128003
    assert vocabulary_of(SMOL2).single("</think>") is None


def test_control_tokens_and_padding_add_nothing_but_special_markers_do():
    vocabulary = vocabulary_of("sentencepiece")
    ids = vocabulary.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<think>", "｜DSML｜"])
    assert [vocabulary.texts[token] for token in [*ids, 287]] == [b"", b"<think>", "｜DSML｜".encode(), b""]
    assert vocabulary.spelling(ids[0]) == b"<|im_start|>"


@pytest.mark.parametrize("model", [SMOL2, SMOL3])
def test_the_start_of_another_turn_ends_the_models_own(model):
    vocabulary = vocabulary_of(model)
    assert {vocabulary.spelling(token) for token in vocabulary.eos} == {b"<|im_start|>", b"<|im_end|>"}
    assert vocabulary.spelling(vocabulary.main_eos) == b"<|im_end|>"
