import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.postprocess.replies import TOOLS, calls, reply, shown, stream, written
from weir_formats.dialects import DIALECTS
from weir_protocol.deltas import join


@pytest.mark.parametrize(
    ("dialect", "markup"),
    [
        ("hermes", "</tool_call></tool_response>"),
        ("qwen3_xml", "<parameter=a>1</parameter></function>"),
        ("qwen3_xml", "<function=f><parameter=a>1</parameter></function>"),
        ("glm47", "<arg_key>a</arg_key><arg_value>1</arg_value></arg_value>"),
        ("minimax", '<parameter name="a">1</parameter></invoke>'),
        ("dsml", '<｜DSML｜parameter name="a" string="true">1</｜DSML｜parameter>'),
    ],
)
def test_markup_outside_a_call_is_hidden_unless_quoted(dialect, markup):
    assert reply(f"Up,{markup} down", dialect, tools=TOOLS).content == "Up, down"
    assert reply(f"`{markup}`", dialect, tools=TOOLS).content == f"`{markup}`"


@pytest.mark.parametrize(
    ("dialect", "xml"),
    [
        ("qwen3_xml", '<function><parameter name="a">1</parameter></function>'),
        ("minimax", '<invoke id="7"><parameter>1</parameter></invoke>'),
    ],
)
def test_the_closer_of_an_ordinary_element_is_no_stray(dialect, xml):
    assert reply(f"{xml}</parameter>", dialect, tools=TOOLS).content == xml


def test_another_dialects_markup_is_text():
    assert reply("<arg_key>a</arg_key>", "qwen3_xml").content == "<arg_key>a</arg_key>"


def test_a_tag_that_never_closes_does_not_hide_a_call():
    assert calls(reply("<parameter=a>" + written("qwen3_xml"), "qwen3_xml", tools=TOOLS)) == [("note", {})]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_a_call_that_the_client_cannot_run_is_hidden(dialect, options):
    got = reply("Well.\n" + written(dialect, arguments={"n": 1}), dialect, **options)
    assert (got.content, got.calls, got.finish_reason) == ("Well.", [], "stop")


@pytest.mark.parametrize("opener", ["<parameter=a>", "<tool_call><function=f><parameter=a>"])
@pytest.mark.parametrize(("hidden", "guard"), [(256, None), (257, "suppress_streak")])
def test_more_than_256_hidden_tokens_end_the_turn(opener, hidden, guard):
    got = join(stream(["Up", opener, *["x"] * (hidden - 1)], "qwen3_xml", tools=TOOLS, tool_choice="none"))
    assert (got.content, got.guard) == ("Up", guard)


def test_visible_text_restarts_the_count_of_hidden_tokens():
    assert join(stream((["</function>"] * 200 + ["x"]) * 2, "qwen3_xml", tools=TOOLS)).content == "xx"


@pytest.mark.parametrize(
    "output",
    [
        "assistant\nYes.",
        "\nassistant\r\n\r\nYes.",
        "<think></think>\nassistant\nYes.",
        "assistant\n<think></think>Yes.",
    ],
)
def test_an_echoed_header_is_dropped(output):
    assert reply(output).content == "Yes."


@pytest.mark.parametrize(
    "text", ["assistant", "assistant\n", "assistants\nsign", "Roles:\nassistant\nuser\n"]
)
def test_role_words_that_are_no_header_stay(text):
    assert reply(text).content == text


def test_the_header_can_be_kept():
    assert reply("assistant\nYes.", settings={"drop_echoed_header": False}).content == "assistant\nYes."


def test_a_setting_drops_role_words_alone_on_a_line_outside_code():
    got = reply("A user\nuser\ntool\n```\nuser\n```", settings={"drop_role_lines": True})
    assert got.content == "A user\n```\nuser\n```"


@pytest.mark.parametrize("text", [" and more", "\n\nassistant\nmore"])
def test_a_continued_message_keeps_its_start(text):
    assert reply(text, continue_final_message=True).content == text
    assert reply(" more", thinks=True, continue_final_message=True).reasoning == " more"


def test_a_json_answer_arrives_untouched():
    answer = (
        '{"a": "\\"<think>`</think><tool_call>\\\\", "b": "'
        + "The bell rings out again. " * 9
        + '<tool_response>"}'
    )
    got = reply(f"<think>Hm.</think>\n{answer}", parser_config={"json_answer": True}, tools=TOOLS)
    assert (got.reasoning, got.content, got.finish_reason) == ("Hm.", answer, "stop")


def test_a_call_may_stand_in_for_a_json_answer():
    assert calls(reply(written("hermes"), parser_config={"json_answer": True}, tools=TOOLS)) == [("note", {})]


@pytest.mark.parametrize(
    ("output", "stop", "content", "matched"),
    [
        ("one END two", ["two", "END"], "one ", "END"),
        ("aaab", ["aab"], "a", "aab"),
        ("abcd", ["abcd", "bc"], "", "abcd"),
        ("abcx", ["abcd", "bc"], "a", "bc"),
        ("abc", ["abcd", "bc"], "a", "bc"),
        ("abc<think>d", ["abcd", "bc"], "a", "bc"),
        ("abcdx", ["abcde", "bcd", "c"], "a", "bcd"),
        ("abc", ["abc", "ab"], "", "ab"),
        ("abc", ["bc", "abc"], "", "abc"),
        ("one EN", ["END"], "one EN", None),
        ("晴れ。雨", ["。"], "晴れ", "。"),
        ("a <to", ["<to"], "a ", "<to"),
        ("```\nEND\n```", ["END"], "```\n", "END"),
        ("<think>END\n</think>\n\none\ntwo", ["END", "\n"], "one", "\n"),
    ],
)
def test_the_first_stop_string_to_start_cuts_the_content(output, stop, content, matched):
    got = reply(output, stop=stop)
    assert (got.content, got.stop_reason, got.finish_reason) == (content, matched, "stop")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("abc", max_size=12), st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=4))
def test_stop_strings_cut_where_a_search_of_the_whole_text_would(text, stop):
    matches = [(text.find(one), one) for one in stop if one in text]
    start, matched = min(matches, default=(len(text), None))
    got = reply(text, stop=stop)
    assert (got.content, got.stop_reason) == (text[:start], matched)


def test_a_stop_string_cuts_no_call_but_drops_later_ones():
    call = written("hermes", arguments={"text": "END"})
    got = reply(f"{call}END{call}", tools=TOOLS, stop=["END"])
    assert (len(got.calls), got.finish_reason, got.stop_reason) == (1, "tool_calls", "END")


def test_a_stop_string_can_be_included():
    assert reply("one END two", stop=["END"], include_stop_str_in_output=True).content == "one END"


@pytest.mark.parametrize(("min_tokens", "content"), [(1, "a"), (2, "a;b")])
def test_min_tokens_holds_stop_strings(min_tokens, content):
    assert join(stream(["a", ";", "b", ";", "c"], stop=[";"], min_tokens=min_tokens)).content == content


def test_only_the_start_of_a_stop_string_waits():
    assert shown(["xEN", "E", "x"], stop=["END"]) == ["x", "EN", "Ex"]


LINE = "The bell rings again\n"
SENTENCE = "The bell rings over the bay. "
VERSE = "The bell rings over the bay. A gull sits on the quay. No boat comes home today. "


@pytest.mark.parametrize(
    ("text", "guard"),
    [
        ("Extraordinarilyy\n" * 3, None),
        ("Extraordinarilyy\n" * 4, "line_loop"),
        ("Extraordinarily\n" * 9, None),
        (f"{LINE}\n" * 4, "line_loop"),
        (f"- {LINE}" * 3, None),
        (f"- {LINE}" * 4, "line_loop"),
        (f"Note: {LINE}" * 4, "line_loop"),
        ("".join(f"* Ring the bell at the {place}.\n" for place in ["bay", "quay", "mill"] * 2), None),
        (SENTENCE * 3, None),
        (SENTENCE * 4, "semantic_loop"),
        (SENTENCE * 3 + "The bell rings over the sea. " + SENTENCE, None),
        (SENTENCE * 3 + "Over the bay the bell rings. ", None),
        (SENTENCE * 3 + "Bell rings over the bay! ", "semantic_loop"),
        ("鐘が湾に響いている。" * 4, "semantic_loop"),
        (VERSE * 2, None),
        (VERSE * 3, "semantic_loop"),
    ],
)
def test_prose_that_goes_in_circles_is_cut(text, guard):
    got = reply(text + "More")
    assert (got.guard, got.finish_reason) == (guard, "length" if guard else "stop")
    assert got.content.endswith("More") is (guard is None)


@pytest.mark.parametrize(
    "text",
    [
        f"```\n{LINE * 9}```",
        f"    {LINE}" * 9,
        "- not started\n" * 9,
        "".join(f"- Day {day}: {LINE}" for day in range(9)),
        "| the bell rings | over the bay |\n" * 9,
        "north,south,east,west\n" * 9,
        "0 0 0 0 0 0 0 0 0 0\n" * 9,
        "[warning] the disk is nearly full\n" * 9,
        "".join(f"Step {number}. {SENTENCE}" for number in range(9)),
    ],
)
def test_code_tables_lists_and_data_may_repeat(text):
    got = reply(text)
    assert (got.content, got.guard) == (text, None)


@pytest.mark.parametrize(
    "options",
    [
        {"guards": False},
        {"ignore_eos": True},
        {"raw": True},
        {"settings": {"line_loop_count": 0, "semantic_loop_sentences": 0}},
    ],
)
def test_the_loop_guards_can_be_turned_off(options):
    assert reply(LINE * 9, **options).content == LINE * 9


def test_the_same_words_before_each_call_are_no_loop():
    assert reply((LINE + written("hermes")) * 6, tools=TOOLS).guard is None
