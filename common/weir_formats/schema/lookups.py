"""The JSON types that a tool's schema allows for an argument. A schema may be malformed in any way."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_MOST_PATTERNS = 16
# Visits to parts of a schema in one search for an undeclared key, beyond a few for each value.
_MOST_STEPS, _FREE_STEPS = 20_000, 16
# The keywords that say something of keys that `properties` does not list.
OF_OTHER_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames")
_CONDITIONAL = ("then", "else")
_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    dict: "object",
    list: "array",
    type(None): "null",
}
ANY = frozenset(_NAMES.values())
STRING = frozenset({"string"})
# Schemas written by hand often have Python's names for the types.
TYPE_NAMES = {name: name for name in ANY} | {kind.__name__: name for kind, name in _NAMES.items()}


def type_name(value: object) -> str:
    return _NAMES[type(value)]


def member_schemas(parents: list[Any], key: str, root: Schema) -> list[Any] | None:
    """The schemas of one member of an object. None if the object has members, and this is not one."""
    objects = list(_branches(parents, root))
    declared = [node["properties"] for node in objects if isinstance(node.get("properties"), dict)]
    patterns = (
        item
        for node in objects
        if isinstance(node.get("patternProperties"), dict)
        for item in node["patternProperties"].items()
    )
    schemas = (
        [properties[key] for properties in declared if key in properties]
        or [schema for pattern, schema in islice(patterns, _MOST_PATTERNS) if key_matcher(pattern)(key)]
        or [node["additionalProperties"] for node in objects if node.get("additionalProperties")]
    )
    return None if declared and not schemas else schemas


def undeclared_key(arguments: dict[str, Any], root: Schema) -> bool | None:
    """Whether an object has another key than those listed, where its schema says nothing of others.

    None if that takes too long to find out.
    """
    steps = 0
    # Values that share their schemas go together, so a long array costs one look at the schema.
    groups: list[tuple[list[Any], list[Any]]] = [([arguments], [root])]
    while groups:
        values, schemas = groups.pop()
        by_position = item_schemas(schemas, root) if any(isinstance(v, list) for v in values) else []
        places = places_below(values, len(by_position) - 1)
        members = [key for key in places if isinstance(key, str)]
        if members and (listed := _only_keys(schemas, root)) and not listed.issuperset(members):
            return True
        size = sum(1 for _ in islice(_branches(schemas, root), _FREE_STEPS, None))
        steps += size + sum(map(len, by_position[_FREE_STEPS:]))
        for key, inner in places.items():
            if nested := [parent[at] for parent, at in inner if isinstance(parent[at], dict | list)]:
                if (steps := steps + size * isinstance(key, str)) > _MOST_STEPS:
                    return None
                below = member_schemas(schemas, key, root) if isinstance(key, str) else by_position[key]
                groups.append((nested, below or []))
    return False


def places_below(values: list[Any], last: int) -> dict[str | int, list[tuple[Any, Any]]]:
    """Of the values one level down, by the key, or the position up to `last`, that selects their schemas."""
    places: dict[str | int, list[tuple[Any, Any]]] = {}
    for value in values:
        for at in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            places.setdefault(at if isinstance(at, str) else min(at, last), []).append((value, at))
    return places


def _only_keys(schemas: list[Any], root: Schema) -> set[str]:
    """All that an object may have, or none if its schema lists none, or speaks of others."""
    listed: set[str] = set()
    required: set[str] = set()
    for node in _branches(schemas, root):
        if not node.keys().isdisjoint(OF_OTHER_KEYS):
            return set()
        if isinstance(properties := node.get("properties"), dict):
            listed.update(properties)
        required.update(key for key in _listed(node.get("required")) if isinstance(key, str))
        for option in (*_listed(node.get("anyOf")), *_listed(node.get("oneOf"))):
            if "properties" not in node and option in ({}, True, {"type": "object"}):
                return set()
    return listed and listed | required


def item_schemas(parents: list[Any], root: Schema) -> list[list[Any]]:
    """The schemas of an array's items by position. The last entry is for all later items too."""
    arrays = list(_branches(parents, root))
    tuples = [
        node[keyword]
        for node in arrays
        for keyword in ("prefixItems", "items")
        if isinstance(node.get(keyword), list)
    ]
    rest = [node["items"] for node in arrays if isinstance(node.get("items"), dict)]
    longest = max(map(len, tuples), default=0)
    return [[each[at] for each in tuples if at < len(each)] for at in range(longest)] + [rest]


def types_of(schemas: list[Any], root: Schema) -> frozenset[str]:
    """A schema that leaves the type open allows any."""
    return frozenset(name for node in _branches(schemas, root) for name in _own_types(node)) or ANY


@lru_cache(maxsize=256)
def key_matcher(pattern: str) -> Callable[[str], bool]:
    """Pydantic's engine takes linear time, where `re` could be made to hold up every stream."""
    # Imported here, so that the engine's GPU tests run on a machine without it.
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:
        return lambda key: False


def _branches(schemas: list[Any], root: Schema) -> Iterator[Schema]:
    """These schemas and all that they refer to or combine, each once."""
    stack, seen = list(schemas), set()
    while stack:
        node = stack.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            stack.append(resolve(node.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf", *_CONDITIONAL):
                stack.extend(_listed(node.get(keyword)))


def resolve(reference: object, root: Schema) -> Any:
    """What a path such as `#/$defs/a` leads to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(node) else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _own_types(node: Schema) -> list[str]:
    names = [
        TYPE_NAMES[name] for name in _listed(node.get("type")) if isinstance(name, str) and name in TYPE_NAMES
    ]
    if "const" in node:
        names.append(type_name(node["const"]))
    if "enum" in node:
        names += map(type_name, _listed(node["enum"]))
    if not names:
        names = [name for keyword, name in (("properties", "object"), ("items", "array")) if keyword in node]
    return [*names, "null"] if names and node.get("nullable") else names
