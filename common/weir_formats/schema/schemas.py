"""Reading JSON schemas."""

from collections.abc import Callable
from itertools import product
from typing import Any, cast

from weir_formats.errors import SchemaError
from weir_formats.schema.lookups import key_matcher, resolve, type_name
from weir_formats.schema.spellings import in_current_draft
from weir_formats.schema.string_formats import FORMATS

Schema = dict[str, Any]
# One way to fit a schema: parts with no `$ref`, `anyOf`, `oneOf` or `allOf`, all of which must hold.
Branch = list[Schema]

TYPES = ("string", "null", "boolean", "integer", "number", "array", "object")
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
# llguidance refuses these keywords even where they ask for nothing.
_VACUOUS: tuple[tuple[str, object], ...] = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
)
_MOST_BRANCHES = 1024
# llguidance follows references recursively, and overflows its stack somewhere past 1,000 levels.
_MAX_REFERENCE_DEPTH = 1000
_NUDGE = 1e-7


def rewritten(schema: Any, change: Callable[[Schema], object]) -> Any:
    """A copy with `change` applied to every subschema."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in NESTED:
            copy[key] = rewritten(value, change)
        elif key in BY_NAME and isinstance(value, dict):
            copy[key] = {name: rewritten(item, change) for name, item in value.items()}
    return change(copy)


def subschemas(schema: Schema) -> list[Schema]:
    found: list[Schema] = []
    rewritten(schema, found.append)
    return found


def without(part: Schema, *keywords: str) -> Schema:
    return {key: value for key, value in part.items() if key not in keywords}


def tidied(schema: Schema) -> Schema:
    """The schema in a form that llguidance accepts and enforces exactly."""

    def tidy(part: Schema) -> Schema:
        part = {key: value for key, value in in_current_draft(part).items() if (key, value) not in _VACUOUS}
        return part | _tightenings(part)

    return cast(Schema, rewritten(schema, tidy))


def _tightenings(part: Schema) -> Schema:
    """Extra keywords that close two gaps in llguidance.

    It admits 29 February in any year, and it admits an integer exclusive bound of a range narrower than 1.
    """
    added: Schema = {}
    if part.get("format") in ("date", "date-time") and "pattern" not in part:
        added["pattern"] = f"^{FORMATS['date']}"
    low = part.get("exclusiveMinimum", part.get("minimum"))
    high = part.get("exclusiveMaximum", part.get("maximum"))
    if not isinstance(low, int | float) or not isinstance(high, int | float):
        return added
    if -1 / _NUDGE < low < high < 1 / _NUDGE and high - low < 1:
        for key, bound, nudge in (("exclusiveMinimum", low, _NUDGE), ("exclusiveMaximum", high, -_NUDGE)):
            if key in part and bound % 1 == 0:
                added[key] = bound + nudge
    return added


def check_references(schema: Schema) -> None:
    if _reference_depth(schema) > _MAX_REFERENCE_DEPTH:
        raise SchemaError("the schema refers to too many definitions; about 200 is the most")


def _reference_depth(schema: Schema) -> int:
    """An upper bound on the nesting depth that following each `$ref` once can reach."""
    deepest: dict[tuple[int, str], int] = {}
    stack: list[tuple[object, int, int]] = [(schema, 1, 0)]
    while stack:
        node, depth, base = stack.pop()
        if isinstance(node, dict):
            # Below an id, the same reference means another place.
            base = id(node) if isinstance(node.get("$id", node.get("id")), str) else base
            if isinstance(target := node.get("$ref"), str):
                deepest[base, target] = max(depth, deepest.get((base, target), 0))
            node = list(node.values())
        if isinstance(node, list):
            stack += [(child, depth + 1, base) for child in node]
    return sum(deepest.values())


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with its references still leading somewhere."""
    references = []

    def repoint(node: Schema) -> Schema:
        if isinstance(target := node.get("$ref"), str):
            references.append(target)
            return node | {"$ref": f"#/$defs/root{target[1:]}"}
        return node

    moved: Schema = rewritten(part, repoint)
    if not references:
        return moved
    return moved | {"$defs": {"root": rewritten(without(root, "$id"), repoint)}}


def branches(schema: Schema | bool, root: Schema) -> list[Branch]:
    if isinstance(schema, bool):
        return [[]] if schema else []
    factors = [[[without(schema, *_COMBINING)]]]
    if "$ref" in schema:
        if (target := resolve(schema["$ref"], root)) is None:
            raise SchemaError(f"the reference {schema['$ref']!r} is no path to a part of the schema")
        factors.append(branches(target, root))
    factors += [branches(part, root) for part in schema.get("allOf", ())]
    for key in ("anyOf", "oneOf"):
        if key in schema:
            factors.append([branch for option in schema[key] for branch in branches(option, root)])
    found: list[Branch] = [[]]
    for factor in factors:
        if len(found) * len(factor) > _MOST_BRANCHES:
            raise SchemaError(f"a value has more than {_MOST_BRANCHES} alternatives")
        found = [left + right for left, right in product(found, factor)]
    return found


def subschema(branch: Branch, pick: Callable[[Schema], Any]) -> Schema:
    """What all the parts ask of the member or item whose schema `pick` finds in each."""
    parts = [found for part in branch if (found := pick(part)) is not True] or [{}]
    return parts[0] if len(parts) == 1 and parts[0] is not False else {"allOf": parts}


def member(branch: Branch, key: str) -> Schema:
    def pick(part: Schema) -> Any:
        found = [
            each for pattern, each in part.get("patternProperties", {}).items() if key_matcher(pattern)(key)
        ]
        found += [part["properties"][key]] if key in part.get("properties", ()) else []
        return (
            {"allOf": found} if found[1:] else found[0] if found else part.get("additionalProperties", True)
        )

    return subschema(branch, pick)


def counts(branch: Branch, of: str) -> tuple[int, int | None]:
    """The least and the most `Items` or `Properties`."""
    least = max(int(part.get(f"min{of}", 0)) for part in branch)
    return least, min((int(part[f"max{of}"]) for part in branch if f"max{of}" in part), default=None)


def is_inexact(value: object) -> bool:
    """Whether this is an integer that a float may not hold."""
    return isinstance(value, int) and abs(value) > 2**53


def listed(part: Schema) -> list[Any] | None:
    """The only values allowed, if the part lists them."""
    return [part["const"]] if "const" in part else part.get("enum")


def common_values(branch: Branch, kind: str) -> list[Any]:
    """Those of this type that every part which lists values has."""
    first, *others = [values for values in map(listed, branch) if values is not None] or [[]]
    return [value for value in first if type_name(value) == kind and all(value in each for each in others)]


def types_of(branch: Branch) -> list[str]:
    """The types that a branch allows. `number` comes with `integer`."""
    allowed = set(TYPES)
    for part in branch:
        named = part.get("type", TYPES)
        named = {named} if isinstance(named, str) else set(named)
        allowed &= named | ({"integer"} if "number" in named else set())
        if (values := listed(part)) is not None:
            allowed &= set(map(type_name, values))
    return [name for name in TYPES if name in allowed]
