"""A request from its messages to its reply, with a tokenizer and no weights."""

import pytest

from harness import REAL_MODEL
from harness.playback import Playback, load_vocabulary
from weir_decoder.backends.scripted import ScriptedBackend
from weir_decoder.decoder import Decoder
from weir_formats.parser_config import ParserConfig
from weir_offline.pipeline import Pipeline, generate
from weir_protocol.errors import WeirError
from weir_protocol.options import Options, read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

TOOLS = [{"type": "function", "function": {"name": "clock"}}]


@pytest.fixture(scope="module")
def decoder():
    return Decoder(read_settings({"model": REAL_MODEL, "allow_replay": True}), ScriptedBackend())


def request(text, **options):
    options = read_options({"replay": {"text": text}, **options})
    return Request(messages=[{"role": "user", "content": "Hi"}], options=options)


def test_a_replay_passes_through_prompt_rules_and_stages(decoder):
    asked = request('<think>Hm.</think>Wait.<tool_call>{"name": "clock"}</tool_call>', tools=TOOLS, n=2)
    replies = [choice.reply for choice in generate(decoder, [asked])]
    assert [(r.index, r.reasoning, r.content, r.calls[0].name) for r in replies] == [
        (index, "Hm.", "Wait.", "clock") for index in range(2)
    ]
    assert replies[0].usage.prompt_tokens == len(decoder.tokenize(asked).tokens)


def test_a_stop_string_aborts_the_generation(decoder):
    [choice] = generate(decoder, [request("one END two three four", stop="END")])
    assert (choice.reply.content, choice.generation.turn.ending.cause) == ("one ", "halted")
    assert decoder.backend.stats().running == 0


def test_a_paused_generation_gets_no_tokens_until_it_is_resumed(decoder):
    pipeline = Pipeline(decoder.backend)
    [choice] = pipeline.add(*decoder.prepare(request("one two"), "a"))
    decoder.backend.pause(choice.generation, True)
    pipeline.step()
    assert (choice.sent, decoder.backend.has_work()) == ([], False)
    decoder.backend.pause(choice.generation, False)
    pipeline.run()
    assert choice.reply.content == "one two"


def test_what_needs_a_model_is_refused_by_name(decoder):
    with pytest.raises(WeirError, match="prompt_logprobs"):
        generate(decoder, [request("one", prompt_logprobs=1)])


def test_the_first_given_token_that_a_mask_forbids_is_reported():
    words = load_vocabulary(REAL_MODEL)
    playback = Playback(words, Options(min_tokens=5), ParserConfig())
    list(playback.steps([*words.encode("one two"), words.main_eos, *words.encode(" three")]))
    assert playback.first_masked == 2


@pytest.mark.parametrize(("level", "warnings"), [("eager", 0), ("safe", 1)])
def test_a_changed_setting_of_the_eager_guards_is_named_where_it_has_no_effect(caplog, level, warnings):
    Decoder(read_settings({"model": REAL_MODEL, "loop_copies": 5, "guards": level}), ScriptedBackend())
    assert sum("level eager: loop_copies" in line for line in caplog.messages) == warnings
