import json

import pytest

from tests.postprocess.replies import TOOLS, calls, reply, shown, stream, tool, written
from weir_formats.dialects import DIALECTS
from weir_protocol.deltas import join

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
ONE = [("note", {"n": 1})]


@every_dialect
def test_text_around_calls_is_kept_and_kept_apart(dialect):
    call = written(dialect, arguments={"n": 1})
    got = reply(f"Before.\n\n{call}\n{call}\nAfter.", dialect, tools=TOOLS)
    assert (got.content, calls(got), got.finish_reason) == ("Before.\n\nAfter.", ONE * 2, "tool_calls")
    assert [call.index for call in got.calls] == [0, 1]
    assert len({call.id for call in got.calls}) == 2


@every_dialect
def test_the_name_comes_first_and_a_string_streams(dialect):
    head, tail = written(dialect, arguments={"text": "@"}).split("@")
    out = shown([head, "one", " two", tail], dialect, tools=TOOLS)
    assert out[0].startswith("note{")
    assert (out[1].lstrip('"'), out[2:]) == ("one", [" two", '"}'])


@every_dialect
@pytest.mark.parametrize("end", ["eos", "max_tokens"])
def test_a_call_cut_short_is_not_repaired(dialect, end):
    output = written(dialect, arguments={"text": "ab@"}).partition("@")[0]
    got = reply(output, dialect, tools=TOOLS, end=end)
    assert (got.calls[0].arguments, got.content, got.finish_reason) == ('{"text": "ab', "", "length")


@every_dialect
@pytest.mark.parametrize("arguments", [{}, {"n": 1}])
def test_a_whole_body_needs_no_closer(dialect, arguments):
    unclosed = written(dialect, arguments=arguments).removesuffix(DIALECTS[dialect].calls.blocks[0][1])
    got = reply(unclosed, dialect, tools=TOOLS)
    assert (calls(got), got.finish_reason) == ([("note", arguments)], "tool_calls")


@every_dialect
def test_a_forgotten_closer_does_not_swallow_the_next_call(dialect):
    call = written(dialect, arguments={"n": 1})
    assert (
        calls(reply(call.removesuffix(DIALECTS[dialect].calls.blocks[0][1]) + call, dialect, tools=TOOLS))
        == ONE * 2
    )


@every_dialect
@pytest.mark.parametrize("gap", ["", " ", "\n"])
def test_a_forgotten_closer_does_not_swallow_the_text_after(dialect, gap):
    call = written(dialect, arguments={"n": 1}).removesuffix(DIALECTS[dialect].calls.blocks[0][1])
    got = reply(f"{call}{gap}Done.", dialect, tools=TOOLS)
    assert (calls(got), got.content, got.finish_reason) == (ONE, "Done.", "tool_calls")


@pytest.mark.parametrize(
    ("between", "arguments", "finish"),
    [
        (",\n", {"n": 1, "text": "a"}, "tool_calls"),
        ("</arg_value>", {"n": 1, "text": "a"}, "tool_calls"),
        (" and ", {"n": 1}, "length"),
    ],
)
def test_a_call_that_prose_splits_in_two_is_not_run_with_half_its_arguments(between, arguments, finish):
    output = written("glm47", arguments={"n": 1, "text": "a"}).replace("><arg_key>", f">{between}<arg_key>")
    got = reply(output, "glm47", tools=TOOLS)
    assert (calls(got), got.finish_reason) == ([("note", arguments)], finish)
    assert reply(output, "glm47").finish_reason == "stop"


@pytest.mark.parametrize(
    "arguments", ['{"n": ,1}', "{n: 1}", '{"n": [1}]', '{"n": NaN}', '{"text": "\\uq"}', "[1]", "7", '"word"']
)
def test_a_call_whose_arguments_are_no_json_object_does_not_end_as_one_to_run(arguments):
    broken = f'<tool_call>{{"name": "note", "arguments": {arguments}}}</tool_call>'
    for output in (broken, broken + written("hermes")):
        got = reply(output, tools=TOOLS)
        assert (got.calls[0].arguments, got.finish_reason) == (arguments.strip('"'), "length")


@every_dialect
def test_a_block_with_no_name_is_content_unless_a_length_stop_cut_it(dialect):
    opener, closer = DIALECTS[dialect].calls.blocks[0]
    for text in (f"Write {opener} and then {closer} here.", f"Write {opener} and go on."):
        got = reply(text, dialect, tools=TOOLS)
        assert (got.content, got.calls, got.finish_reason) == (text, [], "stop")
    got = reply(f"Wait. {opener}no", dialect, tools=TOOLS, end="max_tokens")
    assert (got.content, got.calls) == ("Wait.", [])


@every_dialect
def test_a_quoted_call_is_not_run(dialect):
    text = f"```\n{written(dialect)}\n```"
    got = reply(text, dialect, tools=TOOLS)
    assert (got.content, got.calls) == (text, [])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"name": "x"}, "name": "note"}', {"name": "x"}),
        ('{"name": "note", "parameters": {"n": 1}}', {"n": 1}),
        ('{"name": "note", "arguments": "{\\"n\\": 1}"}', {"n": 1}),
        ('{"name": "note", "arguments": ""}', {}),
        ('{"name": "note", "arguments": null}', {}),
        ('{"name": "note"}', {}),
        ('{"id": [7, {"name": 1}], "n\\u0061me": "note", "arguments": {}, "x": 1}', {}),
        ('{"name": "note", "arguments": {"n": 1}}}', {"n": 1}),
        ('{"name": "note", "arguments": {"n": 1}', {"n": 1}),
        ('```json\n{"name": "note", "arguments": {\n"n": 1}}\n```', {"n": 1}),
        ('{"name": "note", "arguments": {"text": "a\n\tb"}}', {"text": "a\n\tb"}),
        ('{"name": "note", "arguments": {"text": "\\"}</tool_call>\\\\"}}', {"text": '"}</tool_call>\\'}),
    ],
)
def test_a_json_call_is_read_in_the_forms_that_models_write(body, arguments):
    got = reply(f"<tool_call>{body}</tool_call>", tools=TOOLS)
    assert (calls(got), got.content, got.finish_reason) == ([("note", arguments)], "", "tool_calls")


def test_arguments_wait_for_their_name():
    assert shown(['<tool_call>{"arguments": {}', ', "name": "note"'], tools=TOOLS) == ["", "note{}"]


@pytest.mark.parametrize(
    ("dialect", "output"),
    [
        ("hermes", '<tool_call>[{"name": "a"}, {"name": "b"}]</tool_call>'),
        ("hermes", '<tool_call>{"name": "a"}\n{"name": "b"}</tool_call>'),
        ("qwen3_xml", "<tool_call><function=a><function=b></tool_call>"),
        ("glm47", "<tool_call>a\n</tool_call>\n<tool_call>\nb</tool_call>"),
        ("minimax", "<minimax:tool_call><invoke name='a'></invoke><invoke name=b></invoke>"),
        (
            "dsml",
            '<｜DSML｜function_calls><｜DSML｜invoke name="a"></｜DSML｜invoke>'
            '<｜DSML｜invoke name="b"></｜DSML｜invoke></｜DSML｜function_calls>',
        ),
    ],
)
def test_each_of_several_calls_is_made(dialect, output):
    assert calls(reply(output, dialect, tools=TOOLS)) == [("a", {}), ("b", {})]


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "\n a\n", "\n a\n"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "</function><parameter=x>", "</function><parameter=x>"),
        ({"type": "integer"}, " 12345678901234567890123 ", 12345678901234567890123),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "integer"}, "None", None),
        ({"type": "number"}, "2", 2),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "yes", "yes"),
        ({"type": "array"}, "[1,", "[1,"),
        pytest.param({"type": "array"}, "[" * 3000, "[" * 3000, id="too deep"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "007", "007"),
        ({"allOf": [{"$ref": "#/properties/other"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
        ({"$ref": "#/properties/key"}, "word", "word"),
        ({"type": [{}], "anyOf": 3, "$ref": 4}, "word", "word"),
    ],
)
def test_a_tagged_value_is_typed_by_the_schema(schema, raw, value):
    tools = [tool(key=schema, other={"type": "integer"})]
    got = reply(written("qwen3_xml", arguments={"key": raw}), "qwen3_xml", tools=tools)
    assert json.dumps(calls(got)) == json.dumps([("note", {"key": value})])


def test_an_argument_that_the_tool_lacks_is_a_string():
    assert calls(reply(written("glm47", arguments={"x": 1}), "glm47", tools=TOOLS)) == [("note", {"x": "1"})]


@pytest.mark.parametrize("dialect", ["glm47", "minimax", "dsml"])
def test_a_file_keeps_its_last_newline_where_values_are_not_framed(dialect):
    arguments = {"text": "line\n"}
    assert calls(reply(written(dialect, arguments=arguments), dialect, tools=TOOLS)) == [("note", arguments)]


@pytest.mark.parametrize("dialect", ["qwen3_xml", "glm47", "minimax", "dsml"])
def test_a_value_on_lines_of_its_own_loses_one_newline_a_side(dialect):
    output = written(dialect, arguments={"text": "@"}).replace("\n@\n", "@").replace("@", "\n\n x\n\n")
    assert calls(reply(output, dialect, tools=TOOLS)) == [("note", {"text": "\n x\n"})]


def test_a_string_that_may_be_null_streams_once_it_cannot_be():
    head = "<tool_call>note<arg_key>key</arg_key><arg_value>"
    out = shown([head, "nu", "t", "s"], "glm47", tools=[tool(key={"type": ["string", "null"]})])
    assert out[1:] == ["", '"nut', "s"]


@pytest.mark.parametrize(("count", "guard"), [(512, None), (513, "tool_call_cap")])
def test_more_than_512_calls_end_the_turn(count, guard):
    got = join(stream([written("hermes")] * count, tools=TOOLS))
    assert (len(got.calls), got.finish_reason, got.guard) == (512, "length" if guard else "tool_calls", guard)
