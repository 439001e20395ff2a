"""The JSON types that a tool's schema allows for an argument. A schema may be malformed in any way."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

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
_ALIASES = {name: name for name in ANY} | {kind.__name__: name for kind, name in _NAMES.items()}


def type_name(value: object) -> str:
    return _NAMES[type(value)]


def types_of(root: Schema | None, key: str) -> frozenset[str]:
    """An argument that the tool does not have is a string; one that it leaves open may be anything."""
    if root is None:
        return STRING
    objects = list(_branches([root], root))
    declared = [node["properties"] for node in objects if isinstance(node.get("properties"), dict)]
    schemas = [properties[key] for properties in declared if key in properties]
    schemas = schemas or [
        node["additionalProperties"] for node in objects if node.get("additionalProperties")
    ]
    if declared and not schemas:
        return STRING
    return frozenset(name for node in _branches(schemas, root) for name in _own_types(node)) or ANY


def _branches(schemas: list[Any], root: Schema) -> Iterator[Schema]:
    """These schemas and all that they refer to or combine, each once."""
    stack, seen = list(schemas), set()
    while stack:
        node = stack.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            stack.append(_target(node.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                stack.extend(_listed(node.get(keyword)))


def _target(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _own_types(node: Schema) -> list[str]:
    names = [
        _ALIASES[name] for name in _listed(node.get("type")) if isinstance(name, str) and name in _ALIASES
    ]
    if "const" in node:
        names.append(type_name(node["const"]))
    if "enum" in node:
        names += map(type_name, _listed(node["enum"]))
    if not names:
        names = [name for keyword, name in (("properties", "object"), ("items", "array")) if keyword in node]
    return [*names, "null"] if names and node.get("nullable") else names
