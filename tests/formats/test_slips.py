"""Headers, channels, openers and strings that a model writes otherwise than its template."""

import pytest

from harness.formats import FORMATS
from tests.postprocess.replies import TOOLS, calls, reply, shown, written

NOTE = [("note", {"text": "a"})]
ARGUMENTS, NEXT = '{"text": "a"}', "<|end|><|start|>assistant"


def read(name, output, tools=TOOLS, **options):
    return reply(output, parser_config={"format": FORMATS[name]}, tools=tools, level="safe", **options)


def mends(got):
    return {each.detail for each in got.interventions if each.name == "call_mended"}


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=note <|constrain|>json<|message|>",
        " to=note<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=note<|message|>",
        "<|channel|>commentary <|constrain|>json to=note<|message|>",
        "<|channel|>commentary to=functions.note<|channel|>commentary<|message|>",
        "<|channel|>commentary to=functions.note json ",
    ],
)
def test_a_message_to_a_declared_tool_is_a_call(header):
    got = read("harmony", header + ARGUMENTS)
    assert (got.reasoning, got.content, calls(got)) == ("", "", NOTE)


@pytest.mark.parametrize(
    ("output", "name"),
    [
        ("<|channel|>analysis to=python code<|message|>print({1})", "python"),
        (' to=browser.search<|channel|>analysis<|message|>{"query": "tides"}', "browser.search"),
    ],
)
def test_a_message_to_a_built_in_tool_is_a_call_and_never_the_answer(output, name):
    got, without_tools = read("harmony", output), read("harmony", output, tools=[])
    assert ([call.name for call in got.calls], got.content, got.reasoning) == ([name], "", "")
    assert (without_tools.content, without_tools.interventions[0].name) == ("", "text_hidden")


@pytest.mark.parametrize(
    ("name", "output", "reasoning", "content"),
    [
        ("harmony", "<|channel|>final It is six.", "", "It is six."),
        ("harmony", "<|channel|>final\nSix", "", "Six"),
        ("harmony", "<|channel|>final Set to=5 now.", "", "Set to=5 now."),
        ("harmony", f"<|channel|>analysis Hm.{NEXT}<|channel|>final Six.<|end|>", "Hm.", "Six."),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|channel|>final Six.", "Hm.", "Six."),
        ("harmony", "<|channel|>analysis to=assistant<|message|>Hm.", "Hm.", ""),
        ("harmony", "<|channel|>final to=user<|message|>Six.", "", "Six."),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>[6]", "", "[6]"),
        (
            "harmony",
            f'<|channel|>commentary On "it.{NEXT}<|channel|>final<|message|>Six.',
            "",
            'On "it.\nSix.',
        ),
        ("harmony", f"<|channel|>commentary<|message|>A\n\n{NEXT}<|channel|>final<|message|>B", "", "A\n\nB"),
        ("harmony", f"<|channel|>analysis<|message|>A.{NEXT}" * 2, "A.\nA.", ""),
        ("muse", " to=self Hm.<|eom|><|start|>assistant to=user It is six.", "Hm.", "It is six."),
        ("inkling", "<|content_text|>A.<|end_message|><|message_model|><|content_text|>B.", "", "A.\nB."),
        ("command", "<|START_RESPONSE|>A.<|END_RESPONSE|>", "", "A."),
        ("gemma", "<|channel>\nHm.\n<channel|>Six.", "Hm.", "Six."),
        ("gemma", "<|channel> thought\nHm.<channel|>Six.", "Hm.", "Six."),
        ("gemma", "<|channel><|channel>thought\nHm.<channel|>Six.", "Hm.", "Six."),
        ("gemma", "<|channel>thought\n<|channel>Hm.<channel|>Six.", "Hm.", "Six."),
        ("gemma", "<|channel>thought\nA.<channel|><|channel>\nB.<channel|>Six.", "A.\nB.", "Six."),
        ("gemma", "thought\nHm.<channel|>Six.", "Hm.", "Six."),
        ("gemma", "thoughts differ", "", "thoughts differ"),
        ("gemma", "It starts with <|channel> and a word.", "", "It starts with <|channel> and a word."),
    ],
)
def test_reasoning_and_answer_hold_no_part_of_a_header(name, output, reasoning, content):
    got = read(name, output)
    assert (got.reasoning, got.content, got.calls) == (reasoning, content, [])


@pytest.mark.parametrize("name", ["gemma", "lfm", "olmo", "kimi", "deepseek", "command", "apertus"])
@pytest.mark.parametrize("before", ["", "One moment.\n"])
def test_a_call_with_its_closer_needs_no_opener(name, before):
    body = written(name, arguments={"text": "a"}).removeprefix(FORMATS[name].calls.blocks[0][0])
    got = read(name, before + body)
    assert (got.content.strip(), calls(got), mends(got)) == (before.strip(), NOTE, {"no_opener"})


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("gemma", 'call:note{text:<|"|>a<|"|>}'),
        ("gemma", 'note{text:<|"|>a<|"|>}<tool_call|>'),
        ("gemma", '<|tool_call>:note{text:<|"|>a<|"|>}<tool_call|>'),
        ("mistral_args", f"note[CALL_ID]a[ARGS]{ARGUMENTS}"),
    ],
)
def test_a_call_is_known_by_what_is_left_of_its_head(name, output):
    assert calls(read(name, output)) == NOTE


@pytest.mark.parametrize(("name", "output"), [("olmo", 'note(text="a")'), ("lfm", "[note(text='a')]")])
def test_python_with_no_marker_is_an_answer(name, output):
    assert read(name, output).content == output


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("dsml", "tool_calls", "toolcalls"),
        ("dsml", "tool_calls", "tool"),
        ("dsml", "<｜DSML｜tool_calls", "<tool_calls"),
        ("minimax", "minimax:tool_call", "tool_call"),
        ("minimax", "tool_call", "toolcall"),
        ("hermes", "tool_call", "tool_calls"),
        ("qwen3_xml", "tool_call", "toolcall"),
        ("glm47", "tool_call", "tool-call"),
    ],
)
def test_a_misspelt_opener_stays_out_of_the_answer(name, right, wrong):
    call = written(name, arguments={"text": "a"})
    for output in call.replace(right, wrong, 1), call.replace(right, wrong):
        got = read(name, f"One moment.\n\n{output}")
        assert (got.content, calls(got), mends(got)) == ("One moment.", NOTE, {"no_opener"})


@pytest.mark.parametrize(
    "text", ["<toolcall>Hi</toolcall>", '<tools>\n{"name": "note", "parameters": {}}\n</tools>']
)
def test_other_tags_that_start_alike_are_text(text):
    assert read("hermes", text).content == text


@pytest.mark.parametrize(
    ("literal", "text"),
    [
        (r"'a\nb\tc'", "a\nb\tc"),
        (r"'it\'s \\d, \d, \u00e9'", "it's \\d, \\d, é"),
        (r'"say \"hi\""', 'say "hi"'),
        (r"'f(\'a\', x=\'b\')'", "f('a', x='b')"),
        ("'''a\n'b'\\n'''", "a\n'b'\n"),
        ("'" + r"a\n" * 200 + "'", "a\n" * 200),
        # These are written as the template would write them.
        ("'printf(\"a\\n\");\nreturn;'", 'printf("a\\n");\nreturn;'),
        (r"'C:\new\'", "C:\\new\\"),
        ('""""Doc."""\npass"', '"""Doc."""\npass'),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("name", ["lfm", "llama_pythonic"])
def test_escapes_are_read_unless_the_string_shows_that_it_has_none(name, literal, text):
    opener, closer = FORMATS[name].calls.blocks[0]
    assert calls(read(name, f"{opener}[note(text={literal})]{closer}")) == [("note", {"text": text})]


def test_a_long_escaped_string_streams():
    tokens = ["<|tool_call_start|>[note(text='", *[r"line\n"] * 60]
    assert shown(tokens, parser_config={"format": FORMATS["lfm"]}, tools=TOOLS)[-1] == r"line\n"


@pytest.mark.parametrize("key", ["dc:title", "a,b", "a}b"])
def test_a_quoted_argument_name_may_hold_punctuation(key):
    got = read("gemma", f'<|tool_call>call:note{{n:1,<|"|>{key}<|"|>:<|"|>a<|"|>}}<tool_call|>')
    assert (calls(got), got.finish_reason) == ([("note", {"n": 1, key: "a"})], "tool_calls")
