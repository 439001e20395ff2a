"""Reads a flat schema as the ways to fit it, for writing a grammar."""

from collections.abc import Callable
from itertools import product
from typing import Any

import msgspec

from weir_formats.errors import SchemaError
from weir_formats.schema.keywords import TYPES, Schema, listed, type_name, without
from weir_formats.schema.matching import Costs, Patterns
from weir_formats.schema.nodes import canonical
from weir_formats.schema.references import references_in, target_of
from weir_formats.schema.steps import OutOfSteps, Steps

# One way to fit a schema: parts with no `$ref`, `anyOf`, `oneOf` or `allOf`, all of which must hold.
Branch = list[Schema]

# Writing a grammar may read or write this many bytes of a schema, and so many times its own size.
FREE_BYTES, TIMES_ITS_SIZE = 1 << 20, 64
_MOST_BRANCHES = 1024
# Of parts that combine others, one within the next.
_DEEPEST = 400
_PLACES = ("properties", "required", "patternProperties", "prefixItems")


class Root:
    """A flat schema whose grammar is being written. Parts can multiply, so all work is paid for first."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.size = schema, size_of(schema)
        self.steps = Steps(FREE_BYTES + TIMES_ITS_SIZE * self.size)
        # The bytes of definitions that have been copied.
        self.copied = 0
        self._patterns = Patterns(Costs(), self.steps)
        # By a part's identity. Each keeps its part, so that no other can get that identity.
        self._branches: dict[int, tuple[Schema, list[Branch]]] = {}

    def spend(self, count: int, keywords: str = "$ref, allOf and anyOf") -> None:
        try:
            self.steps.spend(count)
        except OutOfSteps:
            raise SchemaError(f"the schema's {keywords} would make its grammar too large") from None

    def branches(self, schema: Schema | bool, depth: int = 0) -> list[Branch]:
        if isinstance(schema, bool):
            return [[{}]] if schema else []
        if id(schema) in self._branches:
            return self._branches[id(schema)][1]
        if depth > _DEEPEST:
            raise SchemaError("the schema is nested too deeply, or a $ref is only a reference to itself")
        found = [[without(schema, "$ref", "allOf", "anyOf", "oneOf", "$defs")]]
        if "$ref" in schema:
            found = self._both(
                found, self.branches(target_of(schema["$ref"], self.schema), depth + 1), "$ref"
            )
        for part in schema.get("allOf", ()):
            found = self._both(found, self.branches(part, depth + 1), "allOf")
        for keyword in [keyword for keyword in ("anyOf", "oneOf") if keyword in schema]:
            options = []
            for option in schema[keyword]:
                options += (more := self.branches(option, depth + 1))
                self.spend(len(more), keyword)
            found = self._both(found, options, keyword)
        self._branches[id(schema)] = schema, found
        return found

    def _both(self, left: list[Branch], right: list[Branch], keyword: str) -> list[Branch]:
        """Each of one with each of the other. A part or a branch that comes twice is kept once."""
        pairs = len(left) * len(right)
        self.spend(16 * pairs + len(right) * sum(map(len, left)) + len(left) * sum(map(len, right)), keyword)
        found: dict[frozenset[int], Branch] = {}
        for first, second in product(left, right):
            parts = {id(part): part for part in (*first, *second) if part}
            found.setdefault(frozenset(parts), list(parts.values()) or [{}])
            if len(found) > _MOST_BRANCHES:
                raise SchemaError(f"{keyword} gives a value more than {_MOST_BRANCHES} alternatives")
        return list(found.values())

    def options(self, schema: Schema) -> list[tuple[Branch, str]]:
        """Each type of value that it allows, with the branch that allows it. It pays for writing them."""
        found = []
        for branch in self.branches(schema):
            # Each key and position is looked up in each part.
            places = sum(
                len(each)
                for part in branch
                for key in _PLACES
                if isinstance(each := part.get(key), dict | list)
            )
            self.spend(size_of(branch) + 4 * places * (len(branch) - 1))
            found += [(branch, kind) for kind in types_of(branch)]
        self.spend(64 * len(found))
        return found

    def definitions_for(self, part: Schema) -> Schema:
        """Those that it leads to."""
        found, waiting = {}, [part]
        while waiting:
            self.spend(size_of(each := waiting.pop()), "$ref")
            for name, _ in references_in(each):
                if name not in found:
                    found[name] = self.schema["$defs"][name]
                    waiting.append(found[name])
        return found

    def standalone(self, part: Schema) -> Schema:
        """As a schema of its own, with its references still leading somewhere."""
        if "$defs" in part or not (definitions := self.definitions_for(part)):
            return part
        self.copied += size_of(definitions)
        return part | {"$defs": definitions}

    def member(self, branch: Branch, key: str) -> Schema:
        def pick(part: Schema) -> Any:
            found = [
                each
                for pattern, each in part.get("patternProperties", {}).items()
                if self._matches(pattern, key)
            ]
            found += [part["properties"][key]] if key in part.get("properties", ()) else []
            return (
                {"allOf": found}
                if found[1:]
                else found[0]
                if found
                else part.get("additionalProperties", True)
            )

        return subschema(branch, pick)

    def _matches(self, pattern: str, key: str) -> bool:
        try:
            return self._patterns.search(pattern, key)
        except OutOfSteps:
            raise SchemaError("the schema's patternProperties would make its grammar too large") from None


def size_of(value: object) -> int:
    return len(msgspec.json.encode(value))


def subschema(branch: Branch, pick: Callable[[Schema], Any]) -> Schema:
    """What all the parts ask of the member or item whose schema `pick` finds in each."""
    picked = {msgspec.json.encode(found): found for part in branch if (found := pick(part)) is not True}
    parts = list(picked.values()) or [{}]
    return parts[0] if len(parts) == 1 and parts[0] is not False else {"allOf": parts}


def counts(branch: Branch, of: str) -> tuple[int, int | None]:
    """The least and the most `Items` or `Properties`."""
    least = max(int(part.get(f"min{of}", 0)) for part in branch)
    return least, min((int(part[f"max{of}"]) for part in branch if f"max{of}" in part), default=None)


def is_inexact(value: object) -> bool:
    """Whether this is an integer that a float may not hold."""
    return isinstance(value, int) and abs(value) > 2**53


def common_values(branch: Branch, kind: str) -> list[Any]:
    """Those of this type that every part which lists values has."""
    first, *others = [values for values in map(listed, branch) if values is not None] or [[]]
    common = {canonical(value): value for value in first if type_name(value) == kind}
    for values in others:
        common = {text: common[text] for text in map(canonical, values) if text in common}
    return list(common.values())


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
