"""Takes out of a schema what no grammar can enforce, and says what that was."""

import math
from bisect import bisect_left
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from weir_decoder.grammar.writing.branches import Root, is_inexact, size_of
from weir_formats.errors import SchemaError
from weir_formats.schema.graphs import longest_chain
from weir_formats.schema.keywords import Schema, listed, with_children, without
from weir_formats.schema.patterns import runnable
from weir_formats.schema.references import reference_to, references_in

_NEVER_ENFORCED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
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
# llguidance follows references recursively. This many levels of JSON take under half of an 8 MB stack.
_MOST_LEVELS = 1000
# Of all maps together. llguidance takes time for the square of an object's optional keys.
_MOST_LISTED_KEYS = 2000


def relaxed(schema: Schema, also: Collection[str] = ()) -> tuple[Schema, list[str]]:
    """A copy of a flat schema without those keywords, nor the ones in `also`, and the ones that it had."""
    root, found, definitions = Root(schema), dict[str, None](), Schema()
    room = _MOST_LISTED_KEYS

    def relax(part: Any) -> Any:
        nonlocal room
        if not isinstance(part, dict):
            return part
        if part.get("not") in ({}, True):
            # zod writes this for `undefined`.
            return False
        if is_inexact(only := part.get("minimum")) and only == part.get("maximum") and "const" not in part:
            # Rounded inward, these bounds would cross.
            part = without(part, "minimum", "maximum") | {"const": only}
        keys, asks_no_more = _listed_keys(part, root, room)
        room -= len(keys)
        if asks_no_more:
            part = without(part, "propertyNames")
        dropped = [key for key in part if key in _NEVER_ENFORCED or key in also or _too_large(part, key)]
        part = without(part, *dropped, *["additionalProperties"] * ("patternProperties" in dropped))
        part = with_children({key: _rounded_inward(key, value) for key, value in part.items()}, relax)
        found.update(dict.fromkeys(dropped))
        if keys:
            # The members share their schema, or maps within maps would multiply.
            if isinstance(value := part.get("additionalProperties", True), dict):
                definitions[name := f"value{len(definitions)}"] = value
                value = {"$ref": reference_to(name)}
            part |= {"properties": dict.fromkeys(keys, value), "additionalProperties": False}
        if isinstance(pattern := part.get("pattern"), str):
            part["pattern"], had_assertions = runnable(pattern)
            found.update(dict.fromkeys(["pattern"] * had_assertions))
        return part

    result = relax(without(schema, "$defs"))
    for name, part in schema.get("$defs", {}).items():
        definitions[name] = relax(part)
    if result is False:
        return {"allOf": [False]}, list(found)
    if not definitions:
        return result, list(found)
    distant = _too_distant(result, definitions)
    return result | {"$defs": definitions | dict.fromkeys(distant, True)}, [*found, *["$ref"] * bool(distant)]


def _too_distant(top: Schema, definitions: Schema) -> list[str]:
    """The definitions that must allow any value, so that no chain of references is too long."""
    leads_to, levels, nearest_first = {}, {}, [""]
    seen = {""}
    # The list grows as it is read.
    for name in nearest_first:
        found = list(references_in(definitions.get(name, top)))
        leads_to[name] = list(dict.fromkeys(target for target, _ in found))
        levels[name] = max((level for _, level in found), default=0)
        nearest_first += [target for target in leads_to[name] if target not in seen]
        seen.update(leads_to[name])

    def too_long(count: int) -> bool:
        kept = set(nearest_first[:count])
        graph = {name: [target for target in leads_to[name] if target in kept] for name in kept}
        return longest_chain(graph, levels.__getitem__) > _MOST_LEVELS

    if not too_long(len(nearest_first)):
        return []
    return nearest_first[bisect_left(range(len(nearest_first)), True, key=too_long) - 1 :]


def _listed_keys(part: Schema, root: Root, most: int) -> tuple[list[str], bool]:
    """A map whose keys are an enum is an object with those optional members, which can be enforced.

    With whether that is all that it asks of its keys.
    """
    if "propertyNames" not in part or part.keys() & {"properties", "patternProperties"}:
        return [], False
    with suppress(SchemaError, AttributeError, TypeError, ValueError):
        [branch] = root.branches(part["propertyNames"])
        # Later steps pay again for each copy of the keys.
        root.spend(8 * size_of(branch))
        [keys] = filter(None, map(listed, branch))
        if len(keys) <= most:
            return list(map(str, keys)), all(each.keys() <= {"type", "enum", "const"} for each in branch)
    return [], False


def _too_large(part: Schema, key: str) -> bool:
    return key in _LOWER + _UPPER and isinstance(part[key], int | float) and abs(part[key]) >= _INT64


def _rounded_inward(key: str, value: Any) -> Any:
    """llguidance holds a bound as a float, and the nearest one may lie outside the range."""
    if key not in _LOWER + _UPPER or not is_inexact(value) or value == _INT64 - 1:
        return value
    inward = math.inf if key in _LOWER else -math.inf
    outside = float(value) < value if key in _LOWER else float(value) > value
    return int(math.nextafter(value, inward) if outside else float(value))
