"""Calls in every dialect, read back by the postprocess stages."""

from random import Random

import pytest

from tests.decoder.grammar.test_answers import SELF, assert_fits, many, record, text
from tests.decoder.grammar.walks import (
    admits,
    allows,
    answering,
    build,
    for_call,
    of_request,
    tool,
    walk,
    write,
)
from tests.decoder.prompt.models import SMOL2, SMOL3, prompter
from weir_formats.arguments.syntax import ToolCall
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.dialects import DIALECTS
from weir_formats.parser_config import ParserConfig
from weir_postprocess.choice import ChoiceProcessor
from weir_protocol.deltas import join
from weir_protocol.errors import WeirError
from weir_protocol.frames import Ending, StreamHeader, TokenChunk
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
    assert reply.finish_reason == "tool_calls", b"".join(texts)
    return reply.calls


def written(dialect, *calls):
    return DIALECTS[dialect].calls.write([ToolCall("", name, arguments) for name, arguments in calls])


def inside(dialect, arguments, name="f"):
    return written(dialect, (name, arguments)).removeprefix(DIALECTS[dialect].calls.blocks[0][0])


@every_dialect
@pytest.mark.parametrize("model", [SMOL2, SMOL3])
@pytest.mark.parametrize("name", [*PARAMETERS, "loose"])
def test_any_call_that_the_mask_allows_is_read_back_and_fits(dialect, model, name):
    schema = PARAMETERS.get(name)
    grammar, random = for_call(model, dialect, schema, name != "loose"), Random(dialect + model + name)
    opener = prompter(model).vocabulary.encode(DIALECTS[dialect].calls.blocks[0][0])
    finished = 0
    for _ in range(20):
        tokens = walk(grammar, model, random, 400)
        if grammar.can_stop:
            [call] = read_back(opener + tokens, model, dialect, {"tools": [tool("f", schema)]})
            assert call.name == "f"
            assert_fits(call.arguments, schema or {"type": "object"})
            if (finished := finished + 1) == 2:
                break
    assert finished


@every_dialect
@pytest.mark.parametrize("model", [SMOL2, SMOL3])
@pytest.mark.parametrize("strict", [False, True])
def test_a_call_as_models_write_it_passes_token_by_token_with_its_keys_in_any_order(dialect, model, strict):
    schema = record(code=text(), sizes=many({"type": "number"}, 1), note={"anyOf": [text(), SMALL, NULL]})
    arguments = {
        "note": 7,
        "sizes": [1.5],
        "code": 'if a < b && c:\n\t"</tool_call>" &amp; </think> 字</param',
    }
    assert admits(for_call(model, dialect, schema, strict), inside(dialect, arguments), model)


@every_dialect
def test_only_a_strict_tool_is_held_to_its_schema_and_to_the_keys_that_it_lists(dialect):
    schema = {"type": "object", "properties": {"n": SMALL}, "required": ["n"]}
    strict, loose = (for_call(SMOL2, dialect, schema, strict) for strict in (True, False))
    assert admits(strict, inside(dialect, {"n": 5}))
    for arguments in ({"n": 4}, {"n": "x"}, {}, {"n": 5, "m": 5}):
        assert (admits(strict, inside(dialect, arguments)), admits(loose, inside(dialect, arguments))) == (
            False,
            True,
        )
    assert not admits(loose, inside(dialect, {}, "undeclared"))
    for open_schema in (schema | {"additionalProperties": True}, {"type": "object", "properties": {}}):
        assert admits(for_call(SMOL2, dialect, open_schema), inside(dialect, {"m": 5, "n": 5}))


@every_dialect
def test_a_named_tool_is_the_only_one_that_a_turn_may_start_with(dialect):
    grammars = of_request(
        SMOL2, dialect, tools=[tool("f"), tool("g")], tool_choice={"function": {"name": "f"}}
    )
    grammar = grammars.for_turn().result().grammar
    assert [admits(grammar, written(dialect, (name, {}))) for name in "fg"] == [True, False]


@every_dialect
def test_with_a_format_the_answer_is_a_call_or_json_and_only_json_is_closed(dialect):
    grammar = build(SMOL2, dialect, tools=[tool("f")], **answering(record(a=text())))
    assert admits(grammar, '{"a": "</parameter></arg_value>"}')
    assert admits(grammar, written(dialect, ("f", {})))
    assert not admits(grammar, "Prose")
    assert not admits(grammar, written(dialect, ("f", {"a": "rm -rf"})).partition("rf")[0])
    assert grammar.closing().result() is None
    assert not admits(grammar, '{"a": "x')
    assert grammar.closing().result() == b'"}'


@pytest.mark.parametrize("body", ['{"arguments": {"a": 1}, "name": "f"}', '[{"name": "f", "arguments": {}}]'])
def test_hermes_takes_either_key_order_and_a_list(body):
    assert admits(for_call(strict=False), body + "</tool_call>")


@pytest.mark.parametrize("dialect", TAGGED)
def test_a_json_value_cannot_hold_its_own_closer(dialect):
    grammar = for_call(SMOL2, dialect, record(a=many(text(), 1)))
    closer = DIALECTS[dialect].calls.syntax.value_close
    assert admits(grammar, inside(dialect, {"a": [closer[:-1]]}))
    assert not admits(grammar, inside(dialect, {"a": [closer]}))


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
    grammar = for_call(SMOL2, "qwen3_xml", record(a=text(format=name)))
    assert [admits(grammar, inside("qwen3_xml", {"a": v})) for v in (good, bad)] == [True, False]


def test_a_raw_strings_pattern_matches_anywhere_unless_it_is_anchored():
    grammar = for_call(SMOL2, "glm47", record(a=text(pattern="^https?://"), b=text(pattern=r"\d")))
    assert admits(grammar, inside("glm47", {"a": "http://a/b", "b": "a1b"}))
    assert not admits(grammar, inside("glm47", {"a": "a http://", "b": "1"}))
    assert not admits(grammar, inside("glm47", {"a": "http://", "b": "ab"}))


@pytest.mark.parametrize("dialect", TAGGED)
def test_a_raw_string_keeps_to_its_length_and_cannot_end_early(dialect):
    grammar = for_call(SMOL2, dialect, record(a=text(minLength=20, maxLength=1000)))
    assert admits(grammar, inside(dialect, {"a": "<b>bold</b>\n" * 8 + "."}))
    for value in ("short", f"short{DIALECTS[dialect].calls.syntax.value_close} and on"):
        assert not admits(grammar, inside(dialect, {"a": value}))


def test_the_models_own_marker_tokens_are_allowed():
    grammar, vocabulary = (
        of_request(SMOL3, tools=[tool("f")]).for_turn().result().grammar,
        prompter(SMOL3).vocabulary,
    )
    assert allows(grammar, vocabulary.single("<tool_call>"))
    write(grammar, SMOL3, '<tool_call>{"name": "f", "arguments": {}}')
    assert allows(grammar, vocabulary.single("</tool_call>"))


@every_dialect
@pytest.mark.parametrize("schema", [{"type": "dict"}, {"$ref": "#"}, {"properties": 3, "not": {}}])
def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema(dialect, schema):
    grammars = of_request(SMOL2, dialect, tools=[tool("ns.f-1", schema)], tool_choice="required")
    assert admits(grammars.for_block("ns.f-1").result().grammar, inside(dialect, {"a": 1}, "ns.f-1"))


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
        of_request(SMOL2, dialect, tools=[tool("f"), tool("g", schema, True)]).for_block("g")
    assert refusal.value.param == "tools[1].function.parameters"


def test_without_a_format_there_is_no_grammar_for_the_answer():
    assert (
        build(tools=[tool("f", strict=True)], tool_choice="required", response_format={"type": "text"})
        is None
    )
