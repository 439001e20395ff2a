import pytest

from tests.postprocess.replies import TOOLS, calls, reply, shown, written


@pytest.mark.parametrize(
    ("output", "reasoning", "content"),
    [
        ("\n<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("<think>\n\n</think>\n\nYes.\n", "", "Yes.\n"),
        ("<think>Hm.</think>\n\n    indented", "Hm.", "    indented"),
        ("<think>One</think>Up. <think>two</think> Down", "One two", "Up. Down"),
        ("<think>Hm.</think>Up<think></think>\ndown", "Hm.", "Up\ndown"),
        ("Up,</think> down", "", "Up, down"),
        ("</think>\n\nYes.", "", "Yes."),
        ("<think>```\nx</think>Yes.", "```\nx", "Yes."),
        ("Close with `</think>`.", "", "Close with `</think>`."),
        ("<think>Not done </thi", "Not done </thi", ""),
    ],
)
def test_reasoning_and_answer_are_told_apart(output, reasoning, content):
    got = reply(output)
    assert (got.reasoning, got.content, got.finish_reason) == (reasoning, content, "stop")


def test_with_thinking_off_reasoning_is_counted_but_not_shown():
    got = reply("<think>Hm.</think>Yes.", parser_config={"thinking": False})
    assert (got.reasoning, got.content) == ("", "Yes.")


def test_with_steering_off_only_the_opening_thought_is_split_off():
    got = reply("<think>Hm.</think>a</think>b<think>c", parser_config={"steering": False})
    assert (got.reasoning, got.content) == ("Hm.", "a</think>b<think>c")


@pytest.mark.parametrize(
    ("thought", "cleaned"),
    [
        ("<think>\nGo on.", "Go on."),
        ("assistant\nGo on.", "Go on."),
        ("One.\nuser\r\ntool\nTwo.\nuser", "One.\nTwo."),
        ("One,useruser.two", "One,.two"),
        ("tooltooltool Go.", "Go."),
        ("one</function>two</parameter>.", "one two."),
        ("one<parameter=key>two", "one two"),
        ("the<function= tag", "the tag"),
    ],
)
def test_echoes_and_markup_leave_the_reasoning(thought, cleaned):
    assert (
        reply(f"{thought}</think>", "qwen3_xml", thinks=True, tools=TOOLS, level="safe").reasoning == cleaned
    )


@pytest.mark.parametrize(
    "thought",
    [
        "The user has a tool",
        "users\ntooltip",
        "superuseruser useruserx",
        "```\nuser\n```",
        "`useruser <think>`",
    ],
)
def test_ordinary_reasoning_is_untouched(thought):
    assert reply(f"{thought}</think>", thinks=True).reasoning == thought


def test_a_role_word_that_a_length_stop_leaves_alone_on_its_line_stays():
    assert reply("One.\nuser", thinks=True, end="max_tokens").reasoning == "One.\nuser"


def test_cleaning_can_be_turned_off():
    assert reply("user\nHm.", thinks=True, settings={"clean_reasoning": False}).reasoning == "user\nHm."


def test_reasoning_waits_only_on_what_may_be_a_role_word():
    assert shown(["Ask", " the", " user", " now"], thinks=True) == ["Ask", " the", "", " user now"]


@pytest.mark.parametrize(
    ("dialect", "opener"),
    [
        ("hermes", "<tool_call>"),
        ("qwen3_xml", "<parameter="),
        ("minimax", '<invoke name="'),
        ("dsml", "<｜DSML｜function_calls>"),
    ],
)
def test_an_opener_in_reasoning_ends_the_turn(dialect, opener):
    got = reply(f"Hm.{opener}x</think>Yes.", dialect, thinks=True, tools=TOOLS)
    assert (got.reasoning, got.content) == ("Hm.", "")
    assert (got.finish_reason, got.guard) == ("length", "in_think_tool_leak")


@pytest.mark.parametrize(
    ("thought", "options"),
    [
        ("`<tool_call>`", {"tools": TOOLS}),
        ("<tool_call>", {}),
        ("<tool_call>", {"tools": TOOLS, "tool_choice": "none"}),
    ],
)
def test_an_opener_that_is_quoted_or_could_call_nothing_is_no_leak(thought, options):
    assert reply(f"{thought}</think>Yes.", thinks=True, **options).content == "Yes."


@pytest.mark.parametrize(("openers", "guard"), [(2, None), (3, "in_think_tool_leak")])
def test_the_leak_threshold_counts_openers(openers, guard):
    got = reply("a<tool_call>" * openers, thinks=True, tools=TOOLS, settings={"think_leak_openers": 3})
    assert got.guard == guard


@pytest.mark.parametrize("dialect", ["hermes", "qwen3_xml", "minimax", "dsml"])
@pytest.mark.parametrize(
    ("after", "end", "made"),
    [
        ("", "eos", 2),
        ("\n</think>\n", "eos", 2),
        (" No.", "eos", 0),
        ("</think>No.", "eos", 0),
        ("", "context", 0),
    ],
)
def test_at_threshold_zero_calls_that_end_the_turn_are_made(dialect, after, end, made):
    output = "Hm. " + written(dialect, arguments={"n": 1}) * 2 + after
    got = reply(output, dialect, thinks=True, tools=TOOLS, end=end, settings={"think_leak_openers": 0})
    assert calls(got) == [("note", {"n": 1})] * made
    assert "<" not in got.reasoning
    assert (got.reasoning == "Hm.") is bool(made)
    assert got.guard is None


def test_at_threshold_zero_an_opener_that_is_only_mentioned_holds_nothing_back():
    tokens = ["Use", "<tool_call>", " next"]
    assert shown(tokens, thinks=True, tools=TOOLS, settings={"think_leak_openers": 0}) == ["Use", "", " next"]


def test_a_glm_call_ends_the_reasoning():
    got = reply("Hm.\n" + written("glm47"), "glm47", thinks=True, tools=TOOLS)
    assert (got.reasoning, calls(got)) == ("Hm.", [("note", {})])


def test_a_doubled_role_word_is_removed_from_the_front_of_a_sentence():
    assert reply("One.useruserTwo tooltools.", thinks=True).reasoning == "One. Two tooltools."
