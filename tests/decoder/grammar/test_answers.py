"""`response_format`, and the ending that closes it."""

import json
from random import Random

import jsonschema
import pytest

from tests.decoder.grammar.walks import admits, allows, answering, build, grammars, of_request, tool, walk
from tests.decoder.prompt.models import SMOL2, SMOL3, prompter
from weir_decoder.grammar import closing
from weir_decoder.grammar.request import RequestGrammars
from weir_protocol.errors import WeirError
from weir_protocol.options import read_options


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def text(**limits):
    return {"type": "string", **limits}


def many(items, least):
    return {"type": "array", "items": items, "minItems": least}


def chain(length):
    links = {f"d{n}": record(next={"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": text()}}


SELF = {"$ref": "#"}
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
SCHEMAS = {
    "any object": {"type": "object"},
    "any value": {},
    "nested": record(a=record(b=text(), c={"enum": ["été", "hiver", 3]}), d={"type": "boolean"}),
    "formats": record(**{name[0] + name[-1]: text(format=name) for name in FORMATS}),
    "lengths": record(a=text(minLength=90), b=text(minLength=2, maxLength=3)),
    "patterns": record(
        a=text(pattern=r"^[a-z]+@[a-z]+\.(com|org)$"),
        b=text(pattern=r"^.*\.py$"),
        c=text(pattern="needle"),
        d=text(pattern=r"^(ab)*c\s\\$"),
        e=text(pattern=r"^\S+ [字-宇]{2,}$"),
    ),
    "pattern and length": record(a=text(pattern=r"^\w+\.txt$", minLength=12)),
    "numbers": record(
        a={"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        b={"type": "integer", "minimum": 1900, "maximum": 2100},
        c={"type": "integer", "multipleOf": 7, "minimum": 10},
        d={"type": "integer", "maximum": -5},
        e={"type": "integer", "multipleOf": 250},
    ),
    "long lists": record(a=many({"type": "integer"}, 30), b=many(record(e=text(format="email")), 5)),
    "list": record(value={"type": "integer"}, next={"anyOf": [SELF, {"type": "null"}]}),
    "tree": {"anyOf": [record(add=many(SELF, 2)), record(mul=many(SELF, 2)), record(num={"type": "number"})]},
    "optional recursion": record(child=SELF, extra=SELF, name=text()) | {"required": ["name"]},
    "tagged union": {
        "$defs": {"a": record(kind={"const": "and"}, of=many(SELF, 2)), "b": record(kind={"const": "leaf"})},
        "oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}],
    },
}


def assert_fits(data, schema):
    jsonschema.Draft202012Validator(
        schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    ).validate(json.loads(data))


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("model", [SMOL2, SMOL3])
def test_an_answer_cut_at_any_byte_is_closed_to_fit_its_schema(name, model):
    random, grammar = Random(name + model), build(model, **answering(SCHEMAS[name]))
    for _ in range(2):
        output = b"".join(prompter(model).vocabulary.texts[t] for t in walk(grammar, model, random, 30))
        for cut in [0, len(output), *random.choices(range(len(output)), k=3)]:
            grammar.restart()
            assert grammar.advance(output[:cut])
            ending = grammar.closing().result()
            assert ending is not None, output[:cut]
            assert_fits(output[:cut] + ending, SCHEMAS[name])
            assert grammar.advance(ending)
            assert grammar.can_stop


@pytest.mark.parametrize(
    ("output", "ending"),
    [
        (b"", b"{}"),
        (b'{"a": [{"b": "so fa', b'"}]}'),
        (b'{"a": "\\', b'b"}'),
        (b'{"a": "\\u00', b'aa"}'),
        (b'{"a": "\xe5\xad', b'\x80"}'),
        (b'{"a": -', b"0}"),
        (b'{"a": 1.5e', b"0}"),
        (b'{"a": tr', b"ue}"),
        (b'{"a": 1,', b'"":0}'),
        (b"{}", b""),
    ],
)
def test_the_ending_adds_as_little_as_it_can(output, ending):
    grammar = build(response_format={"type": "json_object"})
    assert grammar.advance(output)
    assert grammar.closing().result() == ending


def test_an_answer_that_needs_too_long_an_ending_stays_cut():
    assert build(**answering(text(minLength=254))).closing().result() is not None
    assert build(**answering(text(minLength=255))).closing().result() is None


@pytest.mark.parametrize("model", [SMOL2, SMOL3])
def test_stop_tokens_are_allowed_only_once_the_answer_is_whole(model):
    vocabulary = prompter(model).vocabulary
    stops = [*vocabulary.eos, vocabulary.single("x")]
    grammar = build(model, **answering(text()), stop_token_ids=stops[-1:])
    assert grammar.advance(b'"a')
    assert not any(allows(grammar, token) for token in stops)
    assert not any(allows(grammar, token) for token, data in enumerate(vocabulary.texts) if not data)
    assert not grammar.finished
    assert grammar.advance(b'"')
    assert all(allows(grammar, token) for token in stops)
    assert grammar.finished


def test_a_number_may_stop_or_go_on():
    grammar = build(**answering({"type": "integer"}))
    assert grammar.advance(b"12")
    assert (grammar.can_stop, grammar.finished) == (True, False)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (text(format="date"), '"2024-02-29"', '"2023-02-29"'),
        (text(format="date-time"), '"2000-02-29T10:00:00Z"', '"1900-02-29T10:00:00Z"'),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
    ],
)
def test_a_value_just_outside_its_schema_is_masked(schema, good, bad):
    grammar = build(**answering(schema))
    assert (admits(grammar, good), admits(grammar, bad)) == (True, False)


def test_white_space_is_bounded():
    grammar = build(response_format={"type": "json_object"})
    assert admits(grammar, '\n\n{"a":' + " " * 24 + '"\\u00e9"}')
    assert not admits(grammar, '{"a":' + " " * 25 + "1}")
    assert not admits(grammar, "\n" * 25 + "{}")


def test_refused_bytes_change_nothing_and_saved_places_come_back_in_any_order():
    grammar = build(**answering({"enum": ["north", "nowhere"]}))
    assert grammar.advance(b'"no')
    fork = grammar.save()
    assert not grammar.advance(b"rx")
    assert grammar.advance(b'rth"')
    north = grammar.save()
    grammar.restore(fork)
    assert grammar.advance(b"w")
    assert grammar.forced_bytes() == b'here"'
    assert not allows(grammar, prompter(SMOL2).vocabulary.main_eos)
    grammar.restore(north)
    assert allows(grammar, prompter(SMOL2).vocabulary.main_eos)


def test_two_choices_do_not_share_a_place():
    first, second = build(**answering(text())), build(**answering(text()))
    assert first.advance(b'""')
    assert (first.can_stop, second.can_stop) == (True, False)


def test_a_raw_prompt_is_held_to_its_format_but_never_to_a_call():
    calls = {"tools": [tool("f")], "tool_choice": "required"}
    assert RequestGrammars(grammars(SMOL2), read_options(calls), None).for_answer() is None
    both = RequestGrammars(grammars(SMOL2), read_options(calls | answering(text())), None)
    assert admits(both.for_answer(), '"a"')


PLACE = record(city=text(), code={"type": "integer"})
OPEN = {"type": "object", "properties": {"a": text(), "été": text(), "b": text()}, "required": ["b"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (PLACE, '{"code": 1, "city": ""}', '{"code": 1, "code": 1, "city": ""}'),
        (PLACE, '{"city": "", "code": 1}', '{"code": 1}'),
        (
            many(record(p={"$ref": "#/$defs/p"}), 1) | {"$defs": {"p": PLACE}},
            '[{"p": {"code": 1, "city": ""}}]',
            "[]",
        ),
        (
            {"prefixItems": [text(), PLACE], "items": False, "type": "array"},
            '["", {"code": 1, "city": ""}]',
            '["", 1]',
        ),
        (
            {"prefixItems": [PLACE], "items": text(), "minItems": 2, "type": "array"},
            '[{"code": 1, "city": ""}, ""]',
            '[{"code": 1, "city": ""}]',
        ),
        ({"allOf": [{"properties": {"a": text()}}, OPEN]}, '{"b": "", "a": ""}', '{"b": "", "a": 1}'),
        (OPEN, '{"x": [1], "b": "", "y": 1, "\\u00e9t\\u00e9": "", "a": ""}', '{"b": "", "a": "", "a": ""}'),
        (OPEN | {"additionalProperties": {"type": "null"}}, '{"x": null, "b": ""}', '{"x": 1, "b": ""}'),
        (
            {"const": {"a": [2**53 + 1], "b": 2}},
            '{"b": 2, "a": [9007199254740993]}',
            '{"b": 2, "a": [9007199254740992]}',
        ),
        ({"enum": [[2**53 + 1, "x"], 1]}, '[9007199254740993, "x"]', '[9007199254740992, "x"]'),
    ],
)
def test_keys_come_in_any_order_and_once_each_at_every_depth(schema, good, bad):
    grammar = build(**answering(schema))
    assert (admits(grammar, good), admits(grammar, bad)) == (True, False)


def test_an_object_with_more_keys_than_can_be_counted_still_needs_its_required_ones():
    schema = record(**{f"k{n}": {"const": n} for n in range(100)}) | {"required": ["k99", "k0"]}
    grammar = build(**answering(schema))
    assert admits(grammar, '{"k80": 80, "k0": 0, "k99": 99, "k3": 3}')
    assert not admits(grammar, '{"k80": 80, "k0": 0}')


def test_the_ending_adds_the_required_keys_that_are_missing_and_no_others():
    schema = {"type": "object", "properties": dict.fromkeys("abcd", text()), "required": ["d", "b", "c"]}
    grammar = build(**answering(schema))
    assert grammar.advance(b'{"c": "x", ')
    assert grammar.closing().result() == b'"b":"","d":""}'


def test_an_ending_that_takes_too_long_to_find_is_given_up(monkeypatch):
    monkeypatch.setattr(closing, "_SECONDS", 0)
    assert build(**answering(PLACE)).closing().result() is None


def test_keywords_that_ask_for_nothing_are_no_reason_to_refuse():
    schema = record(format=text(format="file-path"), b={"type": "array", "uniqueItems": False})
    assert admits(build(**answering(schema)), '{"format": "/a", "b": []}')


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        ({"type": "strng"}, "strng"),
        (text(minLength=3, maxLength=2), "minLength"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"properties": 3}, "properties"),
    ],
)
def test_a_schema_that_cannot_be_compiled_is_refused_with_the_reason(schema, says):
    with pytest.raises(WeirError, match=says) as refusal:
        build(**answering(schema))
    assert refusal.value.param == "response_format.json_schema.schema"
    assert "x-guidance" not in refusal.value.message


def test_a_long_chain_of_definitions_within_the_limit_compiles():
    assert admits(build(**answering(chain(190))), '{"next":' * 190 + '""' + "}" * 190)


def test_a_chain_of_definitions_past_the_limit_holds_at_its_start_and_the_reply_says_so():
    built = of_request(**answering(chain(5000)))
    assert "$ref" in built.relaxed
    assert [admits(built.for_answer(), '{"next":' * n + "1" + "}" * n) for n in (190, 210)] == [False, True]


def test_a_prefilled_answer_cannot_be_held_to_a_format():
    with pytest.raises(WeirError, match=r"^continue_final_message"):
        build(**answering({}), continue_final_message=True)
