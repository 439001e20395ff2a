"""Each field of a checkpoint's generation config is applied, irrelevant, or named at start."""

import json
from contextlib import closing

import pytest
import transformers

from harness.fake_vllm import fake_vllm, logits
from tests.remote.offline import OfflineWeir, resubmits
from weir_decoder import decoder as decoding
from weir_decoder.backends.local import LocalBackend
from weir_decoder.backends.protocol import BackendInfo
from weir_decoder.backends.scripted import ScriptedBackend
from weir_decoder.decoder import Decoder
from weir_decoder.prompt.tokenizer import load_tokenizer
from weir_engine.files import generation_config
from weir_engine.files.checkpoint import generation_defaults
from weir_offline.pipeline import generate
from weir_protocol.errors import WeirError
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

SIZE, EOS, PROMPT = 49152, 2, [1000]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(str(tiny_model))


@pytest.fixture
def decoder(tiny_model, tokenizer, monkeypatch):
    monkeypatch.setattr(decoding, "load_tokenizer", lambda *_: tokenizer)

    def decoder(config, override=None, backend=None):
        backend = backend or ScriptedBackend()
        backend.info = BackendInfo(SIZE, 512, {"eos_token_id": EOS} | config)
        settings = {"allow_replay": True, "override_generation_config": json.dumps(override or {})}
        return Decoder(read_settings({"model": str(tiny_model), **settings}), backend)

    return decoder


def asking(**options):
    return Request(token_ids=PROMPT, options=read_options(options))


def choice_of(decoder, **options):
    return decoder.prepare(asking(**options), "")[1][0]


def test_every_field_that_transformers_knows_is_accounted_for_once():
    ours = [
        *generation_config.GenerationConfig.__struct_fields__,
        *generation_config._IRRELEVANT,
        *generation_config._NOT_APPLIED,
        "eos_token_id",
    ]
    assert len(ours) == len(set(ours))
    assert transformers.GenerationConfig().to_dict().keys() <= set(ours)


def test_the_start_names_what_is_not_applied_and_no_field_that_does_nothing(decoder, caplog):
    idle = transformers.GenerationConfig._get_default_generation_params()
    stated = {"typical_p": 0.9, "bad_words_ids": [[5], [6, 7]], "begin_suppress_tokens": [5], "novel": 1}
    decoder(idle | stated)
    named = ["bad_words_ids of several tokens", "begin_suppress_tokens", "max_length", "novel", "typical_p"]
    assert f"these fields of generation_config have no effect: {named}" in caplog.text


def test_a_field_of_the_wrong_kind_stops_the_start(decoder):
    with pytest.raises(WeirError, match=r"^generation_config\.suppress_tokens"):
        decoder({"suppress_tokens": "<image|>"})


def test_bans_beat_a_requests_bias_which_beats_the_checkpoints(decoder):
    config = {
        "suppress_tokens": [5, -1, SIZE],
        "bad_words_ids": [[6], [EOS], [9, 10]],
        "sequence_bias": [[[7], -2.0], [[8], 3.0]],
    }
    sampling = choice_of(decoder(config), logit_bias={5: 100, 8: 1}).sampling
    assert sampling.logit_bias == {5: -100, 6: -100, 7: -2, 8: 1}


def test_lengths_and_penalties_are_defaults_that_a_request_may_change(decoder):
    weir = decoder({"max_new_tokens": 9, "min_new_tokens": 4, "presence_penalty": 1.5, "do_sample": False})

    def chosen(**options):
        turn, sampling = (choice := choice_of(weir, **options)).turn, choice.sampling
        return turn.max_tokens, turn.min_tokens, sampling.presence_penalty, sampling.temperature

    assert chosen() == (9, 4, 1.5, 0)
    assert chosen(max_tokens=50, min_tokens=2, presence_penalty=1, temperature=1) == (50, 2, 1, 1)
    assert (chosen(max_tokens=3)[:2], chosen(min_tokens=20)[:2]) == ((3, 3), (20, 20))


def test_the_operator_may_replace_a_field(decoder):
    config = {"suppress_tokens": [5], "max_new_tokens": 9, "do_sample": False}
    choice = choice_of(decoder(config, {"suppress_tokens": [6], "max_new_tokens": 30, "temperature": 0.5}))
    assert (choice.sampling.suppressed, choice.turn.max_tokens, choice.sampling.temperature) == (
        {6},
        30,
        0.5,
    )


def test_stop_strings_end_a_reply_and_may_be_control_tokens(decoder):
    weir = decoder({"stop_strings": ["User:", "<|endoftext|>"]})
    [choice] = generate(weir, [asking(replay={"text": "Yes. User: more"}, stop=["Never"])])
    assert (choice.reply.content, choice.reply.finish_reason) == ("Yes. ", "stop")
    assert choice_of(weir).turn.stops == {0, EOS}


def test_the_local_engine_never_writes_a_suppressed_token(decoder, tiny_model):
    backend = LocalBackend(
        read_settings({"model": str(tiny_model), "threads": 1, "kv_cache_gb": 0.01}).engine
    )
    request = asking(temperature=0, max_tokens=4)
    [free] = generate(decoder({}, backend=backend), [request])
    [banned] = generate(decoder({"suppress_tokens": free.sent}, backend=backend), [request])
    assert (len(banned.sent), set(banned.sent) & set(free.sent), banned.reply.interventions) == (4, set(), [])


@pytest.mark.parametrize(
    ("engine", "others", "resubmitted"),
    [({}, [], False), ({"speculates": True}, [], True), ({}, range(3, 2000), True)],
    ids=["as a bias", "the engine takes no bias", "too many for a bias"],
)
def test_nor_does_a_remote_engine(engine, others, resubmitted):
    row = logits({5000: 0.9, 5001: 0.1})
    override = json.dumps({"suppress_tokens": [*others, 5000]})
    with (
        fake_vllm(model=lambda _: row, **engine) as vllm,
        closing(OfflineWeir([vllm], {"override_generation_config": override})) as weir,
    ):
        choice = weir.ask(PROMPT, max_tokens=3)
    assert (choice.sent, bool(resubmits(choice))) == ([5001] * 3, resubmitted)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (None, {"eos_token_id": [1, 106], "repetition_penalty": 1.1}),
        ({"top_k": 64}, {"eos_token_id": [1, 106], "top_k": 64}),
        ({"eos_token_id": 50}, {"eos_token_id": 50}),
    ],
)
def test_config_json_stands_in_but_not_with_an_older_librarys_defaults(generation, expected, tmp_path):
    text = {"eos_token_id": 1, "repetition_penalty": 1.1, "do_sample": False, "top_k": 50, "max_length": 20}
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": [1, 106], "text_config": text}))
    if generation:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation), encoding="utf-8-sig")
    assert generation_defaults(str(tmp_path)) == expected
