"""Checks a value against a table of nodes, as draft 2020-12 says, and pays for each step.

No library can stop in the middle of a check, and a few references can make one take years.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import msgspec

from weir_formats.schema.keywords import NAMES
from weir_formats.schema.matching import has_format
from weir_formats.schema.nodes import NOTHING, Node, canonical
from weir_formats.schema.steps import OutOfSteps, Steps

# Nodes within nodes. Each takes up to three of Python's frames.
_DEEPEST = 200
_UNSEEN = "?"

# The keyword that fails, if any.
Fault = str | None


class Check:
    """Of one value. Where a part of it is `growing`, its last member at each depth may yet get more."""

    def __init__(self, nodes: list[Node], steps: Steps, search: Callable[[str, str], bool]) -> None:
        self._nodes, self._spend, self._search = nodes, steps.spend, search
        # So that a node that is reached in many ways is checked once.
        self._faults: dict[tuple[int, int, bool], Fault] = {}
        self._depth = 0
        # Some value has matched several alternatives of a `oneOf`.
        self.ambiguous = False
        # A pattern that cost too much was taken to match, and a match may have counted against the value.
        self.skipped = self.negated = False

    def fault(self, place: int, value: Any, growing: bool = False) -> Fault:
        node, key = self._nodes[place], (place, id(value), growing)
        self._spend(2 + len(node))
        if (fault := self._faults.get(key, _UNSEEN)) is not _UNSEEN:
            return fault
        if self._depth >= _DEEPEST:
            raise OutOfSteps
        self._depth += 1
        rules, fault = _RULES[type(value)], None
        for keyword in node:
            if (rule := rules.get(keyword)) and (fault := rule(self, node, keyword, value, growing)):
                break
        self._depth -= 1
        self._faults[key] = fault
        return fault

    def _false(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        return keyword

    def _type(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        name, allowed = NAMES[type(value)], node[keyword]
        if name in allowed or (name == "integer" and "number" in allowed):
            return None
        return None if name == "number" and "integer" in allowed and value.is_integer() else keyword

    def _listed(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        return None if self._canonical(value) in node[keyword] else keyword

    def _canonical(self, value: Any) -> str:
        self._spend(len(value) // 256 if isinstance(value, str) else 4 + len(msgspec.json.encode(value)) // 4)
        return canonical(value)

    def _bound(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        return None if _BOUNDS[keyword](value, node[keyword]) else keyword

    def _multiple(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        # As decimals, so that 0.3 is a multiple of 0.1.
        texts = repr(value), repr(node[keyword])
        self._spend(32 + sum(map(len, texts)))
        return keyword if Fraction(texts[0]) % Fraction(texts[1]) else None

    def _least(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        return None if len(value) >= node[keyword] or (growing and keyword != "minLength") else keyword

    def _most(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        return None if len(value) <= node[keyword] else keyword

    def _pattern(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        try:
            return None if self._search(node[keyword], value) else keyword
        except OutOfSteps:
            self.skipped = True
            return None

    def _format(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        self._spend(8 + len(value) // 4)
        return None if has_format(node[keyword], value) else keyword

    def _required(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        return None if growing else self._lacks(node[keyword], value)

    def _lacks(self, keys: list[str], value: dict[str, Any]) -> Fault:
        self._spend(min(len(keys), len(value)) // 4)
        return None if all(map(value.__contains__, keys)) else "required"

    def _dependents(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        for key in self._shared(node[keyword], value):
            if isinstance(wanted := node[keyword][key], int):
                fault = self.fault(wanted, value, growing)
            else:
                fault = None if growing else self._lacks(wanted, value)
            if fault:
                return fault
        return None

    def _shared(self, named: dict[str, Any], value: dict[str, Any]) -> Iterator[str]:
        """The keys that both have."""
        fewer, more = (named, value) if len(named) < len(value) else (value, named)
        self._spend(1 + len(fewer) // 4)
        return filter(more.__contains__, fewer)

    def _inside(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        """For the keywords that give members or items a schema."""
        last = growing and value and (next(reversed(value)) if isinstance(value, dict) else len(value) - 1)
        for at, place in self._covered(node, keyword, value, growing):
            if fault := self.fault(place, value[at], growing and at == last):
                whole = keyword.startswith("unevaluated") or (keyword, place) == (
                    "additionalProperties",
                    NOTHING,
                )
                return keyword if whole else fault
        return None

    def _covered(self, node: Node, keyword: str, value: Any, growing: bool) -> Iterable[tuple[Any, int]]:
        """The keys or positions that a keyword applies to, each with the node for it."""
        given = node[keyword]
        if keyword == "properties":
            return ((key, given[key]) for key in self._shared(given, value))
        if keyword == "prefixItems":
            return zip(range(len(value)), given, strict=False)
        if keyword == "items":
            return ((at, given) for at in range(len(node.get("prefixItems", ())), len(value)))
        self._spend(1 + len(value))
        if keyword == "contains":
            return [(at, given) for at, item in enumerate(value) if not self.fault(given, item)]
        if keyword == "patternProperties":
            return ((key, given[each]) for key in value for each in given if self._search(each, key))
        if keyword == "additionalProperties":
            named, patterns = node.get("properties", ()), node.get("patternProperties", ())
            others = (key for key in value if key not in named)
            return ((key, given) for key in others if not any(self._search(each, key) for each in patterns))
        seen = self._evaluated(node, keyword, value, growing)
        return ((at, given) for at in _places_in(value) if at not in seen)

    def _evaluated(self, top: Node, unevaluated: str, value: Any, growing: bool) -> set[Any]:
        """What this node, and those that the value passes in its place, have given a schema."""
        seen: set[Any] = set()
        stack, met = [top], {id(top)}
        while stack:
            node = stack.pop()
            self._spend(8 + len(node))
            if unevaluated in node and node is not top:
                return set(_places_in(value))
            for keyword in node.keys() & _COVERING[unevaluated]:
                found = [at for at, _ in self._covered(node, keyword, value, growing)]
                self._spend(len(found))
                seen.update(found)
            for place in self._in_place(node, value):
                if not self.fault(place, value, growing) and id(inner := self._nodes[place]) not in met:
                    met.add(id(inner))
                    stack.append(inner)
        return seen

    def _in_place(self, node: Node, value: Any) -> Iterator[int]:
        yield from (node[keyword] for keyword in ("$ref", "$dynamicRef") if keyword in node)
        yield from node.get("allOf", ())
        for keyword in node.keys() & {"anyOf", "oneOf"}:
            yield from self._candidates(node[keyword], value)
        if "if" in node:
            branch = ("else",) if self.fault(node["if"], value) else ("if", "then")
            yield from (node[keyword] for keyword in branch if keyword in node)
        if isinstance(value, dict):
            dependents = node.get("dependentSchemas", {})
            yield from (dependents[key] for key in self._shared(dependents, value))

    def _names(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        for key in value:
            if self.fault(node[keyword], key):
                return keyword
        return None

    def _unique(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        if not node[keyword]:
            return None
        self._spend(len(value))
        return keyword if len(set(map(self._canonical, value))) < len(value) else None

    def _contains(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        if growing:
            return None
        self.negated |= "maxContains" in node
        count = 0
        for item in value:
            count += not self.fault(node[keyword], item)
        if count < node.get("minContains", 1):
            return "minContains" if "minContains" in node else keyword
        return "maxContains" if count > node.get("maxContains", count) else None

    def _all(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        for place in node[keyword] if keyword == "allOf" else [node[keyword]]:
            if fault := self.fault(place, value, growing):
                return fault
        return None

    def _alternatives(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        matched = False
        for place in self._candidates(node[keyword], value):
            if not self.fault(place, value, growing):
                if keyword == "anyOf" or growing:
                    return None
                if matched:
                    self.ambiguous = self.negated = True
                    return keyword
                matched = True
        return None if matched else keyword

    def _candidates(self, alternatives: list[Any], value: Any) -> Iterator[int]:
        places, index = alternatives
        if index:
            key, by_value, rest = index
            if key is None or (isinstance(value, dict) and key in value):
                yield from by_value.get(self._canonical(value if key is None else value[key]), ())
                places = rest
        yield from places

    def _not(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        self.negated = True
        return None if self.fault(node[keyword], value) else keyword

    def _if(self, node: Node, keyword: str, value: Any, growing: bool) -> Fault:
        self.negated = True
        branch = "else" if self.fault(node[keyword], value) else "then"
        return self.fault(node[branch], value, growing) if branch in node else None


def _places_in(value: Any) -> Iterable[Any]:
    return value if isinstance(value, dict) else range(len(value))


_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_COVERING = {
    "unevaluatedProperties": {"properties", "patternProperties", "additionalProperties"},
    "unevaluatedItems": {"prefixItems", "items", "contains"},
}
_Rules = dict[str, Callable[[Check, Node, str, Any, bool], Fault]]
_OF_ANY: _Rules = {
    "false": Check._false,
    "type": Check._type,
    "not": Check._not,
    "if": Check._if,
    **dict.fromkeys(("const", "enum"), Check._listed),
    **dict.fromkeys(("allOf", "$ref", "$dynamicRef"), Check._all),
    **dict.fromkeys(("anyOf", "oneOf"), Check._alternatives),
}
_OF_NUMBERS: _Rules = {**_OF_ANY, "multipleOf": Check._multiple, **dict.fromkeys(_BOUNDS, Check._bound)}
# The keywords that apply to each type of value.
_RULES: dict[type, _Rules] = {
    type(None): _OF_ANY,
    bool: _OF_ANY,
    int: _OF_NUMBERS,
    float: _OF_NUMBERS,
    str: {
        **_OF_ANY,
        "minLength": Check._least,
        "maxLength": Check._most,
        "pattern": Check._pattern,
        "format": Check._format,
    },
    list: {
        **_OF_ANY,
        "minItems": Check._least,
        "maxItems": Check._most,
        "uniqueItems": Check._unique,
        "contains": Check._contains,
        **dict.fromkeys(("prefixItems", "items", "unevaluatedItems"), Check._inside),
    },
    dict: {
        **_OF_ANY,
        "minProperties": Check._least,
        "maxProperties": Check._most,
        "required": Check._required,
        "propertyNames": Check._names,
        **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), Check._dependents),
        **dict.fromkeys(("unevaluatedProperties", *_COVERING["unevaluatedProperties"]), Check._inside),
    },
}
