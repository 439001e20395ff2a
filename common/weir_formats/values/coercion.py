"""Unquotes the numbers and booleans that a model wrote as strings where the schema allows no string."""

from typing import Any

from weir_formats.schema.lookups import (
    Schema,
    item_schemas,
    member_schemas,
    places_below,
    type_name,
    types_of,
)
from weir_formats.values.json_text import INVALID, parsed

_DEEPEST = 32


def fits(value: object, types: frozenset[str]) -> bool:
    kind = type_name(value)
    return kind in types or (kind == "integer" and "number" in types)


def coerced(values: list[Any], schemas: list[Any], root: Schema, depth: int = 0) -> list[Any]:
    """Values that share their schemas go together, so a long array costs one look at the schema."""
    if not schemas or depth > _DEEPEST:
        return values
    types = types_of(schemas, root)
    values = [_unquoted(value, types) if isinstance(value, str) else value for value in values]
    by_position = item_schemas(schemas, root)
    for selector, places in places_below(values, len(by_position) - 1).items():
        inner = (
            member_schemas(schemas, selector, root) if isinstance(selector, str) else by_position[selector]
        )
        results = coerced([parent[key] for parent, key in places], inner or [], root, depth + 1)
        for (parent, key), result in zip(places, results, strict=True):
            parent[key] = result
    return values


def _unquoted(text: str, types: frozenset[str]) -> object:
    if "string" in types:
        return text
    value = parsed(text)
    return value if value is not INVALID and value is not None and fits(value, types) else text
