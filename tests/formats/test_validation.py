"""Which keyword a call's arguments fail."""

import weakref

import pytest

from weir_formats.schema.prepared import prepared
from weir_formats.schema.validation import call_fault, validator_for

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


REFERRING = record(p={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(city=TEXT)}}
EITHER = {"anyOf": [record(kind={"const": "a"}, s=TEXT, t=TEXT), record(kind={"const": "b"}, n=WHOLE)]}


@pytest.mark.parametrize(
    ("schema", "arguments", "keyword"),
    [
        (record(a=TEXT, n=WHOLE), {"n": 1, "a": ""}, None),
        (record(a=TEXT), {}, "required"),
        (record(a=TEXT), {"a": 1}, "type"),
        (record(a=TEXT), [], "syntax"),
        (record(a={"enum": ["x"]}), {"a": "y"}, "enum"),
        (record(a={"const": [2**60 + 1]}), {"a": [2**60]}, "const"),
        (record(a=TEXT | {"pattern": r"^(?=.*\d)"}), {"a": "x"}, "pattern"),
        (record(a=TEXT | {"pattern": r"^{a}\Z"}), {"a": "{a}"}, None),
        (record(a=TEXT | {"format": "date"}), {"a": "2023-02-29"}, "format"),
        (record(a=TEXT | {"format": "path"}), {"a": ""}, None),
        (record(a={"type": "array", "uniqueItems": True}), {"a": [1, 1]}, "uniqueItems"),
        (record(a={"oneOf": [TEXT, WHOLE]}), {"a": None}, "oneOf"),
        (record(pattern=TEXT, title=TEXT), {"pattern": "("}, "required"),
        (REFERRING, {"p": {"city": "Oban"}}, None),
        (REFERRING, {"p": {"city": 1}}, "type"),
        # Keys that are not listed.
        (record(a=TEXT), {"a": "", "b": 1}, "additionalProperties"),
        (REFERRING, {"p": {"city": "", "b": 1}}, "additionalProperties"),
        (record(a={"items": record(n=WHOLE)}), {"a": [{"n": 1}, {"n": 1, "m": 1}]}, "additionalProperties"),
        (record(a=TEXT) | {"additionalProperties": {}}, {"a": "", "b": 1}, None),
        ({"allOf": [record(a=TEXT), record(b=TEXT)]}, {"a": "", "b": ""}, None),
        (record(a={"anyOf": [record(n=WHOLE), {"type": "object"}]}), {"a": {"b": 1}}, None),
        (record(a={"type": "object"}), {"a": {"b": 1}}, None),
        (record(), {"b": 1}, None),
        (None, {"b": 1}, None),
        # Older drafts, and habits.
        (record(a={"type": "float"}) | {"type": "dict"}, {"a": "x"}, "type"),
        (record(a={"type": "any", "required": True, "description": None}, n=WHOLE), {"a": 1}, "required"),
        (record(a=TEXT | {"nullable": True}), {"a": None}, None),
        (record(a={"items": [TEXT, WHOLE]}), {"a": ["", ""]}, "type"),
        (record(a={"minimum": 1, "exclusiveMinimum": True}), {"a": 1}, "exclusiveMinimum"),
    ],
)
def test_the_keyword_that_fails(schema, arguments, keyword):
    assert call_fault(schema, arguments) == keyword


@pytest.mark.parametrize(
    ("schema", "so_far", "keyword"),
    [
        (record(a=TEXT, n=WHOLE), {"a": "x"}, None),
        (record(a=TEXT, n=WHOLE), {"n": "x"}, "type"),
        (record(a=record(s=TEXT, t=TEXT), b=TEXT), {"a": {"s": "x"}}, None),
        (record(a=record(s=TEXT, t=TEXT), b=TEXT), {"a": {"s": "x"}, "b": "x"}, "required"),
        (EITHER, {"kind": "a", "s": "x"}, None),
        (EITHER, {"kind": "c", "s": "x"}, "anyOf"),
    ],
)
def test_unfinished_arguments_fail_only_where_more_cannot_help(schema, so_far, keyword):
    assert validator_for(schema).check_arguments(so_far, 0, unfinished=True).fault == keyword


@pytest.mark.parametrize("keyword", ["allOf", "anyOf", "oneOf"])
def test_references_that_double_at_each_level_are_checked_to_the_end(keyword):
    links = {
        f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}", "minLength": m} for m in (0, 1)]} for n in range(60)
    }
    schema = validator_for(record(a={"$ref": "#/$defs/d0"}) | {"$defs": links | {"d60": TEXT}})
    assert schema.check_arguments({"a": 1}, 8) == ("type" if keyword == "allOf" else keyword, False, False)


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        (record(a={"type": "strng"}), "strng"),
        (record(a={"$ref": "#/$defs/absent"}), "absent"),
        (record(a={"$ref": "file:///schema.json"}), "schema.json"),
        (record(a=TEXT | {"pattern": "(a"}), "bracket"),
        (TEXT, "object"),
    ],
)
def test_a_malformed_strict_schema_names_its_fault(schema, says):
    assert says in prepared(schema, strict=True).fault


def test_a_schema_is_freed_after_its_check():
    schema = validator_for(REFERRING)
    assert schema.check_arguments({"p": {"city": 1}}, 0).fault == "type"
    left = weakref.ref(schema)
    del schema
    assert left() is None
