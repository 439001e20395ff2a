"""A turn that would end in thinking gets one chance to answer, and masks leave mentions alone."""

import json

import pytest

from tests.decoder.rules.play import THINKING, Play, ramble, replay
from tests.postprocess.replies import TOOLS, calls, written
from weir_protocol.deltas import Intervention

SAFE = {"level": "safe"}


def thinking(words, **options):
    return Play(words, parser_config=THINKING | options.pop("parser_config", {}), **SAFE, **options)


@pytest.mark.parametrize("thought", ["It is 14 degrees.", "A lone ` tick", "```\ncode"])
def test_eos_in_thinking_becomes_a_close_and_an_answer_must_follow(words, thought):
    play = thinking(words).write(thought)
    at = len(play.turn.tokens)
    assert not play.stop().obey().may_stop
    assert play.raw.endswith("</think>\n\n")
    reply = play.write("Use `14`.").stop().reply
    assert (reply.reasoning, reply.content, reply.finish_reason) == (thought, "Use `14`.", "stop")
    assert reply.interventions == [
        Intervention(name, at, "no_answer") for name in ("thinking_closed", "overruled")
    ]


@pytest.mark.parametrize(("ending", "name"), [("", "eos_refused"), ("<tool_response>\n", "rollback")])
def test_a_model_that_closes_thinking_and_then_gives_up_must_answer_too(words, ending, name):
    play = thinking(words).write("Hm.</think>\n")
    at = len(play.turn.tokens)
    play = play.write(ending) if ending else play.stop()
    assert (play.obey().raw, play.may_stop) == ("Hm.</think>\n\n", False)
    assert play.may("</think>")
    reply = play.write("Yes.").stop().reply
    assert (reply.content, reply.guard, reply.interventions) == (
        "Yes.",
        None,
        [Intervention(name, at, "no_answer"), Intervention("overruled", at, "no_answer")],
    )


@pytest.mark.parametrize(
    "text",
    [
        "Hm.</think>\n</think>",
        "Hm.</think>\n</tool_call>",
        "Hm.</think>\n<tool_response>",
        "A ` tick.</think>",
    ],
)
def test_a_marker_is_no_answer(several, text):
    assert thinking(several).write(text).stop().obey().write("Yes.").stop().reply.content == "Yes."


def test_it_happens_once(several):
    reply = thinking(several).write("Hm.").stop().obey().write("<think>Hm.").stop().reply
    assert (reply.content, reply.finish_reason, len(reply.interventions)) == ("", "stop", 2)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Hm.</think>Yes.\n<think>More.", {}),
        (f"Hm.\n{written('hermes')}", {"tools": TOOLS}),
        (f"Hm.\n{written('hermes')}</think>\n", {"tools": TOOLS}),
        ("Hm.</think>Yes.\n<think>More.</think>", {}),
        ("A lone ` tick.</think>Yes", {}),
        ("Hm.", {"settings": {"answer_after_thinking": False}}),
    ],
)
def test_a_turn_with_an_answer_or_a_call_just_ends(several, text, options):
    reply = thinking(several, **options).write(text).stop().reply
    assert reply.finish_reason
    assert "no_answer" not in [each.detail for each in reply.interventions]


def test_a_requests_own_stop_token_ends_thinking_as_asked(single):
    play = thinking(single, stop_token_ids=[single.single("!")]).write("Hm!")
    assert (play.reply.finish_reason, play.reply.interventions) == ("stop", [])


def test_the_answer_that_follows_is_under_the_grammar(words):
    play = thinking(words, response_format={"type": "json_object"}).write("Hm.").stop().obey()
    assert play.overrules("Sure")
    assert play.write("{}").reply.content == "{}"


def test_a_budget_and_a_closed_answer_are_reported_where_they_acted(words):
    options = {"thinking_token_budget": 2, "response_format": {"type": "json_object"}}
    reply = replay(words, 'Hm.{"a": "b', "length", parser_config=THINKING, return_token_ids=True, **options)
    assert json.loads(reply.content) == {"a": "b"}
    places = {each.name: words.texts[reply.token_ids[each.token]] for each in reply.interventions}
    assert (places["thinking_closed"][:2], places["json_closed"][:1]) == (b"</", b'"')


def test_what_the_decoder_did_past_a_stop_string_is_not_reported(words):
    text = "One END.<think>" + ramble(400)
    assert replay(words, text, stop="END").interventions == []
    assert replay(words, text).interventions[0].name == "thinking_closed"


@pytest.mark.parametrize(
    "text",
    [
        "Hm, a <tool_call> block or **<tool_call>** or not.</think>No.",
        'Hm.</think>It opens with <think> and closes with </think>, as in {"a": "x<think>"}.',
        "Hm.</think>It is <think>...</think> mostly.",
        "Hm.</think>Qwen writes <tool_call> and then JSON.\n<tool_call> is the opener.",
        "Hm.</think>The opener is <tool_call>",
    ],
)
def test_no_mask_or_grammar_stands_in_the_way_of_a_mention(words, text):
    play = thinking(words, tools=TOOLS).write(text)
    assert play.may_stop
    reply = play.stop().reply
    assert (f"{reply.reasoning}</think>{reply.content}", reply.calls, reply.interventions) == (text, [], [])


@pytest.mark.parametrize(
    ("dialect", "start", "options"),
    [
        ("hermes", "Hm.</think>\n", {}),
        ("glm47", "Hm.</think>\n", {}),
        ("glm47", "Hm.\n", {"tool_choice": "required"}),
    ],
)
def test_a_real_opener_with_a_wrong_first_token_is_sampled_again_under_the_grammar(
    single, dialect, start, options
):
    play = thinking(single, tools=TOOLS, parser_config={"dialect": dialect}, **options)
    assert play.overrules(f"{start}<tool_call>shell</tool_call>")
    assert (play.raw, play.may("shell"), play.may("other"), play.may_stop) == (
        f"{start}<tool_call>",
        False,
        False,
        False,
    )
    assert calls(play.go_on(start + written(dialect)).stop().reply) == [("note", {})]


@pytest.mark.parametrize("attempt", ["Sure thing", '{"a'])
def test_an_answer_after_a_stray_backtick_is_still_held_to_its_grammar(words, attempt):
    play = thinking(words, response_format={"type": "json_object"}).write("A ` tick.</think>")
    assert play.write(attempt).overrules()
    play.obey()
    assert (play.raw, play.may("Sure"), play.may_stop) == ("A ` tick.</think>\n", False, False)
    assert play.write('{"a": "`x`"}').reply.content == '{"a": "`x`"}'


def test_thinking_under_a_grammar_may_still_quote_its_closer(words):
    play = thinking(words, response_format={"type": "json_object"}).write("Cut at `</think>` so.</think>{}")
    assert (play.reply.reasoning, play.reply.content) == ("Cut at `</think>` so.", "{}")


def test_a_strict_call_in_a_sentence_cannot_skip_its_arguments(single):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    options = {"tools": [{"function": {"name": "note", "strict": True, "parameters": schema}}]}
    options["parser_config"] = {"dialect": "glm47"}
    assert Play(single, **options).write("I call <tool_call>note").overrules()
    play = Play(single, **options)
    assert play.overrules("I call <tool_call>note</tool_call>")
    assert (play.raw, play.may("</tool_call>")) == ("I call <tool_call>note", False)


@pytest.mark.parametrize("dialect", ["qwen3_xml", "minimax"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_lets_a_value_hold_its_closer_or_lack_one(words, dialect, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "parser_config": {"dialect": dialect}}
    arguments = {"text": '<a>\n  <parameter name="x">4</parameter>\n</a> and </parameter> too'}
    reply = Play(words, **options).write(written(dialect, arguments=arguments)).stop().reply
    assert calls(reply) == [("note", arguments)]
    play = Play(words, **options).write(
        written(dialect, arguments={"text": "ls"}).replace("</parameter>", "")
    )
    assert play.may_stop
    assert calls(play.stop().reply)[0][1]["text"].strip() == "ls"


def test_a_call_with_no_opener_is_checked_too(words):
    play = Play(words, tools=TOOLS, parser_config={"dialect": "qwen3_xml"})
    assert play.write("So.\n<function=note>\n<parameter=n>\n").overrules()
    assert calls(play.write("1\n</parameter>\n</function>").stop().reply) == [("note", {"n": 1})]
