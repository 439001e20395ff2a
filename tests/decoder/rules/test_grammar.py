import json

import jsonschema
import numpy as np
import pytest

from tests.decoder.rules.play import THINKING, Play, ramble, replay
from tests.postprocess.replies import TOOLS, calls, written
from weir_decoder.grammar.matcher import Matcher
from weir_engine.mask import Mask, combine

SCHEMA = {
    "type": "object",
    "properties": {"description": {"type": "string"}, "sizes": {"type": "array", "minItems": 2}},
    "required": ["description", "sizes"],
    "additionalProperties": False,
}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
ANSWER = '{"description": "𠮷 hat", "sizes": [1, 2]}'
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}


def test_a_finished_answer_ends_the_turn_and_nothing_stops_it_sooner(words):
    play = Play(words, **JSON).write(ANSWER[:20])
    assert not play.may_stop
    reply = play.stop().write(ANSWER[20:] + " Enjoy!").reply
    assert (reply.content, reply.finish_reason) == (ANSWER, "stop")


def test_thinking_is_free_and_the_answer_after_it_is_not(words):
    play = Play(words, parser_config=THINKING, **JSON).write("Any text.")
    assert play.may_stop
    assert play.write("</think>").overrules("Sure")
    assert play.write("\n\n" + ANSWER).reply.content == ANSWER


@pytest.mark.parametrize("start", ["", "\n"])
@pytest.mark.parametrize(("options", "answer"), [(JSON, ANSWER), (REQUIRED, written("hermes"))])
def test_a_model_may_open_thinking_itself_under_a_grammar(words, start, options, answer):
    play = Play(words, **options).write(start).write("<think>Hm.</think>")
    assert play.overrules("Sure")
    reply = play.write(answer).stop().reply
    assert (reply.reasoning, reply.content or calls(reply)) == (
        "Hm.",
        ANSWER if options is JSON else [("note", {})],
    )


def test_it_may_not_where_thinking_is_off_or_cannot_fit_or_the_answer_has_begun(words):
    assert Play(words, parser_config={"thinking": False}, **JSON).overrules("<think>\nHm")
    assert Play(words, max_tokens=len(words.encode("<think>")), **JSON).overrules("<think>")
    assert Play(words, **JSON).write("{").overrules("<think>")


def test_a_good_answer_needs_no_mask_whatever_its_keys_order(words, monkeypatch):
    monkeypatch.setattr(Matcher, "allowed", None)
    answer = '{"sizes": [1, 2], "description": "a hat"}'
    reply = Play(words, **JSON).want("<think>Hm.</think>\n\n" + answer).reply
    assert (reply.content, reply.finish_reason, reply.interventions) == (answer, "stop", [])


def test_blank_lines_after_thinking_are_no_part_of_a_choice(words):
    play = Play(words, parser_config=THINKING, structured_outputs={"choice": ["yes", "no"]})
    reply = play.want("Hm.</think>\n\nyes").reply
    assert (reply.content, reply.interventions) == ("yes", [])


def test_a_model_that_keeps_breaking_the_grammar_is_masked_from_then_on(words):
    play = Play(words, **JSON)
    for good in ("{", '"', "description", '"'):
        assert play.turn.mask().allowed is None
        assert play.overrules("Sure")
        play.write(good)
    assert play.turn.mask().allowed is not None
    assert {(each.name, each.detail) for each in play.turn.interventions} == {("overruled", "answer_format")}


def test_a_false_start_at_thinking_is_taken_back_unseen(several):
    play = Play(several, **JSON).write("<html>")
    assert (play.raw, play.may("<"), len(play.turn.rolled_back)) == ("", False, 0)
    assert play.write(ANSWER).reply.content == ANSWER


def test_a_false_start_may_still_become_the_required_call(several):
    play = Play(several, **REQUIRED).write("<html>")
    assert (play.raw, play.may("html")) == ("<", False)
    assert calls(play.go_on(written("hermes")).stop().reply) == [("note", {})]


def test_a_token_that_ends_a_marker_and_breaks_the_grammar_is_replaced_by_the_markers_end(several):
    play = Play(several, tools=TOOLS).write("<tool_call")
    play.take(several.single(">="))
    assert play.overrules()
    assert play.obey().raw == "<tool_call>"
    assert calls(play.go_on(written("hermes")).stop().reply) == [("note", {})]


def test_after_a_whole_call_the_grammar_does_not_hold_eos(words):
    reply = Play(words, **REQUIRED).write('<tool_call>{"name": "note", "arguments": {}}').stop().reply
    assert (calls(reply), reply.finish_reason) == ([("note", {})], "tool_calls")


def test_a_marker_in_a_json_answer_is_text(words):
    answer = '{"description": "<think> <tool_response> <tool_call>{}</tool_call>", "sizes": [1, 2]}'
    assert replay(words, answer, **JSON).content == answer


@pytest.mark.parametrize("raw", [False, True])
def test_json_is_closed_wherever_max_tokens_cuts_it(words, raw):
    for max_tokens in range(1, len(words.encode(ANSWER))):
        play = Play(words, raw=raw, max_tokens=max_tokens, **JSON).write(ANSWER)
        jsonschema.validate(json.loads(play.reply.content), SCHEMA)
        assert play.reply.finish_reason == "length"
        assert play.reply.usage.completion_tokens == len(play.turn.tokens) > max_tokens


@pytest.mark.parametrize("max_tokens", [3, 5, 12, 30])
def test_a_model_that_only_wants_to_think_still_gives_json(words, max_tokens):
    play = Play(words, max_tokens=max_tokens, **JSON)
    if play.may("<think>"):
        play.write("<think>" + ramble(40)).obey()
    jsonschema.validate(json.loads(play.write(ANSWER).reply.content), SCHEMA)


def test_a_call_is_never_closed_for_the_model(words):
    text = '<tool_call>{"name": "note", "arguments": {"text": "rm all'
    reply = replay(words, text, "length", tools=TOOLS, **JSON)
    assert (reply.calls[0].arguments, reply.finish_reason) == ('{"text": "rm all', "length")


def test_a_replay_that_the_grammar_refuses_switches_it_off(words):
    reply = replay(words, "No JSON today. {} Bye", **JSON)
    assert (reply.content, reply.finish_reason) == ("No JSON today. {} Bye", "stop")
    assert replay(words, ANSWER[:19], **JSON).content == ANSWER[:19]


def test_a_replay_that_thinks_first_keeps_its_grammar(words):
    reply = replay(words, "<think>Hm.</think>" + ANSWER[:19], "length", **JSON)
    jsonschema.validate(json.loads(reply.content), SCHEMA)


def test_forced_text_is_offered_as_a_draft_once_every_token_is_masked(words):
    play = Play(words, **JSON)
    for good in ('{"sizes', '": [1', ", 2]", ', "'):
        assert play.turn.forced_run(8) == []
        assert play.overrules("Sure")
        play.write(good)
    draft = b"".join(words.texts[token] for token in play.turn.forced_run(8)).decode()
    assert draft == "description"
    assert play.write(draft).raw.endswith('"description')


def test_a_repetitive_json_answer_is_no_loop(words):
    answer = json.dumps({"description": "Ask me again tomorrow. " * 30, "sizes": [0, 0]})
    assert Play(words, **JSON).write(answer).reply.content == answer


@pytest.mark.parametrize(("banned", "forced"), [((), None), ((3,), 31), ((3, 31), None)])
def test_sampling_is_skipped_where_one_token_is_left_and_a_ban_never_leaves_none(banned, forced):
    allowed = np.array([1 << 3 | 1 << 31, 0], np.uint32).view(np.int32)
    mask = combine([Mask(allowed=allowed), Mask(banned=frozenset(banned))])
    assert (mask.forced, mask.banned) == (forced, frozenset())


@pytest.mark.parametrize("count", [1, 2])
def test_prose_after_required_calls_ends_the_turn_unseen(words, count):
    blocks = [f'<tool_call>{{"name": "note", "arguments": {{"n": {n}}}}}</tool_call>' for n in range(count)]
    play = Play(words, **REQUIRED).write("\n".join(blocks) + "\n\nThis call will")
    assert calls(play.reply) == [("note", {"n": n}) for n in range(count)]
    assert (play.reply.content, play.reply.finish_reason) == ("", "tool_calls")
    assert [(each.name, each.detail) for each in play.reply.interventions] == [
        ("overruled", "text_after_call")
    ]
