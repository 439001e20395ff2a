import pytest

from tests.decoder.rules.play import THINKING, Play, ramble, replay
from tests.postprocess.replies import TOOLS, calls, written
from weir_formats.dialects import DIALECTS

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def call(n, dialect="hermes"):
    return written(dialect, arguments={"n": n}) + "\n"


def numbers(reply):
    return [arguments["n"] for _, arguments in calls(reply)]


def test_a_made_up_tool_result_ends_the_turn_unseen(words):
    reply = replay(words, call(1) + "<tool_response>ok", tools=TOOLS)
    assert (reply.content, numbers(reply), reply.guard) == ("", [1], "tool_response")


def test_a_tool_result_marker_in_code_or_in_an_argument_is_text(words):
    text = "See `<tool_response>`.\n" + written("hermes", arguments={"text": "<tool_response>"})
    reply = replay(words, text, tools=TOOLS)
    assert (calls(reply), reply.guard) == ([("note", {"text": "<tool_response>"})], None)


@pytest.mark.parametrize("dialect", ["hermes", "glm47"])
def test_a_call_written_in_thinking_is_not_masked_and_is_delivered(single, dialect):
    play = Play(single, tools=TOOLS, level="safe", parser_config=THINKING | {"dialect": dialect})
    reply = play.write("Hm.\n" + call(1, dialect)).stop().reply
    assert (reply.reasoning.strip(), numbers(reply), reply.finish_reason) == ("Hm.", [1], "tool_calls")


@every_dialect
def test_seven_copies_of_a_call_pass_and_the_eighth_drops_them_all(words, dialect):
    passed, cut = (
        replay(words, call(1, dialect) * count, tools=TOOLS, parser_config={"dialect": dialect})
        for count in (8, 9)
    )
    assert (numbers(passed), passed.guard) == ([1] * 8, None)
    assert (numbers(cut), cut.content, cut.finish_reason, cut.guard) == (
        [1],
        "",
        "tool_calls",
        "tool_reopen_cap",
    )


def test_a_new_call_restarts_the_count_and_releases_the_copies(words):
    order = [1] * 7 + [2] * 7 + [12, *range(20)]
    assert numbers(replay(words, "".join(map(call, order)), tools=TOOLS)) == order


def test_calls_that_take_turns_are_a_runaway_too(words):
    reply = replay(words, (call(1) + "Again.\n" + call(2)) * 9, tools=TOOLS)
    assert (numbers(reply), reply.content.strip(), reply.guard) == ([1, 2], "Again.", "tool_reopen_cap")


@pytest.mark.parametrize(
    ("dialect", "opener", "one"),
    [
        ("hermes", "<tool_call>[", '{"name": "note", "arguments": {"n": 1}},'),
        ("minimax", "<minimax:tool_call>", '<invoke name="note"><parameter name="n">1</parameter></invoke>'),
    ],
)
def test_copies_inside_one_block_count(words, dialect, opener, one):
    reply = replay(words, opener + one * 12, tools=TOOLS, parser_config={"dialect": dialect})
    assert (numbers(reply), reply.content, reply.guard) == ([1], "", "tool_reopen_cap")


def test_a_second_call_streams_from_where_it_differs(words):
    play = Play(words, tools=TOOLS).write(written("hermes", arguments={"text": "red hen"}))
    play.write('\n<tool_call>\n{"name": "note", "arguments": {"text": "red')
    assert len(play.reply.calls) == 1
    assert "red fox" in play.write(" fox" + ramble(8)).reply.calls[1].arguments


def test_a_withheld_copy_does_not_hold_up_a_long_answer(words):
    play = Play(words, tools=TOOLS).write(call(1) * 2 + ramble(70))
    assert (numbers(play.reply), play.shown.split()) == ([1, 1], ramble(70).split())


@every_dialect
def test_the_first_call_ends_the_turn_without_parallel_calls(words, dialect):
    text = call(1, dialect) + call(2, dialect) + "More."
    reply = replay(words, text, tools=TOOLS, parallel_tool_calls=False, parser_config={"dialect": dialect})
    assert (numbers(reply), reply.content, reply.finish_reason) == ([1], "", "tool_calls")


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_a_call_that_cannot_be_run_ends_the_turn_unseen(words, options):
    reply = replay(words, "Wait.\n" + call(1) + "More.", **options)
    assert (reply.content, reply.calls, reply.finish_reason) == ("Wait.", [], "stop")


@pytest.mark.parametrize(
    ("length", "options", "guard"),
    [(3071, {}, None), (3072, {}, "inter_tool_prose"), (3072, {"guards": False}, None)],
)
def test_3072_tokens_of_prose_after_a_call_end_the_turn(single, length, options, guard):
    reply = replay(single, call(1).strip() + ramble(length), tools=TOOLS, **options)
    assert (numbers(reply), reply.guard) == ([1], guard)


def test_prose_counts_only_since_the_last_call(words):
    text = ramble(60) + call(1) + ramble(40) + call(2) + ramble(40)
    assert replay(words, text, tools=TOOLS, settings={"inter_tool_prose": 50}).guard is None


@pytest.mark.parametrize(("dialect", "body"), [("hermes", '{"n": 1}'), ("glm47", " your call here ")])
def test_a_block_with_no_name_is_text_and_not_the_last_call(words, dialect, body):
    text = f"Write <tool_call>{body}</tool_call> like so."
    assert replay(words, text, parser_config={"dialect": dialect}).content == text
    options = {"parser_config": {"dialect": dialect}, "tools": TOOLS, "parallel_tool_calls": False}
    reply = replay(words, text + call(1, dialect) + call(2, dialect), **options)
    assert (reply.content, calls(reply)) == (text, [("note", {"n": 1})])


def test_a_made_up_tool_result_is_caught_even_if_the_turn_ends_right_after_its_marker(words):
    reply = replay(words, call(1) + "<tool_response>", tools=TOOLS)
    assert (numbers(reply), reply.guard) == ([1], "tool_response")
