"""A call that can be read only one way is delivered, and the reply says what was mended."""

import json
import re

import pytest

from tests.postprocess.replies import TOOLS, calls, reply, shown, tool, written
from weir_formats.dialects import DIALECTS

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
tagged = pytest.mark.parametrize("dialect", [name for name in DIALECTS if name != "hermes"])
ARGUMENTS = {"text": "Buy rope.", "n": 1}
ONE = [("note", ARGUMENTS)]
BARE = json.dumps({"name": "note", "arguments": ARGUMENTS})


def read(output, dialect="hermes", tools=TOOLS, **options):
    return reply(output, dialect, tools=tools, level="safe", **options)


def mends(got):
    return {each.detail for each in got.interventions if each.name == "call_mended"}


def body(dialect, name="note"):
    return written(dialect, name, ARGUMENTS).removeprefix(DIALECTS[dialect].calls.blocks[0][0])


@every_dialect
def test_a_well_formed_call_has_no_intervention(dialect):
    assert read(written(dialect, arguments=ARGUMENTS), dialect).interventions == []


@every_dialect
@pytest.mark.parametrize("before", ["", "One moment.\n"])
def test_a_call_needs_no_opener(dialect, before):
    got = read(f"{before}{body(dialect)}\n{body(dialect)}\nDone.", dialect)
    assert (got.content.split(), calls(got), mends(got)) == (
        [*before.split(), "Done."],
        ONE * 2,
        {"no_opener"},
    )


@every_dialect
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("other", {}),
        ("note", {"tool_choice": "none"}),
    ],
)
def test_without_an_opener_only_a_tool_that_the_request_allows_is_called(dialect, name, options):
    assert read(body(dialect, name), dialect, **options).calls == []


@pytest.mark.parametrize(("text", "count"), [(BARE, 1), (f"\n[{BARE}, {BARE}]\n", 2), (f"{BARE}\n{BARE}", 2)])
def test_bare_json_that_is_the_whole_answer_is_a_call(text, count):
    got = read(f"<think>Hm.</think>{text}")
    assert (got.content, calls(got), got.finish_reason) == ("", ONE * count, "tool_calls")
    assert calls(read(text, parallel_tool_calls=False)) == ONE


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (f"Send this:\n{BARE}", {}),
        (f"{BARE}\nis what you send.", {}),
        (f"```json\n{BARE}\n```", {}),
        ('{"name": "note"}', {}),
        ('{"name": "note", "description": "Writes.", "parameters": {}}', {}),
        ('{"name": "note", "parameters": {"type": "object", "properties": {}}}', {}),
        ('{"name": "note", "arguments": {...}}', {}),
        (BARE, {"end": "max_tokens"}),
        (BARE, {"parser_config": {"json_answer": True}}),
    ],
)
def test_other_json_stays_an_answer(text, options):
    got = read(text, **options)
    assert (got.content, got.calls, got.interventions) == (text, [], [])


def test_json_waits_only_while_it_may_name_a_tool():
    assert shown(['{"name', '": "no', 'ah"', "}"], tools=TOOLS) == ["", "", '{"name": "noah"', "}"]


@pytest.mark.parametrize("dialect", ["hermes", "qwen3_xml", "minimax", "dsml"])
def test_a_call_that_ends_the_turn_in_thinking_is_made(dialect):
    got = read(f"Hm.\n{written(dialect, arguments=ARGUMENTS)}", dialect, thinks=True)
    assert (got.reasoning, calls(got), mends(got)) == ("Hm.", ONE, {"in_thinking"})


@every_dialect
@pytest.mark.parametrize("before", ["```sh\nls```\nRun it.", "Title\n~~~~~\n\nText.", "```python\nx = 1"])
def test_a_call_in_a_fence_that_never_closes_is_made(dialect, before):
    arguments = {"text": "```\ncode\n```"}
    got = read(f"{before}\n{written(dialect, arguments=arguments)}", dialect)
    assert (got.content.strip(), calls(got), mends(got)) == (before, [("note", arguments)], {"in_open_fence"})


@every_dialect
@pytest.mark.parametrize(
    ("after", "end"), [("\n```", "eos"), ("```", "eos"), ("\nMore\n```\nSo.", "eos"), ("", "max_tokens")]
)
def test_a_call_in_a_fence_that_closes_or_is_cut_off_is_text(dialect, after, end):
    text = f"```xml\n{written(dialect, arguments=ARGUMENTS)}{after}"
    got = read(text, dialect, end=end)
    assert (got.content, got.calls) == (text, [])


@tagged
@pytest.mark.parametrize("slip", ["", "</KEY>", "</param>", "</PARAMETER>", "CLOSER"])
@pytest.mark.parametrize("key", ARGUMENTS)
def test_a_value_ends_without_its_own_closer(dialect, slip, key):
    closer = DIALECTS[dialect].calls.syntax.value_close
    parts = (
        written(dialect, arguments=ARGUMENTS)
        .replace(f"\n{closer}\n", f"{closer}\n" if not slip else f"\n{closer}\n")
        .split(closer)
    )
    wrong = {"</param>": closer[:-4] + ">", "</PARAMETER>": closer.upper(), "CLOSER": closer[:-1]}.get(
        slip, slip
    )
    closers = [wrong.replace("KEY", key) if each == key else closer for each in ARGUMENTS]
    got = read(parts[0] + closers[0] + parts[1] + closers[1] + parts[2], dialect)
    assert (calls(got), mends(got), got.finish_reason) == (ONE, {"value_closer"}, "tool_calls")


@tagged
def test_a_missing_closer_is_never_supplied_at_max_tokens(dialect):
    output = written(dialect, arguments={"text": "rm a"}).replace(
        DIALECTS[dialect].calls.syntax.value_close, ""
    )
    got = read(output, dialect, end="max_tokens")
    assert (got.calls[0].arguments[-2:] != '"}', got.finish_reason) == (True, "length")


@tagged
def test_a_missing_closer_does_not_swallow_the_next_call(dialect):
    call = written(dialect, arguments={"text": "a"})
    got = read(re.sub(f"\n?{DIALECTS[dialect].calls.syntax.value_close}", "", call) + "\n" + call, dialect)
    assert calls(got) == [("note", {"text": "a"})] * 2


@tagged
@pytest.mark.parametrize(
    "form",
    [
        "It ends with {closer} here.",
        "Type `{closer}`",
        "a{closer}b",
        "One\n{closer}\nTwo",
        "<a>\n  {opener}1{closer}\n  {opener}2{closer}\n</a>",
        "Like so:\n{call}\nThat is all.",
        "{call}",
        "An argument:\n{declared}1{closer}\nThat is all.",
        "<text>Hi</text>",
        "<p>Hi</p>",
    ],
)
def test_a_value_may_hold_its_own_tags(dialect, form):
    tags = DIALECTS[dialect].calls.syntax
    opener = f"{tags.key_open}depth{tags.key_close}{tags.value_open}"
    text = form.format(
        closer=tags.value_close,
        opener=opener,
        declared=opener.replace("depth", "n"),
        call=written(dialect, "demo", {"a": 1}),
    )
    for arguments in ({"text": text}, {"text": text, "n": 1}):
        assert calls(read(written(dialect, arguments=arguments), dialect)) == [("note", arguments)]


def test_an_elements_closer_is_not_taken_for_a_misspelt_one():
    output = "<tool_call><function=note><parameter=text>\n<text>Hi</text>\n</function></tool_call>"
    assert calls(read(output, "qwen3_xml")) == [("note", {"text": "<text>Hi</text>"})]


@pytest.mark.parametrize(
    ("output", "arguments", "mend"),
    [
        ('{"name": "note", "arguments": {"n": 1}\n</tool_call>', {"n": 1}, "brace"),
        ('{"name": "note", "arguments": {"n": 1}', {"n": 1}, "brace"),
        ('{"name": "note", "arguments": {"n": 1}}}</tool_call>', {"n": 1}, "brace"),
        ('{"name": "note", "arguments": {"n": [1, 2, ],\n}}', {"n": [1, 2]}, "near_json"),
        (
            '{"name": "note", "arguments": {"n": [True, None], "text": "True,]"}}',
            {"n": [True, None], "text": "True,]"},
            "near_json",
        ),
    ],
)
def test_a_json_call_survives_a_slip(output, arguments, mend):
    got = read(f"<tool_call>\n{output}")
    assert (calls(got), mends(got), got.finish_reason) == ([("note", arguments)], {mend}, "tool_calls")


INTEGERS = {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "array"}, "['a', \"it's\", True, None,]", ["a", "it's", True, None]),
        ({"type": "array"}, "(1, 2)", [1, 2]),
        ({"type": "object"}, "{'a': 'None (x)', 'b': {'c': false}}", {"a": "None (x)", "b": {"c": False}}),
        ({"type": "object"}, '{"a": "one\ntwo"}', {"a": "one\ntwo"}),
        ({"type": "array"}, "[12345678901234567890123,]", [12345678901234567890123]),
        ({"type": "integer"}, '"4"', 4),
        ({"type": "boolean"}, '"true"', True),
        (INTEGERS, '["4", "5"]', [4, 5]),
        (
            {"type": "object", "properties": {"a": INTEGERS, "b": {"type": "string"}}},
            '{"a": ["4"], "b": "5"}',
            {"a": [4], "b": "5"},
        ),
        (
            {"type": "array", "prefixItems": [{"type": "string"}, {"type": "number"}]},
            '["1", "2.5", "3"]',
            ["1", 2.5, "3"],
        ),
        # No value is guessed.
        (INTEGERS, '["4.5", "007", "four"]', ["4.5", "007", "four"]),
        ({"type": "array"}, '["4"]', ["4"]),
        ({"type": "array"}, "['a', 'b'", "['a', 'b'"),
        ({"type": "array"}, "[a, b]", "[a, b]"),
        ({"type": "array"}, "['\\d']", "['\\d']"),
        ({"type": "array"}, "[NaN,]", "[NaN,]"),
        ({"type": ["string", "array"]}, "['a']", "['a']"),
    ],
)
def test_a_typed_value_is_read_as_it_was_meant(schema, raw, value):
    got = read(written("qwen3_xml", arguments={"key": raw}), "qwen3_xml", [tool(key=schema)])
    assert json.dumps(calls(got)) == json.dumps([("note", {"key": value})])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {}, "patternProperties": {"^a+": {"type": "integer"}}}, 4),
        ({"properties": {}, "patternProperties": {"^b": {"type": "integer"}, "(": {}, "^(a+)+$": {}}}, "4"),
        ({"oneOf": [{"properties": {"b": {}}}, {"properties": {"a" * 60 + "!": {"type": "integer"}}}]}, 4),
    ],
)
def test_a_type_is_found_behind_patterns_and_alternatives(schema, value):
    key, tools = "a" * 60 + "!", [{"function": {"name": "note", "parameters": schema}}]
    assert calls(read(written("glm47", arguments={key: 4}), "glm47", tools)) == [("note", {key: value})]


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("qwen3_xml", "For example <function=note></function> would call it."),
        ("hermes", f"It wrote {BARE} and no tags."),
        ("hermes", '{"name": "note", "parameters": "takes a text"}'),
        ("hermes", '{"name": "note", "parameters": {"text": {"type": "string"}}}'),
    ],
)
def test_an_example_or_a_definition_is_not_run(dialect, text):
    got = read(text, dialect)
    assert (got.content, got.calls) == (text, [])


def test_a_call_that_runs_on_past_its_fence_is_not_run():
    text = "```\n<minimax:tool_call><invoke name=note><parameter name=text>a\n```\nx</parameter></invoke>"
    assert read(text, "minimax").calls == []


@tagged
def test_a_value_may_hold_the_tag_of_the_next_argument(dialect):
    tags = DIALECTS[dialect].calls.syntax
    arguments = {"text": f"a\n{tags.key_open}n{tags.key_close}{tags.value_open}\nb", "n": 1}
    assert calls(read(written(dialect, arguments=arguments), dialect)) == [("note", arguments)]


def test_a_closer_may_be_missing_after_a_quotation():
    output = written("glm47", arguments={"text": "echo 'x'", "n": 1}).replace("</arg_value>", "", 1)
    assert calls(read(output, "glm47")) == [("note", {"text": "echo 'x'", "n": 1})]


def test_single_quotes_in_json_arguments_are_mended():
    got = read("""<tool_call>{"name": "note", "arguments": {"n": 1, 'text': 'a, True', 'x': [None,]}}""")
    assert calls(got) == [("note", {"n": 1, "text": "a, True", "x": [None]})]


def test_a_call_whose_arguments_closed_early_is_not_run_with_half_of_them():
    got = read('<tool_call>{"name": "note", "arguments": {"text": "a"}, "n": 3}}</tool_call>')
    assert got.finish_reason == "length"


@pytest.mark.parametrize(
    ("dialect", "inside"),
    [
        ("hermes", '{"name": "note", "n": 1}'),
        ("hermes", 'So: {"name": "note"}'),
        ("qwen3_xml", "<function=note>ls</function>"),
    ],
)
def test_what_a_block_holds_beside_its_call_is_reported_as_hidden(dialect, inside):
    got = read(f"<tool_call>{inside}</tool_call>", dialect)
    assert [each.name for each in got.interventions] == ["text_hidden"]


@pytest.mark.parametrize(
    ("arguments", "text", "mended"),
    [
        (r'{"text": "\bweir\w*\b\n", "n": 1}', "\\bweir\\w*\\b\n", True),
        (r'{"text": "\alpha = \frac12", "n": 1}', r"\alpha = \frac12", True),
        (json.dumps(r'{"text": "\bweir\w", "n": 1}'), r"\bweir\w", True),
        (r'{"text": "a\bc\\w\f", "n": 1}', "a\bc\\w\f", False),
        (r'{"before": "\w", "text": "a\b", "after": "\w"}', "a\b", True),
    ],
)
def test_beside_a_lone_backslash_no_letter_becomes_a_control_character(arguments, text, mended):
    got = read(f'<tool_call>{{"name": "note", "arguments": {arguments}}}</tool_call>')
    [(_, delivered)] = calls(got)
    assert (delivered["text"], mends(got)) == (text, {"near_json"} if mended else set())


def test_a_string_that_waits_for_its_end_is_not_lost_at_max_tokens():
    got = read(r'<tool_call>{"name": "note", "arguments": {"text": "a\bc', end="max_tokens")
    assert got.calls[0].arguments == r'{"text": "a\bc'
