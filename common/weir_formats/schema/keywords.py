"""JSON Schema's keywords and types, and where a part holds other parts. A schema may be malformed."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
# The keywords that say something of keys that `properties` does not list.
OF_OTHER_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames")
# In the order in which they are checked, which decides the one that a reply names.
CHECKED = (
    *("type", "const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "required"),
    *("dependentRequired", "pattern", "format", "uniqueItems", "properties", "patternProperties"),
    *("additionalProperties", "propertyNames", "items", "prefixItems", "contains", "minContains"),
    *("maxContains", "dependencies", "dependentSchemas", "allOf", "$ref", "$dynamicRef", "anyOf", "oneOf"),
    *("not", "if", "then", "else", "unevaluatedProperties", "unevaluatedItems"),
)
KEYWORDS = frozenset({*CHECKED, "additionalItems", "nullable", "$recursiveRef"})
# These hold a part or a list of parts, and those hold parts by name.
NESTED = frozenset(
    {
        *("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"),
        *(
            "propertyNames",
            "contains",
            "not",
            "if",
            "then",
            "else",
            "unevaluatedItems",
            "unevaluatedProperties",
        ),
    }
)
BY_NAME = frozenset({"properties", "patternProperties", "dependencies", "dependentSchemas"})
TYPES = ("string", "null", "boolean", "integer", "number", "array", "object")
NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    dict: "object",
    list: "array",
    type(None): "null",
}
ANY = frozenset(NAMES.values())
STRING = frozenset({"string"})
# Schemas written by hand often have Python's names for the types.
TYPE_NAMES = {name: name for name in ANY} | {kind.__name__: name for kind, name in NAMES.items()}


def type_name(value: object) -> str:
    return NAMES[type(value)]


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def listed(part: Schema) -> list[Any] | None:
    """The only values allowed, if the part lists them."""
    return [part["const"]] if "const" in part else part.get("enum")


def without(part: Schema, *keywords: str) -> Schema:
    return {key: value for key, value in part.items() if key not in keywords}


def children(part: Schema) -> list[Schema]:
    """The parts right inside it, but for definitions, and for `true` and `false`."""
    found: list[Any] = []
    for key, value in part.items():
        if key in NESTED:
            found += as_list(value)
        elif key in BY_NAME and isinstance(value, dict):
            found += value.values()
    return [each for each in found if isinstance(each, dict)]


def with_children(
    part: Schema, change: Callable[[Any], object], kinds: type | tuple[type, ...] = dict
) -> Schema:
    """A copy in which `change` has replaced each of its children of these kinds."""
    copy = dict(part)
    for key, value in part.items():
        if key in NESTED and isinstance(value, list):
            copy[key] = [change(each) if isinstance(each, kinds) else each for each in value]
        elif key in NESTED and isinstance(value, kinds):
            copy[key] = change(value)
        elif key in BY_NAME and isinstance(value, dict):
            copy[key] = {
                name: change(each) if isinstance(each, kinds) else each for name, each in value.items()
            }
    return copy


def rewritten(schema: Schema, change: Callable[[Schema], Any]) -> Any:
    """A copy with `change` applied to every part and definition, innermost first."""
    copy = with_children(schema, lambda part: rewritten(part, change))
    for key in DEFINITIONS:
        if isinstance(parts := copy.get(key), dict):
            copy[key] = {
                name: rewritten(each, change) if isinstance(each, dict) else each
                for name, each in parts.items()
            }
    return change(copy)


def subschemas(schema: Schema) -> list[Schema]:
    found: list[Schema] = []
    rewritten(schema, found.append)
    return found
