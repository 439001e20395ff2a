"""Calls are written freely and checked. Only a faulty one is written again, under a grammar."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.decoder.rules.play import THINKING, Play, grammars, ramble
from tests.decoder.rules.wishes import OnThreads
from tests.postprocess.replies import calls, written
from weir_decoder.grammar.matcher import Matcher
from weir_formats.arguments.syntax import ToolCall
from weir_formats.dialects import DIALECTS
from weir_protocol.errors import WeirError

TEXT = {"type": "string"}
PARAMETERS = {
    "type": "object",
    "properties": {
        "path": TEXT,
        "text": TEXT,
        "mode": {"enum": ["add", "replace"]},
        "n": {"type": "integer"},
    },
    "required": ["path", "text"],
}
GOOD = {"n": 3, "text": 'Say "hi".', "path": "a.txt"}
LONG = ramble(60)
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def play_of(words, dialect="hermes", strict=False, parameters=PARAMETERS, **options):
    tools = [
        {"function": {"name": name, "parameters": parameters, "strict": strict}} for name in ("write", "wait")
    ]
    parser_config = {"dialect": dialect, **options.pop("parser_config", {})}
    return Play(words, level="safe", tools=tools, parser_config=parser_config, **options)


def call(arguments, name="write", dialect="hermes"):
    return written(dialect, name, arguments)


def hermes(arguments):
    return f'<tool_call>\n{{"name": "write", "arguments": {arguments}}}\n</tool_call>'


def ended(play, wanted, instead=None):
    """The model writes what it `wanted`. If it is overruled, it goes on towards `instead`."""
    play.want(wanted)
    if play.turn.ending is None and play.raw == wanted:
        play.stop()
    if play.turn.ending is None:
        assert instead is not None, f"overruled after {play.raw!r}"
        play.go_on(instead).stop()
    return play.reply


def noted(reply):
    return [(each.name, each.detail) for each in reply.interventions]


@pytest.fixture
def no_grammar(words, monkeypatch):
    def fail(*_):
        raise AssertionError("a grammar was used")

    monkeypatch.setattr(grammars(words), "compile", fail)
    monkeypatch.setattr(Matcher, "allowed", fail)


@every_dialect
@pytest.mark.usefixtures("no_grammar")
@pytest.mark.parametrize("options", [{}, {"strict": True}, {"tool_choice": "required"}])
def test_good_calls_need_no_grammar_whatever_their_keys_order(words, dialect, options):
    text = call(GOOD, dialect=dialect) + "\n" + call(GOOD | {"text": LONG}, "wait", dialect)
    reply = ended(play_of(words, dialect, **options), text)
    assert (calls(reply), noted(reply)) == ([("write", GOOD), ("wait", GOOD | {"text": LONG})], [])


@pytest.mark.usefixtures("no_grammar")
@pytest.mark.parametrize("options", [{}, {"strict": True}, {"tool_choice": "required"}])
@pytest.mark.parametrize(
    ("text", "value", "mends"),
    [
        (hermes(json.dumps(json.dumps({"path": "a", "text": '<a href="b">'}, indent=2))), '<a href="b">', []),
        (hermes(json.dumps('{"path": "a", "text": "two\nlines \\d"}')), "two\nlines \\d", ["near_json"]),
        (hermes("{'path': 'a', 'text': 'b',}"), "b", ["near_json"]),
        (hermes(r'{"path": "a", "text": "\d+\.\n\'"}'), "\\d+\\.\n'", ["near_json"]),
        (hermes('{"arguments": {"path": "a", "text": "b"}}'), "b", ["wrapper"]),
        ('{"name": "write", "arguments": {"path": "a", "text": "b"}}', "b", ["no_opener"]),
        ('<tool_call>{"name": "write", "arguments": {"path": "a", "text": "b"}', "b", ["brace"]),
    ],
)
def test_whatever_can_be_read_one_way_may_be_written(words, options, text, value, mends):
    reply = ended(play_of(words, **options), text)
    assert calls(reply) == [("write", {"path": "a", "text": value})]
    assert noted(reply) == [("call_mended", mend) for mend in mends]


@every_dialect
@pytest.mark.usefixtures("no_grammar")
@pytest.mark.parametrize(
    ("arguments", "keyword"),
    [
        ({"path": "a"}, "required"),
        (GOOD | {"mode": "x"}, "enum"),
        (GOOD | {"size": "x"}, "additionalProperties"),
    ],
)
def test_a_call_that_fails_a_loose_schema_is_delivered_as_written_and_marked(
    words, dialect, arguments, keyword
):
    reply = ended(play_of(words, dialect), call(arguments, dialect=dialect))
    assert (calls(reply), reply.finish_reason) == ([("write", arguments)], "tool_calls")
    assert noted(reply) == [("call_invalid", keyword)]


@every_dialect
@pytest.mark.parametrize("options", [{"strict": True}, {"tool_choice": {"function": {"name": "write"}}}])
@pytest.mark.parametrize(
    ("bad", "good"),
    [
        ({"text": LONG}, {"text": LONG, "path": "a"}),
        ({"mode": "append", "text": LONG, "path": "a"}, {"mode": "add", "text": LONG, "path": "a"}),
        ({"path": "a", "text": LONG, "size": 1}, {"path": "a", "text": LONG, "n": 1}),
    ],
)
def test_a_strict_or_named_call_that_fails_its_schema_is_written_again(words, dialect, options, bad, good):
    play = play_of(words, dialect, **options)
    reply = ended(play, call(bad, dialect=dialect), call(good, dialect=dialect))
    assert (calls(reply), noted(reply)) == ([("write", good)], [("overruled", "call_schema")])
    assert list(play.processor.call_outcomes()) == ["overruled"]


@every_dialect
@pytest.mark.parametrize("first", [[], [("wait", GOOD)]])
def test_an_unknown_tool_is_never_sent_and_only_its_name_is_constrained(words, dialect, first):
    def turn(name):
        return DIALECTS[dialect].calls.write(
            [ToolCall("", *each) for each in (*first, (name, {"path": "a"}))]
        )

    play = play_of(words, dialect)
    reply = ended(play, turn("write_file"), turn("write"))
    assert calls(reply) == [*first, ("write", {"path": "a"})]
    assert noted(reply) == [("overruled", "unknown_tool"), ("call_invalid", "required")]


def test_after_its_name_is_put_right_the_arguments_are_free_again(words):
    arguments = json.dumps(json.dumps(GOOD))
    reply = ended(play_of(words), hermes(arguments).replace("write", "save"), hermes(arguments))
    assert (calls(reply), noted(reply)) == ([("write", GOOD)], [("overruled", "unknown_tool")])


@pytest.mark.parametrize(
    "broken",
    [
        '<tool_call>\nwrite(path="a")\n</tool_call>',
        "<tool_call>\n" + LONG,
        "<tool_call>",
        *(f'<tool_call>\n{{"name": "write", {start}' + LONG for start in ("", '"', '"arguments":', '"a": "')),
        '<tool_call>\n{"' + LONG,
        hermes('{"n": three, "text": "b"}'),
        hermes("[3]"),
        hermes('"{\\"n\\": 3, "'),
        '<tool_call>\n{"name": "write", "arguments": {"n": 3, "text": "Say',
    ],
)
def test_text_that_is_no_call_is_written_again(words, broken):
    reply = ended(play_of(words), broken, hermes(json.dumps(GOOD)))
    assert (calls(reply), reply.content, noted(reply)) == (
        [("write", GOOD)],
        "",
        [("overruled", "call_syntax")],
    )


@pytest.mark.parametrize("before", ["", LONG])
def test_a_quote_that_lacks_its_backslash_does_not_end_the_string(words, before):
    arguments = {"path": "index.html", "text": before + '<a href="about.html">About</a>'}
    good = hermes(json.dumps(arguments))
    play = play_of(words).want(good.replace('\\"', '"'))
    play.obey()
    assert play.raw.endswith('<a href=\\"')
    assert calls(play.write(good.removeprefix(play.raw)).stop().reply) == [("write", arguments)]


def test_a_slip_that_was_already_sent_does_not_keep_a_call_from_being_written_again(words):
    start = '<tool_call>{"name": "write", "arguments": {"text": "a raw\nnewline' + LONG
    reply = ended(
        play_of(words, strict=True), start + '"}}</tool_call>', start + '", "path": "a"}}</tool_call>'
    )
    assert calls(reply) == [("write", {"text": "a raw\nnewline" + LONG, "path": "a"})]


@pytest.mark.parametrize("start", ['{"name": "write", ', '{"name": "write", "arguments":', '{"'])
def test_junk_in_a_call_is_stopped_before_it_runs_to_the_limit(words, start):
    assert play_of(words).want("<tool_call>\n" + start).overrules(ramble(100))


@pytest.mark.parametrize("key", ["mode", "n", "size"])
def test_a_strict_string_that_can_no_longer_fit_is_stopped_before_it_ends(words, key):
    start = f'<tool_call>{{"name": "write", "arguments": {{"{key}": "'
    assert play_of(words, strict=True).want(start).overrules(LONG)


def test_a_call_with_no_name_is_written_again_before_the_limit_cuts_it(words):
    assert play_of(words, max_tokens=20).want('<tool_call>{"').overrules(LONG)


def test_much_white_space_before_the_name_does_not_keep_a_call_from_being_written_again(words):
    start = "<tool_call>{" + " " * 100 + '"name": "write", "arguments": {"path": "a"'
    reply = ended(
        play_of(words, strict=True), start + "}}</tool_call>", start + ', "text": "b"}}</tool_call>'
    )
    assert calls(reply) == [("write", {"path": "a", "text": "b"})]


def test_a_strict_call_takes_each_key_once(words):
    good = hermes('{"path": "a", "text": "b"}')
    reply = ended(play_of(words, strict=True), good.replace('"text"', '"path": "c", "text"'), good)
    assert calls(reply) == [("write", {"path": "a", "text": "b"})]


def test_a_strict_call_with_no_opener_that_does_not_fit_is_written_again_and_is_no_answer(words):
    reply = ended(play_of(words, strict=True), '{"name": "write", "arguments": {"n": 3}}', call(GOOD))
    assert (calls(reply), reply.content, noted(reply)) == (
        [("write", GOOD)],
        "",
        [("overruled", "call_schema")],
    )


def test_what_no_grammar_can_enforce_is_reported(words):
    unique = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    reply = ended(play_of(words, strict=True, parameters=unique), call({"a": [1, 1]}))
    assert calls(reply) == [("write", {"a": [1, 1]})]
    assert noted(reply) == [("schema_relaxed", "uniqueItems"), ("call_invalid", "uniqueItems")]


@every_dialect
@pytest.mark.parametrize("strict", [False, True])
def test_a_long_string_streams(words, dialect, strict):
    text = call({"path": "a", "text": LONG}, dialect=dialect)
    play = play_of(words, dialect, strict).write(text[: text.index(LONG) + len(LONG)])
    assert ramble(50) in play.reply.calls[0].arguments


def test_most_tokens_of_a_long_call_are_seen_by_no_rule(words):
    play = play_of(words, strict=True).write('<tool_call>{"name": "write", "arguments": {"text": "')
    skimmed = [play.turn.skim(token) or bool(play.take(token) < 0) for token in words.encode(ramble(400))]
    assert sum(skimmed) >= 350


@pytest.mark.parametrize("thinking", ["", "<think>Hm.</think>\n\n"])
@pytest.mark.parametrize("wanted", ["I cannot do that.", "", "<html>", "\n" * 80])
def test_a_required_call_replaces_prose_or_an_empty_answer(words, thinking, wanted):
    play = play_of(words, tool_choice="required").want(thinking + wanted)
    if play.raw == thinking + wanted:
        play.stop()
    assert not play.may("I")
    reply = play.write(call(GOOD).removeprefix(play.raw.removeprefix(thinking.strip()).lstrip())).stop().reply
    assert (calls(reply), reply.content, noted(reply)) == (
        [("write", GOOD)],
        "",
        [("overruled", "call_required")],
    )


def test_a_call_that_closes_thinking_is_checked(words):
    play = play_of(words, "glm47", parser_config=THINKING)
    reply = ended(play, "Hm." + call(GOOD, "shell", "glm47"), "Hm." + call(GOOD, dialect="glm47"))
    assert (reply.reasoning, calls(reply)) == ("Hm.", [("write", GOOD)])


def test_the_dump_keeps_what_the_model_wanted(words):
    play, wanted = play_of(words, strict=True), hermes('{"mode": "append", "path": "a", "text": "b"}')
    play.turn.discarded = discarded = []
    play.want(wanted)
    [run] = discarded
    assert wanted.startswith(play.raw + run.data.decode())
    assert (run.token, run.data[:6]) == (len(play.turn.tokens), b"append")


def test_a_strict_schema_that_only_compiling_shows_to_be_faulty_fails_when_it_is_needed(words):
    faulty = {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 2, "maximum": 1}},
        "required": ["n"],
    }
    assert ended(play_of(words, strict=True, parameters=faulty), "No call.").content == "No call."
    with pytest.raises(WeirError, match="Unsatisfiable") as failure:
        play_of(words, strict=True, parameters=faulty).want(call({"n": 1}))
    assert failure.value.param == "tools[0].function.parameters"


def test_the_turn_waits_while_another_thread_compiles(words):
    go, woken = Event(), Event()
    with ThreadPoolExecutor(1) as workers:
        workers.submit(go.wait, 20)
        play = play_of(words, workers=OnThreads(workers))
        play.turn.on_ready = woken.set
        play.want(call(GOOD, "shell"))
        assert (play.turn.waiting, play.turn.ready, play.deltas) == (True, False, [])
        go.set()
        assert woken.wait(20)
    kept = play.turn.resume()
    assert (kept, play.raw) == (
        len(play.turn.tokens),
        call(GOOD).partition("write")[0],
    )
