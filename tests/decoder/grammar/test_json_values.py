"""The grammar of a JSON answer beside a validator, on random schemas and values."""

import json
from functools import cache
from random import Random
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from tests.decoder.grammar.walks import answering
from tests.formats.families import FAMILIES
from tests.formats.models import Model
from weir_decoder.grammar.compiler import GrammarCompiler
from weir_decoder.grammar.request import RequestGrammars
from weir_protocol.options import read_options
from weir_protocol.settings.rules import RuleSettings

KEYS = ["a", "ab", "b", "é", 'x"y']
LEAVES = [
    ({"type": "integer", "minimum": 1}, 4),
    ({"type": "number"}, 1.5),
    ({"type": ["string", "null"]}, None),
    ({"type": "string", "maxLength": 2}, "hi"),
    ({"enum": ["hi", 4, None]}, "hi"),
    ({"enum": [{"a": 4, "b": [None]}, "x"]}, {"a": 4, "b": [None]}),
    ({"type": "boolean"}, True),
    ({}, [4]),
    (True, {"a": 4}),
]
STRAYS = [0, 4, 1.5, "hi", "long", None, True, [], {}]


@cache
def compiler():
    return GrammarCompiler(Model(FAMILIES["hermes"].template).vocabulary, RuleSettings())


def grammar_of(schema):
    grammars = RequestGrammars(compiler(), read_options(answering(schema)), None)
    return grammars.for_answer(), grammars.relaxed


def admits(grammar, value):
    grammar.restart()
    return grammar.advance(json.dumps(value, ensure_ascii=False).encode()) and grammar.can_stop


def random_schema(chance, depth, definitions):
    """With a value that fits it, most of the time."""
    kind = (
        chance.choice(["object"] * 3 + ["list", "tuple", "union", "both", "ref", "leaf"]) if depth else "leaf"
    )
    if kind == "leaf":
        return chance.choice(LEAVES)
    (first, one), (second, two), (third, three) = (
        random_schema(chance, depth - 1, definitions) for _ in "abc"
    )
    if kind == "list":
        return {"type": "array", "items": first} | chance.choice([{}, {"minItems": 2}, {"maxItems": 2}]), [
            one
        ] * 2
    if kind == "tuple":
        limits = chance.choice([{}, {"minItems": 2, "maxItems": 2}, {"items": False}, {"items": third}])
        return {"type": "array", "prefixItems": [first, second]} | limits, [one, two]
    if kind == "union":
        return {"anyOf": [first, second]}, chance.choice([one, two])
    if kind == "ref":
        definitions[name := f"d{len(definitions)}"] = first
        return {"$ref": f"#/$defs/{name}"}, one
    a, b, c = chance.sample(KEYS, 3)
    if kind == "both":
        parts = [{"properties": {a: first}, "required": [a]}, {"type": "object", "properties": {b: second}}]
        return {"allOf": parts}, {a: one, b: two}
    schema = {
        "type": "object",
        "properties": {a: first, b: second},
        "required": [a, b][: chance.randrange(3)],
    }
    more, members = chance.choice(
        [
            ({}, {}),
            ({"additionalProperties": False}, {}),
            ({"additionalProperties": third}, {c: three}),
            ({"patternProperties": {"^z": third}}, {"z1": three}),
            ({"patternProperties": {"^z": third}, "additionalProperties": False}, {"z1": three}),
            ({"minProperties": 1, "required": [a]}, {}),
            ({"maxProperties": 2, "required": [a, b]}, {}),
        ]
    )
    return schema | more, {a: one, b: two} | members


def varied(value, chance, odds):
    """With its keys shuffled, and each part changed at these odds."""
    if chance.random() < odds:
        return chance.choice(STRAYS)
    if isinstance(value, list):
        items = [varied(item, chance, odds) for item in value]
        return chance.choice([items[1:], [*items, 4]]) if chance.random() < odds else items
    if isinstance(value, dict):
        value = value | ({chance.choice([*KEYS, "z2"]): 4} if chance.random() < odds else {})
        keys = chance.sample(list(value), len(value))
        return {key: varied(value[key], chance, odds) for key in keys if chance.random() >= odds}
    return value


def assert_agrees(schema, value, chance):
    grammar, relaxed = grammar_of(schema)
    assert "key_order" not in relaxed, schema
    for odds in [0] * 4 + [0.15] * 12:
        other = varied(value, chance, odds)
        fits = jsonschema.Draft202012Validator(schema).is_valid(other)
        assert admits(grammar, other) == fits or (relaxed and not fits), (fits, other, schema, relaxed)


def check(seed):
    chance, definitions = Random(seed), {}
    schema, value = random_schema(chance, chance.choice([1, 2, 2]), definitions)
    assert_agrees(({} if schema is True else schema) | {"$defs": definitions}, value, chance)


def test_it_admits_just_what_fits_with_keys_in_any_order():
    for seed in range(40):
        check(seed)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1)


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    at: tuple[float, float]
    rooms: dict[str, Cat | None]


CAT = {"kind": "cat", "lives": 4}
PAIR = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "null"}},
    "required": ["a", "b"],
}
AB = {"a": 4, "b": None}


def holding(reference, **more):
    return {"type": "object", "properties": {"p": {"$ref": reference}, "q": {"type": "null"}}, **more}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (
            Home.model_json_schema(),
            {"pet": {"kind": "dog", "friends": [{"kind": "dog"}]}, "at": [1.5, 4], "rooms": {"a": CAT}},
        ),
        (holding("#/definitions/x", definitions={"x": PAIR}) | {"$id": "urn:home"}, {"p": AB, "q": None}),
        (holding("#pair") | {"$defs": {"x": PAIR | {"$anchor": "pair"}}}, {"p": AB, "q": None}),
        (holding("urn:pair") | {"$defs": {"x": PAIR | {"$id": "urn:pair"}}}, {"p": AB, "q": None}),
        (
            holding("#/$defs/x")
            | {"$defs": {"y": {}, "x": holding("#/$defs/y") | {"$id": "urn:x", "$defs": {"y": PAIR}}}},
            {"p": {"p": AB, "q": None}, "q": None},
        ),
        (holding("#/properties/q"), {"p": None, "q": None}),
        (PAIR | {"properties": {"a": {"enum": [f"v{n}" for n in range(3000)]}}}, {"a": "v2999", "b": None}),
        ({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1}, 2**53 + 1),
        (PAIR | {"$defs": {"unused": {"required": 1, "properties": None}}}, AB),
        ({"oneOf": [PAIR, {"type": "null"}]}, AB),
        ({"type": "object", "additionalProperties": PAIR, "minProperties": 1, "maxProperties": 2}, {"a": AB}),
        ({"type": "object", "patternProperties": {"^a": PAIR}}, {"a": AB, "ab": AB}),
    ],
)
def test_schemas_as_libraries_write_them(schema, value):
    assert_agrees(schema, value, Random(0))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {str(n): {"type": "integer"} for n in range(500)}},
        {
            "anyOf": [
                {"type": "object", "properties": {key: {"const": n} for key in "789"}} for n in range(300)
            ]
        },
    ],
    ids=["keys", "alternatives"],
)
def test_a_wide_schema_can_be_followed(schema):
    grammar, relaxed = grammar_of(schema)
    assert (admits(grammar, {"9": 299, "7": 299}), admits(grammar, {"9": "a"}), relaxed) == (True, False, [])


def test_keys_too_many_to_track_keep_their_order_and_the_reply_says_so():
    assert grammar_of({"type": "object", "required": list(map(str, range(65)))})[1] == ["key_order"]
