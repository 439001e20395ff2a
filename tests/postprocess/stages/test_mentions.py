"""A marker that the model only writes about is text."""

import pytest

from tests.postprocess.replies import TOOLS, calls, reply, shown, written
from weir_formats.dialects import DIALECTS

MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "<parameter=n>",
    "</function>",
]
CALL = written("hermes")


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize(
    "form",
    [
        "Look for {} in the log.",
        "The last tag is {}",
        "The last tag is {}.\nThat is all.",
        "Tags:\n{} marks one part.",
        "It is short. {}, for one, is shorter.",
        "Tags:\n- {}\n- none",
        "Tags:\n10. {}\n11. none",
        "| tag | use |\n|{}|none|",
        "One tag ({}) is enough.",
        'Type "{}" there.',
        "Type '{}' there.",
        "Type “a{}b” there.",
        "Type **{}** or _{}_ there.",
        '{{"a": "x{}y", "b": "\\"{}"}}',
        "Like so:\n\n    {}\n    more\n\nDone.",
        "Like so:\n    {}\nDone.",
        're.sub(r"{}.*", "", text)',
        "re.sub(r'{}.*', '', text)",
        "Tags: <b>,{},<i>.",
        "Like so:\n\n\tprint(x{})\n",
    ],
)
def test_a_mention_arrives_as_it_was_written(form, marker):
    text = form.format(marker, marker)
    got = reply(text, "qwen3_xml", tools=TOOLS, level="safe")
    assert (got.content, got.reasoning, got.calls, got.interventions) == (text, "", [], [])


@pytest.mark.parametrize(
    "text",
    [
        "It writes <think>its reasoning</think> first.",
        "It writes <think>...</think> first.",
        "有两个标签。<tool_response>标签用于返回结果。",
        "Tag:<think> is used, in a pre-<tool_response> part.",
        f"Example: ```\n{CALL}\n```\nDone.",
        "模型以<think>开头，以</think>结束。",
        "Results come as <tool_response>text</tool_response> in a user turn.",
        "Write <tool_call>{...}</tool_call> for that.",
        f'He typed "{CALL.replace(chr(10), "")}" and left.',
        f"Like so:\n\n    {CALL.replace(chr(10), chr(10) + '    ')}\n",
        f"`{CALL.replace(chr(10), '')}`",
    ],
)
def test_an_example_keeps_its_closer_and_is_not_run(text):
    got = reply(text, tools=TOOLS, level="safe")
    assert (got.content, got.calls) == (text, [])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "before",
    [
        "I will use ",
        "Steps:\n- ",
        'The 5" pipe.',
        "**Now.**",
        "**Checking:**",
        "**查询天气**",
        "Ich suche „Rom“. ",
        "Ich suche »Rom«. ",
        'He said "go. ',
        "- a\n    - b\n    - Go.",
        "好的。",
        "Go\n  ",
    ],
)
def test_an_opener_with_a_body_is_real_in_a_sentence(dialect, before):
    got = reply(before + written(dialect, arguments={"n": 1}), dialect, tools=TOOLS)
    assert (got.content, calls(got)) == (before.rstrip(), [("note", {"n": 1})])


@pytest.mark.parametrize("stray", ["`", '"'])
def test_a_stray_quote_on_its_line_does_not_hide_a_call(stray):
    assert calls(reply(f"A lone {stray}mark. {CALL}", tools=TOOLS)) == [("note", {})]


def test_a_closer_glued_to_a_word_is_dropped_even_after_a_mention():
    assert reply("Use <think> to start.</think> Done").content == "Use <think> to start. Done"


@pytest.mark.parametrize("dialect", ["qwen3_xml", "glm47", "minimax", "dsml"])
def test_without_tools_inner_tags_are_text(dialect):
    opener, closer = DIALECTS[dialect].calls.blocks[0]
    text = written(dialect, arguments={"n": 1}).removeprefix(opener).removesuffix(closer).strip()
    assert reply(text, dialect).content == text


def test_ordinary_xml_is_text_with_tools_too():
    xml = '<suite>\n<parameter name="a" value="b"/>\n  <parameter name="c">1</parameter>\n</suite>'
    assert reply(xml, "minimax", tools=TOOLS).content == xml


@pytest.mark.parametrize(
    ("output", "reasoning", "content"),
    [
        ("Cut at `</think>` then.</think>Yes.", "Cut at `</think>` then.", "Yes."),
        ("Cut at ``a ` </think>`` then.</think>Yes.", "Cut at ``a ` </think>`` then.", "Yes."),
        ("A lone ` tick.</think>Yes.\nUse `x`.", "A lone ` tick.", "Yes.\nUse `x`."),
        ("A lone ` tick.</think>Yes.", "A lone ` tick.", "Yes."),
        ('Cut at "</think>" then.</think>Yes.', 'Cut at "</think>" then.', "Yes."),
        ("```\nx.split('</think>')\n```</think>Yes.", "```\nx.split('</think>')\n```", "Yes."),
        ('Say "hi"</think>"Hi"', 'Say "hi"', '"Hi"'),
        ("So then </think> it is.", "So then", "it is."),
        ("```\n`</think>`", "```\n`", "`"),
    ],
)
def test_only_its_own_quotes_or_backticks_that_close_on_its_line_keep_a_closer_in_thinking(
    output, reasoning, content
):
    got = reply(output, thinks=True)
    assert (got.reasoning, got.content) == (reasoning, content)


@pytest.mark.parametrize("dialect", ["hermes", "glm47"])
@pytest.mark.parametrize("level", ["safe", "eager"])
def test_a_mention_in_thinking_neither_ends_the_turn_nor_the_thinking(dialect, level):
    got = reply(
        f"I need a <tool_call> block.</think>{written(dialect)}",
        dialect,
        thinks=True,
        tools=TOOLS,
        level=level,
    )
    assert (got.reasoning, calls(got)) == ("I need a <tool_call> block.", [("note", {})])


def test_a_mention_waits_one_token():
    assert shown(["Use ", "<tool_call>", " here", " now"], tools=TOOLS) == [
        "Use",
        "",
        " <tool_call> here",
        " now",
    ]
