"""Unquotes the numbers and booleans that a model wrote as strings where the schema allows no string."""

from typing import Any

from weir_formats.schema.keywords import type_name
from weir_formats.schema.shapes import Shape
from weir_formats.values.json_text import INVALID, parsed

_DEEPEST = 32


def fits(value: object, types: frozenset[str]) -> bool:
    kind = type_name(value)
    return kind in types or (kind == "integer" and "number" in types)


def coerced(value: Any, shape: Shape, depth: int = 0) -> Any:
    """A list or an object is changed in place."""
    if not shape.has_schema or depth > _DEEPEST:
        return value
    if isinstance(value, str):
        value = _unquoted(value, shape.types)
    if isinstance(value, dict | list):
        for at, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, str | dict | list):
                value[at] = coerced(each, shape.inner(at), depth + 1)
    return value


def _unquoted(text: str, types: frozenset[str]) -> object:
    if "string" in types:
        return text
    value = parsed(text)
    return value if value is not INVALID and value is not None and fits(value, types) else text
