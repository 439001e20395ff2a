"""Exact cycles: `safe` leaves all but the longest alone outside thinking, and `eager` rolls them back."""

import json

import jsonschema
import pytest

from tests.decoder.rules.play import NO_TEXT_GUARDS, THINKING, Play, ramble, replay
from tests.postprocess.replies import TOOLS, calls, written
from weir_decoder.rules.cycles import MOST_WITHHELD
from weir_protocol.errors import WeirError
from weir_protocol.options import read_options
from weir_protocol.settings import read_settings

SAFE = {"level": "safe"}
# Of `eager`'s guards, only those against long cycles.
ONLY_CYCLES = {
    **NO_TEXT_GUARDS,
    "loop_max_period": 0,
    "fuzzy_max_window": 0,
    "loop_sentence_reach": 0,
    "tool_reopen_cap": 999,
}
EAGER = {"settings": ONLY_CYCLES}
SHORT = {"level": "safe", "settings": {"cycle_span": 300}}
PROSE = ramble(9, ".")
DATA = "0, 0, 1,\n"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string"}, "b": {"const": 1}},
    "required": ["a", "b"],
}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}


def repeated(words, period, tokens):
    return period * (tokens // len(words.encode(period)))


def done(reply):
    return [(each.name, each.detail) for each in reply.interventions]


ZEROS = (",".join("0" * 40) + "\n") * 40
INSERT = "INSERT INTO visits (page, seen) VALUES ('home', now());\n"


@pytest.mark.parametrize(
    "text", [ZEROS, ("1," + "0," * 38 + "1\n") * 30, INSERT * 150], ids=["matrix", "tile map", "inserts"]
)
def test_honest_repeats_stream_untouched_in_an_answer_an_argument_and_json(single, text):
    play = Play(single, **SAFE).write(text)
    assert (play.turn.released, play.stop().reply.content) == (len(single.encode(text)), text)
    reply = replay(single, written("hermes", arguments={"text": text}), tools=TOOLS, **SAFE)
    assert (calls(reply), reply.interventions) == ([("note", {"text": text})], [])
    answer = json.dumps({"a": text, "b": 1})
    assert replay(single, answer, **SAFE, **JSON).content == answer


@pytest.mark.parametrize("numbers", [[1] * 150, range(512)], ids=["equal", "different"])
def test_many_calls_are_all_delivered(single, numbers):
    text = "\n".join(written("hermes", arguments={"n": n}) for n in numbers)
    reply = replay(single, text, tools=TOOLS, room=99999, **SAFE)
    assert ([each["n"] for _, each in calls(reply)], reply.interventions) == (list(numbers), [])


@pytest.mark.parametrize(("lead", "period"), [(0, 1), (1000, 10), (77, 2730)])
def test_a_cycle_ends_the_turn_at_its_8192nd_token_and_all_of_it_is_sent(single, lead, period):
    words = ramble(lead + period).split()
    written_words = words[:lead] + words[lead:] * (9000 // period + 1)
    reply = replay(single, " " + " ".join(written_words), room=99999, **SAFE)
    assert reply.content.split() == written_words[: lead + 8192]
    assert (reply.finish_reason, done(reply)) == ("length", [("guard_stop", "content_loop")])


def test_a_change_in_a_cycle_starts_the_count_again(single):
    assert replay(single, (" no" * 299 + " yes") * 4, **SHORT).guard is None


def test_a_json_answer_that_a_cycle_ends_is_closed(words):
    reply = replay(words, '{"a": "' + PROSE * 40, **SHORT, **JSON)
    jsonschema.validate(json.loads(reply.content), SCHEMA)
    assert done(reply) == [("json_closed", "content_loop"), ("guard_stop", "content_loop")]


def test_a_cycle_of_whole_calls_is_counted_in_tokens(single):
    reply = replay(single, (written("hermes") + "\n") * 40, tools=TOOLS, **SHORT)
    assert (reply.usage.completion_tokens, reply.guard) == (300, "content_loop")


@pytest.mark.parametrize(("period", "limit"), [(PROSE, 1536), (DATA, 2048)])
def test_at_eager_a_cycle_passes_below_its_limit_and_is_cut_above_it(words, period, limit):
    text = "Here:" + repeated(words, period, limit - 1)
    passed = replay(words, text, **EAGER)
    assert (passed.content, passed.interventions) == (text, [])
    cut = replay(words, "Here:" + repeated(words, period, limit + 40), **EAGER)
    assert (cut.finish_reason, done(cut)) == ("length", [("guard_stop", "content_loop")])


@pytest.mark.parametrize(
    ("period", "copies", "guard"), [(1024, 2, None), (1024, 4, "content_loop"), (1025, 4, None)]
)
def test_at_eager_a_long_period_needs_three_copies(single, period, copies, guard):
    assert replay(single, ramble(period) * copies, **EAGER).guard == guard


def test_at_eager_a_script_that_takes_more_tokens_may_repeat_as_much_text(several):
    text = "ขอบคุณ " * 130
    assert len(several.encode(text)) > 1536
    assert (replay(several, text, **EAGER).content, replay(several, text * 3, **EAGER).guard) == (
        text,
        "content_loop",
    )


def test_a_list_that_counts_is_never_a_loop(words):
    text = "".join(f"Day {day}: Take one tablet with food.\n" for day in range(1, 366))
    assert replay(words, text, **SAFE).content == text


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ("So", {}),
        ('<tool_call>\n{"name": "note", "arguments": {"text": "', {"tools": TOOLS}),
        ('{"a": "', JSON),
    ],
)
def test_at_eager_a_loop_is_rolled_back_wherever_it_is_and_little_is_withheld(words, start, options):
    play, most = Play(words, **EAGER, **options).write(start), 0
    written_tokens = play.turn.tokens + words.encode(PROSE * 199)
    for token in words.encode(PROSE * 199):
        play.take(token)
        most = max(most, len(play.turn.tokens) - play.turn.released)
        if play.turn.rolled_back:
            break
    assert MOST_WITHHELD - 32 < most <= MOST_WITHHELD
    place = len(play.turn.tokens)
    assert not play.turn.mask().allows(written_tokens[place])
    reply = (
        play.write(" Enough" + {"S": ".", "<": '"}}\n</tool_call>', "{": '", "b": 1}'}[start[0]]).stop().reply
    )
    assert "Enough" in (reply.content or calls(reply)[0][1]["text"])
    assert [(each.name, each.token) for each in reply.interventions] == [
        ("rollback", place),
        ("overruled", place),
    ]


def test_at_eager_a_json_answer_that_ends_in_a_loop_still_fits_its_schema(words):
    reply = replay(words, '{"a": "' + PROSE * 199, "length", **EAGER, **JSON)
    jsonschema.validate(json.loads(reply.content), SCHEMA)
    assert done(reply) == [("json_closed", "content_loop"), ("guard_stop", "content_loop")]


def test_a_loop_in_thinking_closes_it(words):
    only_exact = {"stale_thinking_bytes": 99999}
    play = Play(words, parser_config=THINKING, settings=only_exact, **SAFE).write(PROSE * 152)
    assert play.turn.mask().forced is None
    reply = play.write(PROSE * 9).obey().write("Yes.").stop().reply
    assert (reply.content, done(reply)) == (
        "Yes.",
        [("thinking_closed", "think_loop"), ("overruled", "thinking_closed")],
    )


@pytest.mark.parametrize("options", [SHORT, EAGER])
def test_a_cycle_through_thinking_and_answer_ends(words, options):
    assert replay(words, f"<think>Hm.</think>{PROSE}\n" * 300, **options).guard == "content_loop"


def call(n):
    return written("hermes", arguments={"n": n, "text": ramble(100)}) + "\n"


@pytest.mark.parametrize(
    ("order", "made", "guard"),
    [
        ([1] * 31 + [2], 32, None),
        ([1] * 40, 31, "tool_reopen_cap"),
        ([7] + [1, 2] * 20, 32, "tool_reopen_cap"),
        ([bin(n).count("1") % 2 for n in range(60)], 60, None),
    ],
)
def test_at_eager_32_calls_in_an_exact_cycle_are_a_loop(single, order, made, guard):
    reply = replay(single, "".join(map(call, order)), tools=TOOLS, room=99999, **EAGER)
    assert ([each["n"] for _, each in calls(reply)], reply.content, reply.guard) == (order[:made], "", guard)


@pytest.mark.parametrize(
    ("level", "asked", "guard"),
    [
        ("safe", True, None),
        ("safe", "eager", "content_loop"),
        ("eager", True, "content_loop"),
        ("eager", "true", "content_loop"),
        ("eager", "safe", None),
        ("eager", "false", None),
        ("false", "eager", "content_loop"),
    ],
)
def test_a_request_takes_the_servers_level_or_its_own(single, level, asked, guard):
    assert replay(single, PROSE * 20, level=level, guards=asked).guard == guard


def test_a_requests_own_pattern_acts_at_safe(single):
    own = {"repetition_detection": {"max_pattern_size": 20, "min_count": 3}}
    assert replay(single, PROSE * 20, **SAFE, **own).guard == "content_loop"


@pytest.mark.parametrize(
    ("guard", "text", "options"),
    [
        ("content_loop", PROSE * 40, SHORT),
        ("tool_response", "So.<tool_response>x", SAFE),
        ("think_skip", "So." + "</think>" * 60, SAFE),
        ("tool_reopen_cap", written("hermes") * 40, {"tools": TOOLS}),
        (
            "tool_call_cap",
            "".join(written("hermes", arguments={"n": n}) for n in range(3)),
            {"tools": TOOLS, "settings": {"tool_call_cap": 2}},
        ),
        ("in_think_tool_leak", "<think>Hm.<tool_call>x</think>So.", {"tools": TOOLS}),
        ("line_loop", "Extraordinarilyy\n" * 4, {}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_one_guard_can_be_switched_off(single, guard, text, options):
    assert replay(single, text, **options).guard == guard
    settings = options.get("settings", {}) | {"disabled_guards": f"think_loop, {guard}"}
    assert replay(single, text, **options | {"settings": settings}).guard is None


@pytest.mark.parametrize("values", [{"loop_copies": "4"}, {"line_loop_count": 0}, {"tool_reopen_cap": 99}])
def test_changing_a_setting_of_eager_does_not_change_the_level(values):
    assert read_settings(values).rules.guards == "safe"


def test_a_misspelt_level_or_guard_is_refused_with_the_choices():
    with pytest.raises(WeirError, match=r'guards: must be "safe", "eager"'):
        read_options({"guards": "save"})
    with pytest.raises(WeirError, match=r"'line' is not one of .*line_loop"):
        read_settings({"disabled_guards": "line"})


@pytest.mark.parametrize("start", range(8))
def test_at_eager_the_code_above_a_closing_fence_is_still_code(words, start):
    text = (
        f"So{ramble(start)}:\n\n```\n"
        + "".join(f"DROP TABLE IF EXISTS backup_{n};\n" for n in range(14))
        + "```\nDone."
    )
    assert replay(words, text).content == text
