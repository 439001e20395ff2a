"""Calls in every dialect, read back by the postprocess stages."""

import json
from random import Random

import pytest

from tests.decoder.grammar.test_answers import SELF, assert_fits, many, record, text
from tests.decoder.grammar.walks import admits, allows, answering, build, tool, walk, write
from tests.decoder.prompt.models import SMOL2, SMOL3, prompter
from weir_postprocess.choice import ChoiceProcessor
from weir_protocol.deltas import join
from weir_protocol.errors import WeirError
from weir_protocol.formats.arguments.syntax import ToolCall
from weir_protocol.formats.arguments.tagged.syntax import Tags
from weir_protocol.formats.dialects import DIALECTS
from weir_protocol.frames import Ending, ParserConfig, StreamHeader, TokenChunk
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings.stages import StageSettings

TAGGED = [name for name, dialect in DIALECTS.items() if isinstance(dialect.calls.syntax, Tags)]
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
NULL, SMALL = {"type": "null"}, {"type": "integer", "minimum": 5, "maximum": 9}
PARAMETERS = {
    "none": None,
    "plain": record(s=text(), n=SMALL, b={"type": "boolean"}, e={"enum": ["a", "ab", "7", ""]}),
    "limited": record(
        a=text(minLength=2, maxLength=4), b=text(pattern="^[A-Z]{2}$|^x$"), d=text(format="date")
    ),
    "unions": record(
        a={"anyOf": [text(), NULL]},
        b={"anyOf": [text(maxLength=2), SMALL, many(SMALL, 1), {"const": True}]},
        c={"type": ["integer", "null"], "maximum": 3},
        d={"enum": ["auto", 1, None]},
    ),
    "references": record(p={"$ref": "#/$defs/place"}, c={"$ref": "#/$defs/code"}, n={"anyOf": [SELF, NULL]})
    | {
        "$defs": {
            "place": record(city=text(), code={"$ref": "#/$defs/code"}),
            "code": text(pattern="^[A-Z]$"),
        }
    },
    "optional": record(a=SMALL, ab=text(), b={}) | {"required": ["ab"]},
    "either": {"anyOf": [record(id=SMALL), record(name=text())]},
    "map": {"type": "object", "additionalProperties": SMALL},
}


def read_back(tokens, model, dialect, options):
    header = StreamHeader(
        Request(messages=[], options=read_options(options)), ParserConfig(dialect), StageSettings(), 1
    )
    texts = [prompter(model).vocabulary.texts[token] for token in tokens]
    reply = join(
        ChoiceProcessor(header, 0).feed(
            TokenChunk(0, tokens, texts, ending=Ending("eos", sum(map(len, texts))))
        )
    )
    assert (reply.finish_reason, reply.content) == ("tool_calls", ""), b"".join(texts)
    return reply.calls


def written(dialect, *calls):
    return DIALECTS[dialect].calls.write([ToolCall("", name, arguments) for name, arguments in calls])


@every_dialect
@pytest.mark.parametrize("model", [SMOL2, SMOL3])
@pytest.mark.parametrize("name", [*PARAMETERS, "loose"])
def test_any_call_that_the_mask_allows_is_read_back_and_fits(dialect, model, name):
    schema = PARAMETERS.get(name)
    options = {"tools": [tool("f", schema, name != "loose")], "tool_choice": "required"}
    grammar, random = build(model, dialect, **options), Random(dialect + model + name)
    finished = 0
    for _ in range(20):
        tokens = walk(grammar, model, random, 400)
        if grammar.can_stop:
            for call in read_back(tokens, model, dialect, options):
                assert call.name == "f"
                assert_fits(call.arguments, schema or {"type": "object"})
            if (finished := finished + 1) == 2:
                break
    assert finished


@every_dialect
@pytest.mark.parametrize("model", [SMOL2, SMOL3])
@pytest.mark.parametrize("strict", [False, True])
def test_a_call_as_models_write_it_passes_token_by_token(dialect, model, strict):
    schema = record(code=text(), sizes=many({"type": "number"}, 1), note={"anyOf": [text(), SMALL, NULL]})
    arguments = {
        "code": 'if a < b && c:\n\t"</tool_call>" &amp; </think> 字</param',
        "sizes": [1.5],
        "note": 7,
    }
    options = {"tools": [tool("run_all"), tool("run", schema, strict)], "tool_choice": "required"}
    output = "\n\n" + written(dialect, ("run", arguments), ("run_all", {}))
    assert admits(build(model, dialect, **options), output, model)
    calls = read_back(prompter(model).vocabulary.encode(output), model, dialect, options)
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("run", arguments),
        ("run_all", {}),
    ]


@every_dialect
def test_in_a_call_that_is_not_forced_only_a_strict_tool_is_held_to_its_schema(dialect):
    tools = [tool("strict", record(n=SMALL), True), tool("loose", record(n=SMALL))]
    grammar = build(SMOL2, dialect, tools=tools, response_format={"type": "json_object"})
    assert admits(grammar, written(dialect, ("strict", {"n": 5})))
    for arguments in ({"n": 4}, {"n": "x"}, {}, {"n": 5, "m": 5}):
        assert not admits(grammar, written(dialect, ("strict", arguments)))
        assert admits(grammar, written(dialect, ("loose", arguments)))
    assert not admits(grammar, written(dialect, ("undeclared", {})))
    assert not admits(grammar, "No call.")


@every_dialect
@pytest.mark.parametrize(
    "options",
    [{"tool_choice": "required", "parallel_tool_calls": False}, {"tool_choice": {"function": {"name": "f"}}}],
)
def test_one_call_ends_the_answer_if_it_is_named_or_parallel_calls_are_off(dialect, options):
    grammar = build(SMOL2, dialect, tools=[tool("f"), tool("g")], **options)
    assert admits(grammar, written(dialect, ("g", {}))) == (options["tool_choice"] == "required")
    assert not admits(grammar, written(dialect, ("f", {}), ("f", {})))
    assert admits(grammar, written(dialect, ("f", {})))
    assert grammar.finished


@every_dialect
def test_under_auto_only_a_blocks_inside_is_held(dialect):
    grammar = build(SMOL2, dialect, tools=[tool("f")])
    opener, _ = DIALECTS[dialect].calls.blocks[0]
    assert grammar.lazy
    for name, admitted in (("f", True), ("g", False), ("f", True)):
        assert admits(grammar, written(dialect, (name, {"a": 1})).removeprefix(opener) + "\nDone") == admitted


@every_dialect
def test_with_a_format_the_answer_is_calls_or_json_and_only_json_is_closed(dialect):
    grammar = build(SMOL2, dialect, tools=[tool("f")], **answering(record(a=text())))
    assert admits(grammar, '{"a": "</parameter></arg_value>"}')
    assert admits(grammar, written(dialect, ("f", {})))
    assert not admits(grammar, "Prose")
    assert not admits(grammar, written(dialect, ("f", {"a": "rm -rf"})).partition("rf")[0])
    assert grammar.closing() is None
    assert not admits(grammar, '{"a": "x')
    assert grammar.closing() == b'"}'


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"a": 1}, "name": "f"}',
        '[{"name": "f", "arguments": {}}, {"name": "f", "arguments": {}}]',
    ],
)
def test_hermes_takes_either_key_order_and_a_list(body):
    assert admits(build(tools=[tool("f")]), body + "</tool_call>")


@pytest.mark.parametrize("dialect", TAGGED)
def test_a_json_value_cannot_hold_its_own_closer(dialect):
    grammar = build(
        SMOL2, dialect, tools=[tool("f", record(a=many(text(), 1)), True)], tool_choice="required"
    )
    closer = DIALECTS[dialect].calls.syntax.value_close
    assert admits(grammar, written(dialect, ("f", {"a": [closer[:-1]]})))
    assert not admits(grammar, written(dialect, ("f", {"a": [closer]})))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "23:59:00.5+01:00", "24:00:00Z"),
        ("date-time", "2024-12-31T08:00:00Z", "2024-12-31"),
        ("duration", "P1Y2MT3H", "PT"),
        ("email", "a.b+c@example.org", "a@"),
        ("hostname", "a-b.example.org", "-a.org"),
        ("ipv4", "192.0.2.1", "256.0.2.1"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://example.org/a?b=%20#c", "no scheme"),
    ],
)
def test_a_raw_string_is_held_to_its_format(name, good, bad):
    tools = [tool("f", record(a=text(format=name)), True)]
    grammar = build(SMOL2, "qwen3_xml", tools=tools, tool_choice="required")
    assert [admits(grammar, written("qwen3_xml", ("f", {"a": v}))) for v in (good, bad)] == [True, False]


def test_a_raw_strings_pattern_matches_anywhere_unless_it_is_anchored():
    tools = [tool("f", record(a=text(pattern="^https?://"), b=text(pattern=r"\d")), True)]
    grammar = build(SMOL2, "glm47", tools=tools, tool_choice="required")
    assert admits(grammar, written("glm47", ("f", {"a": "http://a/b", "b": "a1b"})))
    assert not admits(grammar, written("glm47", ("f", {"a": "a http://", "b": "1"})))
    assert not admits(grammar, written("glm47", ("f", {"a": "http://", "b": "ab"})))


@pytest.mark.parametrize("dialect", TAGGED)
def test_a_raw_string_keeps_to_its_length_and_cannot_end_early(dialect):
    tools = [tool("f", record(a=text(minLength=20, maxLength=1000)), True)]
    grammar = build(SMOL2, dialect, tools=tools, tool_choice="required")
    assert admits(grammar, written(dialect, ("f", {"a": "<b>bold</b>\n" * 8 + "."})))
    for value in ("short", f"short{DIALECTS[dialect].calls.syntax.value_close} and on"):
        assert not admits(grammar, written(dialect, ("f", {"a": value})))


def test_the_models_own_marker_tokens_are_allowed():
    grammar, vocabulary = build(SMOL3, tools=[tool("f")], tool_choice="required"), prompter(SMOL3).vocabulary
    assert allows(grammar, vocabulary.single("<tool_call>"))
    write(grammar, SMOL3, '<tool_call>{"name": "f", "arguments": {}}')
    assert allows(grammar, vocabulary.single("</tool_call>"))
    assert not allows(grammar, vocabulary.main_eos)


@every_dialect
@pytest.mark.parametrize("schema", [{"type": "dict"}, {"$ref": "#"}, {"properties": 3, "not": {}}])
def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema(dialect, schema):
    grammar = build(SMOL2, dialect, tools=[tool("ns.f-1", schema)], tool_choice="required")
    assert admits(grammar, written(dialect, ("ns.f-1", {"a": 1})))


@pytest.mark.parametrize(
    ("dialect", "schema", "says"),
    [
        ("hermes", record(a={"not": {}}), "Unsatisfiable"),
        ("hermes", text(), "object"),
        ("glm47", record(a={"type": "strng"}), "strng"),
        ("qwen3_xml", record(**{"a>b": text()}), "a>b"),
        ("minimax", {"const": {}}, "const"),
    ],
)
def test_a_strict_tool_that_cannot_be_enforced_is_refused_by_its_place(dialect, schema, says):
    with pytest.raises(WeirError, match=says) as refusal:
        build(SMOL2, dialect, tools=[tool("f"), tool("g", schema, True)])
    assert refusal.value.param == "tools[1].function.parameters"


def test_without_callable_tools_or_a_format_there_is_no_grammar():
    assert build(tools=[tool("f")], tool_choice="none", response_format={"type": "text"}) is None
