"""Takes out of a schema what no grammar can enforce, and says what that was."""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from weir_formats.errors import SchemaError
from weir_formats.schema.patterns import runnable
from weir_formats.schema.schemas import Schema, branches, is_inexact, listed, rewritten, without

_NEVER_ENFORCED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("not", "if", "then", "else", "$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
# llguidance enforces these in some schemas and refuses them in others.
SOMETIMES_ENFORCED = (
    ("minProperties", "maxProperties"),
    ("patternProperties",),
    ("multipleOf",),
    ("pattern",),
    _LOWER + _UPPER,
    ("minLength", "maxLength"),
)
_INT64 = 2**63


def relaxed(schema: Schema, also: Collection[str] = ()) -> tuple[Schema, list[str]]:
    """A copy without those keywords, nor the ones in `also`, and the ones that it had."""
    found: dict[str, None] = {}

    def relax(part: Schema) -> Any:
        if part.get("not") in ({}, True):
            # zod writes this for `undefined`.
            return False
        part = _with_keys_spelled_out(part, schema)
        if is_inexact(only := part.get("minimum")) and only == part.get("maximum") and "const" not in part:
            # Rounded inward, these bounds would cross.
            part = without(part, "minimum", "maximum") | {"const": only}
        dropped = [key for key in part if key in _NEVER_ENFORCED or key in also or _too_large(part, key)]
        found.update(dict.fromkeys(dropped))
        if "patternProperties" in dropped:
            dropped.append("additionalProperties")
        part = {key: _rounded_inward(key, value) for key, value in part.items() if key not in dropped}
        if isinstance(pattern := part.get("pattern"), str):
            part["pattern"], had_assertions = runnable(pattern)
            found.update(dict.fromkeys(["pattern"] * had_assertions))
        return part

    result = rewritten(schema, relax)
    return {"allOf": [False]} if result is False else result, list(found)


def _with_keys_spelled_out(part: Schema, root: Schema) -> Schema:
    """A map whose keys are an enum is an object with those optional members, which can be enforced."""
    if "propertyNames" not in part or part.keys() & {"properties", "patternProperties"}:
        return part
    with suppress(SchemaError, LookupError, TypeError, ValueError):
        [branch] = branches(part["propertyNames"], root)
        [keys] = filter(None, map(listed, branch))
        members = dict.fromkeys(map(str, keys), part.get("additionalProperties", True))
        return without(part, "propertyNames") | {"properties": members, "additionalProperties": False}
    return part


def _too_large(part: Schema, key: str) -> bool:
    return key in _LOWER + _UPPER and isinstance(part[key], int | float) and abs(part[key]) >= _INT64


def _rounded_inward(key: str, value: Any) -> Any:
    """llguidance holds a bound as a float, and the nearest one may lie outside the range."""
    if key not in _LOWER + _UPPER or not is_inexact(value) or value == _INT64 - 1:
        return value
    inward = math.inf if key in _LOWER else -math.inf
    outside = float(value) < value if key in _LOWER else float(value) > value
    return int(math.nextafter(value, inward) if outside else float(value))
