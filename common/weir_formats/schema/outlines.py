"""Works out ahead what a parser asks of a schema: a value's types, and where its members and items lead."""

from contextlib import suppress
from typing import Any

from msgspec import Struct

from weir_formats.schema.keywords import ANY, OF_OTHER_KEYS, TYPE_NAMES, Schema, as_list, type_name
from weir_formats.schema.references import target_of
from weir_formats.schema.steps import OutOfSteps, Steps

# Places in every list of outlines: a value with no schema, one whose schema was not worked out, the root.
OPEN, UNKNOWN, ROOT = range(3)
_ALTERNATIVES = ("anyOf", "oneOf", "allOf", "then", "else")


class Outline(Struct, omit_defaults=True, gc=False):
    """All the parts that may apply to one value, as one. A number is the place of another outline."""

    types: frozenset[str] = ANY
    members: dict[str, int] = {}
    patterns: list[tuple[str, int]] = []
    # For a key that matches several patterns.
    any_pattern: int = OPEN
    # For any other key. None if the object has members, and this is not one.
    other: int | None = OPEN
    # By position. The last is for all later items too.
    items: tuple[int, ...] = (OPEN,)
    # If it lists members and says nothing of others: the required keys that it does not list.
    closed_but_for: frozenset[str] | None = None
    known: bool = True


def outlines_of(root: Schema, steps: Steps) -> list[Outline]:
    """Of a flat schema. Its parts may combine in very many ways, so the deepest may be left `UNKNOWN`."""
    return _Builder(root, steps).build()


class _Builder:
    def __init__(self, root: Schema, steps: Steps) -> None:
        self._root, self._steps = root, steps
        self._waiting: list[list[Schema]] = [[root]]
        self._places: dict[frozenset[int], int] = {frozenset(): OPEN}
        self._types: dict[int, frozenset[str]] = {}

    def build(self) -> list[Outline]:
        unknown = Outline(other=UNKNOWN, items=(UNKNOWN,), known=False)
        outlines = [Outline(), unknown]
        with suppress(OutOfSteps):
            # The list grows as it is read.
            for parts in self._waiting:
                outlines.append(self._outline(self._reached(parts)))
        return outlines + [unknown] * (ROOT + len(self._waiting) - len(outlines))

    def _place(self, schemas: list[Any]) -> int:
        parts = {id(part): part for part in schemas if isinstance(part, dict)}
        if (key := frozenset(parts)) not in self._places:
            self._places[key] = ROOT + len(self._waiting)
            self._waiting.append(list(parts.values()))
        return self._places[key]

    def _reached(self, parts: list[Schema]) -> list[Schema]:
        """These and all that they refer to or combine, each once."""
        stack: list[Any] = list(parts)
        found: dict[int, Schema] = {}
        while stack:
            self._steps.spend(1)
            if isinstance(part := stack.pop(), dict) and id(part) not in found:
                found[id(part)] = part
                stack += [target_of(part["$ref"], self._root)] if "$ref" in part else []
                stack += [
                    each for keyword in _ALTERNATIVES if keyword in part for each in as_list(part[keyword])
                ]
        return list(found.values())

    def _outline(self, parts: list[Schema]) -> Outline:
        self._steps.spend(16 + 2 * len(parts))
        for part in parts:
            if id(part) not in self._types:
                self._types[id(part)] = _own_types(part)
        members, patterns = self._by_name(parts, "properties"), self._by_name(parts, "patternProperties")
        others = [
            part["additionalProperties"]
            for part in parts
            if part.get("additionalProperties", False) is not False
        ]
        declares = any(isinstance(part.get("properties"), dict) for part in parts)
        return Outline(
            frozenset().union(*(self._types[id(part)] for part in parts)) or ANY,
            {key: self._place(schemas) for key, schemas in members.items()},
            [(pattern, self._place(schemas)) for pattern, schemas in patterns.items()],
            self._place([each for schemas in patterns.values() for each in schemas]),
            None if declares and not others else self._place(others),
            self._items(parts),
            self._required(parts).difference(members) if members and not any(map(_is_open, parts)) else None,
        )

    def _by_name(self, parts: list[Schema], keyword: str) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for part in parts:
            if isinstance(named := part.get(keyword), dict):
                self._pay_for(list(named))
                for name, schema in named.items():
                    found.setdefault(name, []).append(schema)
        return found

    def _required(self, parts: list[Schema]) -> frozenset[str]:
        keys = [key for part in parts for key in self._pay_for(as_list(part.get("required", [])))]
        return frozenset(key for key in keys if isinstance(key, str))

    def _pay_for(self, names: list[Any]) -> list[Any]:
        """Each outline that has a name holds a copy of it."""
        self._steps.spend(sum(4 + len(name) if isinstance(name, str) else 2 for name in names))
        return names

    def _items(self, parts: list[Schema]) -> tuple[int, ...]:
        by_position: dict[int, list[Any]] = {}
        for part in parts:
            for at, schema in enumerate(self._pay_for(as_list(part.get("prefixItems", [])))):
                by_position.setdefault(at, []).append(schema)
        return *map(self._place, by_position.values()), self._place([part.get("items") for part in parts])


def _is_open(part: Schema) -> bool:
    """Whether it speaks of keys that are not listed, or has any object as an alternative."""
    options = [each for keyword in ("anyOf", "oneOf") if keyword in part for each in as_list(part[keyword])]
    any_object = "properties" not in part and any(each in ({}, True, {"type": "object"}) for each in options)
    return any_object or not part.keys().isdisjoint(OF_OTHER_KEYS)


def _own_types(part: Schema) -> frozenset[str]:
    names = {
        TYPE_NAMES[name] for name in as_list(part.get("type")) if isinstance(name, str) and name in TYPE_NAMES
    }
    if "const" in part:
        names.add(type_name(part["const"]))
    if "enum" in part:
        names.update(map(type_name, as_list(part["enum"])))
    if not names:
        names = {name for keyword, name in (("properties", "object"), ("items", "array")) if keyword in part}
    return frozenset(names | {"null"} if names and part.get("nullable") else names)
