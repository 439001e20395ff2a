"""The grammar of a JSON value. llguidance's own takes keys in one order only, and rounds large integers."""

import json
from typing import Any

from weir_protocol.formats.arguments.grammar import JSON_ONLY, keys_of
from weir_protocol.formats.arguments.nested_grammar import NestedGrammar, Option
from weir_protocol.formats.arguments.syntax import NamedCall, as_json
from weir_protocol.formats.grammar.lark import HINT, MOST_MEMBERS, Lark, either, literal
from weir_protocol.formats.grammar.schemas import (
    Branch,
    Schema,
    is_inexact,
    listed,
    rewritten,
    standalone,
    subschema,
)


def json_value(lark: Lark, schema: Schema) -> str:
    return lark.json(schema) if lark.ordered else _SpelledOut(lark).value(schema, schema) or lark.json(schema)


def needs_spelling_out(schema: Schema) -> bool:
    """Whether llguidance's own JSON may refuse a value that fits, or admit one that does not."""
    found = []

    def look(part: Schema) -> Schema:
        values = listed(part)
        if part.keys() & {"properties", "required", "$ref"} or (values and any(map(_is_awkward, values))):
            found.append(part)
        return part

    rewritten(schema, look)
    return bool(found)


def _is_awkward(value: object) -> bool:
    return isinstance(value, dict | list) or is_inexact(value)


class _SpelledOut(NestedGrammar):
    """Lists and objects as rules of their own."""

    _any_key = r'"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|u[0-9a-fA-F]{4}))*"'

    def __init__(self, lark: Lark) -> None:
        super().__init__(lark, NamedCall())
        self._separator = lark.spaced('","')

    def value(self, schema: Schema, root: Schema, argument: bool = False) -> str:
        if schema.get("allOf") == [False] or needs_spelling_out(schema):
            return super().value(schema, root)
        return self._lark.json(standalone(schema, root))

    def _key(self, key: str, required: bool) -> str:
        spellings = either([*map(literal, dict.fromkeys([as_json(key), json.dumps(key)]))])
        return f"{literal(chr(HINT))}? {spellings}" if required and self._lark.hints else spellings

    def _obstacle(self, branch: Branch) -> str:
        if sum(keys_of(branch).values()) > MOST_MEMBERS:
            return "too many required keys"
        return next((keyword for part in branch for keyword in JSON_ONLY if keyword in part), "")

    def _member(self, key: str, schema: Schema, root: Schema) -> str:
        lark, value = self._lark, self.value(schema, root)
        return value and lark.rule(lark.spaced(lark.terminal(key), '":"', value))

    def _forms(self, options: list[Option], root: Schema, argument: bool) -> list[str]:
        return [self._form(branch, kind, root) for branch, kind in options]

    def _form(self, branch: Branch, kind: str, root: Schema) -> str:
        lists = [values for values in map(listed, branch) if values is not None]
        if lists and kind in ("array", "object"):
            wanted = list if kind == "array" else dict
            common = [v for v in lists[0] if isinstance(v, wanted) and all(v in each for each in lists)]
            if common:
                return either([self.value(_only(value), root) for value in common])
        elif kind == "array" and any("prefixItems" in part for part in branch):
            return self._tuple(branch, root)
        return self._bracketed(branch, kind, root, self._member)

    def _tuple(self, branch: Branch, root: Schema) -> str:
        lark = self._lark
        least = max(int(part.get("minItems", 0)) for part in branch)
        most = min((int(part["maxItems"]) for part in branch if "maxItems" in part), default=None)
        count = max(len(part.get("prefixItems", ())) for part in branch)
        count = count if most is None else min(count, most)
        items = [self.value(subschema(branch, lambda part: _item(part, at)), root) for at in range(count + 1)]  # noqa: B023
        limits: Schema = {"minItems": max(least - count, 1)} | (
            {} if most is None else {"maxItems": most - count}
        )
        rest = (
            self._repeated(lark.rule(lark.spaced(items[-1])), [limits]) if items[-1] and most != count else ""
        )
        # From the last position to the first: what may stand there and after it.
        for at in reversed(range(count)):
            after = rest and f"({self._separator} {rest}){'' if at + 1 < least else '?'}"
            rest = items[at] and lark.rule(f"{lark.spaced(items[at])} {after}")
        inside = rest and f"({rest}){'' if least else '?'}"
        return f'"[" {inside} {lark.gap} "]"'


def _item(part: Schema, at: int) -> Any:
    first = part.get("prefixItems", ())
    return first[at] if at < len(first) else part.get("items", True)


def _only(value: list[Any] | dict[str, Any]) -> Schema:
    """A schema that takes this value alone, member by member."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    members = {key: {"const": member} for key, member in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}
