"""Schemas that ask for more than a grammar can enforce, and forced calls to tools that are not strict."""

import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from tests.decoder.grammar.test_answers import record, text
from tests.decoder.grammar.walks import admits, answering, of_request, tool
from tests.decoder.prompt.models import SMOL2
from tests.formats.models import calls, family
from weir_protocol.errors import WeirError

WHOLE = {"type": "integer"}
BIG = 2**53 + 1
PAIR = {"type": "object", "properties": {"a": WHOLE, "b": WHOLE}}


def built(dialect="hermes", **options):
    grammars = of_request(SMOL2, dialect, **options)
    return grammars.for_answer(), grammars.relaxed


@pytest.mark.parametrize(
    ("schema", "relaxed", "good", "bad"),
    [
        ({"type": "array", "items": WHOLE, "uniqueItems": True}, ["uniqueItems"], [1, 1], ["a"]),
        ({"type": "array", "items": WHOLE, "contains": {"const": 1}}, ["contains"], [2], ["a"]),
        (text(maxLength=2) | {"not": {"const": "a"}}, ["not"], "a", "abc"),
        ({"anyOf": [{"not": {}}, text()]}, [], "a", 1),
        (
            PAIR | {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
            ["if", "then"],
            {"a": 1},
            {"a": ""},
        ),
        (PAIR | {"dependentRequired": {"a": ["b"]}}, ["dependentRequired"], {"a": 1}, {"a": ""}),
        (PAIR | {"minProperties": 1}, ["minProperties"], {}, {"a": ""}),
        ({"type": "object", "minProperties": 1}, [], {"a": 1}, {}),
        (
            {"type": "object", "propertyNames": {"pattern": "^a"}, "additionalProperties": WHOLE},
            ["propertyNames"],
            {"b": 1},
            {"a": ""},
        ),
        (
            {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": WHOLE},
            [],
            {"b": 1},
            {"c": 1},
        ),
        (text(pattern=r"^(?=.*(\d|[)]))(?<!x).{3,}$"), ["pattern"], "abc", "ab"),
        (text(pattern=r"\bferry\b"), ["pattern"], "a ferry", "a boat"),
        (text(pattern=r"^(a)\1$", maxLength=3), ["pattern"], "ab", "abcd"),
        (text(pattern=r"^{[a-z[\]&]+}$"), [], "{a[]&}", "a"),
        (text(pattern=r"^\<[^]{2}\>$"), [], "<a\n>", "<a>"),
        (WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}, ["minimum"], 2**63 - 1, 2**63),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, ["maximum"], 1.5, -1),
        ({"type": "number", "minimum": 5e-324}, ["minimum"], 1.5, "a"),
        (WHOLE | {"minimum": BIG}, [], BIG + 2, BIG - 1),
        ({"const": BIG}, [], BIG, BIG - 1),
        (
            {"type": "array", "items": record(id={"enum": [BIG, 7, "x"]})},
            [],
            [{"id": BIG}, {"id": "x"}],
            [{"id": BIG - 1}],
        ),
        ({"type": "object", "properties": []}, [], {}, 1),
    ],
)
def test_what_cannot_be_enforced_is_named_and_the_rest_still_holds(schema, relaxed, good, bad):
    grammar, named = built(**answering(record(v=schema)))
    assert named == relaxed
    assert [admits(grammar, json.dumps({"v": value})) for value in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        ({"type": "strng"}, "strng"),
        (text(pattern="(a"), "bracket"),
        (text(pattern="[a"), "bracket"),
        (WHOLE | {"minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"not": {}}, "Unsatisfiable"),
        ({"$ref": "#/$defs/absent"}, "absent"),
    ],
)
def test_a_broken_schema_is_refused_only_if_it_is_strict(schema, says):
    tools = [
        tool("loose", record(v=schema)),
        tool("fine", record(n=WHOLE)),
        tool("strict", record(v=schema), True),
    ]
    with pytest.raises(WeirError, match=says) as refusal:
        of_request(tools=tools, tool_choice="required").for_block("strict")
    assert refusal.value.param == "tools[2].function.parameters"
    grammars = of_request(tools=tools[:2], tool_choice="required")
    for name, admitted in ("loose", True), ("fine", False):
        grammar, _ = grammars.for_block(name).result()
        arguments = {"v": "any"} if admitted else {"n": "x"}
        assert admits(grammar, json.dumps({"name": name, "arguments": arguments})) == admitted


class Deck(enum.Enum):
    UPPER = "upper"


class Booking(pydantic.BaseModel):
    id: uuid.UUID
    day: datetime.date
    price: Annotated[decimal.Decimal, pydantic.Field(max_digits=6, decimal_places=2)]
    tags: set[str]
    seats: dict[Deck, pydantic.PositiveInt]
    place: tuple[float, float]
    kind: Literal["car", 9007199254740993]
    link: pydantic.HttpUrl | None = None
    then: "Booking | None" = None


@pytest.mark.parametrize("name", ["hermes", "seed", "olmo", "gemma", "minimax_elements"])
def test_a_forced_call_fits_an_ordinary_pydantic_model(name):
    arguments = {
        "day": "2026-02-28",
        "id": "123e4567-e89b-12d3-a456-426614174000",
        "kind": BIG,
        "place": [1.5, 2.5],
        "price": 9.5,
        "seats": {"upper": 2},
        "tags": ["a"],
    }
    model = family(name)
    options = {"tools": [tool("book", Booking.model_json_schema())], "tool_choice": "required"}
    assert model.parse(model.turn("", "", ("book", {"x": 1})), **options).masked
    if name == "minimax_elements":
        # A tuple is written as JSON.
        arguments["place"] = "[1.5, 2.5]"
    reply = model.read(model.turn("", "", ("book", arguments)), **options)
    assert Booking.model_validate(calls(reply)[0][1]).kind == BIG
    assert reply.interventions == []


def test_a_tool_that_is_not_strict_is_written_again_with_any_arguments():
    grammar, named = of_request(tools=[tool("f", record(n=WHOLE))]).for_block("f").result()
    assert (admits(grammar, '{"name": "f", "arguments": {"x": 1}}</tool_call>'), named) == (True, [])
