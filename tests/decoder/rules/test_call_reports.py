"""What a reply says of its calls, and how values are read where a format does not mark their types."""

import json

import pytest

from tests.client.shim.test_awkward_requests import with_result
from tests.decoder.rules.play import replay
from tests.decoder.rules.test_call_checks import GOOD, PARAMETERS, call, ended, hermes, noted, play_of
from tests.decoder.rules.test_call_properties import model_of
from tests.decoder.rules.wishes import Wish, granted
from tests.formats.models import calls, tool
from weir.shim import chat, messages, responses
from weir.shim.api import ApiRequest


def test_each_call_has_an_outcome(single):
    mended, invalid = hermes('{"path": "a", "text": "b",}'), call({"path": "a"})
    play = play_of(single)
    first = "\n".join([call(GOOD), mended, invalid, ""])
    ended(play, first + call(GOOD, "shell"), first + call(GOOD, "wait"))
    assert list(play.processor.call_outcomes()) == ["valid", "mended", "invalid", "overruled"]


def test_a_call_that_is_cut_off_is_invalid(single):
    play = play_of(single, max_tokens=24).want(call(GOOD))
    assert (play.reply.finish_reason, list(play.processor.call_outcomes())) == ("length", ["invalid"])


def test_a_bare_strict_call_that_does_not_fit_stays_text_in_a_replay(single):
    tools = [{"function": {"name": "write", "parameters": PARAMETERS, "strict": True}}]
    reply = replay(single, text := '{"name": "write", "arguments": {"n": 3}}', tools=tools)
    assert (reply.content, reply.calls) == (text, [])


@pytest.mark.parametrize("name", ["seed", "deepseek_tags", "minimax_elements", "olmo"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_wrapper_is_taken_off_in_any_style(name, strict):
    model, tools = model_of(name, ""), [tool(strict=strict, text={"type": "string"})]
    reply = model.read(model.turn("", "", ("note", {"arguments": {"text": "a"}})), tools=tools)
    assert (calls(reply), noted(reply)) == ([("note", {"text": "a"})], [("call_mended", "wrapper")])


@pytest.mark.parametrize("at", [0, 1])
def test_a_call_with_no_name_beside_a_good_one_is_not_dropped_in_silence(single, at):
    parts = [json.dumps({"name": "note", "arguments": {}})]
    parts.insert(at, '{"arguments": {}}')
    reply = replay(single, f"<tool_call>[{', '.join(parts)}]</tool_call>", tools=[tool()])
    assert (calls(reply), noted(reply)) == ([("note", {})], [("text_hidden", "call")])


def branch(kind, value):
    return {"properties": {"kind": {"const": kind}, "v": {"type": value}}, "required": ["kind", "v"]}


@pytest.mark.parametrize("name", ["seed", "minimax_elements"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        *(({"properties": {"v": {"enum": ["4", 9]}}}, {"v": value}) for value in ("4", 9)),
        *(
            ({"anyOf": [branch("code", "string"), branch("count", "integer")]}, {"kind": kind, "v": value})
            for kind, value in (("code", "4"), ("count", 4))
        ),
    ],
)
def test_raw_text_is_a_string_where_only_that_fits(name, parameters, arguments):
    model = model_of(name, "")
    tools = [{"function": {"name": "note", "parameters": {"type": "object"} | parameters, "strict": True}}]
    reply = model.read(model.turn("", "", ("note", arguments)), tools=tools)
    assert (calls(reply), noted(reply)) == ([("note", arguments)], [])


@pytest.mark.parametrize("name", ["lfm", "olmo", "gemma"])
@pytest.mark.parametrize("value", ["a\\nb", "C:\\new", "a\\\\b"])
def test_a_constant_with_a_backslash_is_read_as_the_grammar_meant_it(name, value):
    model, tools = model_of(name, ""), [tool(strict=True, v={"const": value})]
    text = model.turn("", "", ("note", {"v": "other"}))
    result = granted(
        model.parser.decoder, Wish(model.parser, model.parser.tokens_of(text), text), {"tools": tools}
    )
    assert (calls(result.reply), result.outcomes) == ([("note", {"v": value})], ["overruled"])


@pytest.mark.parametrize(("name", "key"), [("lfm", "'a:b'"), ("gemma", '<|"|>a:b<|"|>')])
def test_a_quoted_key_may_hold_a_colon_under_the_grammar(name, key):
    model = model_of(name, "")
    tools = [tool(strict=True, m={"type": "object", "required": ["k"]}, n={"const": 1})]
    bad, good = (model.turn("", "", ("note", {"m": {"a:b": 1, "k": 2}, "n": n})) for n in (2, 1))
    bad, good = (text if key in text else text.replace("a:b", key) for text in (bad, good))
    result = granted(
        model.parser.decoder, Wish(model.parser, model.parser.tokens_of(bad), good), {"tools": tools}
    )
    assert calls(result.reply) == [("note", {"m": {"a:b": 1, "k": 2}, "n": 1})]


def test_a_length_too_great_for_a_raw_strings_grammar_does_not_fail_the_request():
    model = model_of("lfm", "")
    tools = [tool(strict=True, text={"type": "string", "maxLength": 2000}, n={"const": 1})]
    bad, good = (model.turn("", "", ("note", {"text": "a", "n": n})) for n in (2, 1))
    result = granted(
        model.parser.decoder, Wish(model.parser, model.parser.tokens_of(bad), good), {"tools": tools}
    )
    assert (calls(result.reply), result.noted("schema_relaxed")) == (
        [("note", {"text": "a", "n": 1})],
        ["maxLength"],
    )


def turns(*results, arguments='{"n": 3, "text": "a"}'):
    history = [{"role": "user", "content": "Go."}]
    for at, result in enumerate(results):
        made = {"id": f"c{at}", "type": "function", "function": {"name": "note", "arguments": arguments}}
        history += [
            {"role": "assistant", "content": None, "tool_calls": [made]},
            {"role": "tool", "tool_call_id": f"c{at}", "content": result},
        ]
    return history


@pytest.mark.parametrize(
    ("history", "repeated"),
    [
        (turns("x", "x"), True),
        (turns("y", "x", "x"), True),
        (turns("x", "x", arguments={"n": 3, "text": "a"}), True),
        (turns("x"), False),
        (turns("x", "y"), False),
        (turns("x", "x", "y"), False),
        (turns("x", "x", arguments=json.dumps({"n": 4, "text": "a"})), False),
        ([*turns("x", "x"), {"role": "assistant", "content": "Done."}, *turns()], False),
    ],
)
def test_a_call_that_got_the_same_result_twice_running_is_marked(history, repeated):
    model, arguments = model_of("hermes", ""), {"text": "a", "n": 3}
    reply = model.read(model.turn("", "", ("note", arguments)), history, tools=[tool(text={}, n={})])
    assert (calls(reply), noted(reply)) == ([("note", arguments)], [("call_repeated", "")] * repeated)


@pytest.mark.parametrize(
    ("api", "path"),
    [(chat, "/v1/chat/completions"), (messages, "/v1/messages"), (responses, "/v1/responses")],
)
@pytest.mark.parametrize("second", ["open", "shut"])
def test_a_repeat_shows_in_the_history_of_each_api(api, path, second):
    [(field, before)], [after] = with_result(path, "open").items(), with_result(path, second).values()
    job = api.API.translate(ApiRequest({field: before + after[1:]}, "", "", {}, []))
    model = model_of("hermes", "")
    reply = model.read(model.turn("", "", ("look", {})), job.prompts[0], tools=[tool("look")])
    assert noted(reply) == [("call_repeated", "")] * (second == "open")
