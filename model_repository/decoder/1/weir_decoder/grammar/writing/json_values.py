"""The grammar of a JSON value. llguidance's own takes keys in one order only, and rounds large integers."""

import json
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from weir_decoder.grammar.writing.arguments import MemberRule, keys_of
from weir_decoder.grammar.writing.branches import (
    Branch,
    Root,
    common_values,
    counts,
    is_inexact,
    size_of,
    subschema,
)
from weir_decoder.grammar.writing.lark import HINT, MOST_MEMBERS, Lark, either, literal
from weir_decoder.grammar.writing.nested import NestedGrammar, Option
from weir_decoder.grammar.writing.raw_strings import searched
from weir_formats.arguments.syntax import NamedCall, as_json
from weir_formats.errors import SchemaError
from weir_formats.schema.keywords import Schema, children, listed, subschemas

# In any order, a mask takes some milliseconds for this many keys, and far longer for more.
_MOST_KEYS = 512
# Of one value. In any order, a byte takes time for the square of their number.
_MOST_OBJECTS = 400
# Bytes of definitions.
_FREE_COPIES = 32 << 10


def json_value(lark: Lark, schema: Schema, root: Root) -> str:
    # Each of llguidance's values needs its own copy of the definitions, which values spelled out share.
    if lark.ordered and root.copied <= root.size + _FREE_COPIES:
        return lark.json(root.standalone(schema))
    return _SpelledOut(lark).value(schema, root) or lark.json(root.standalone(schema))


def needs_spelling_out(schema: Schema) -> bool:
    """Whether llguidance's own JSON may refuse a value that fits, or admit one that does not."""
    if schema.keys() & {"properties", "required", "$ref"} or any(map(_is_awkward, listed(schema) or ())):
        return True
    return any(map(needs_spelling_out, children(schema)))


def has_too_many_keys(schema: Schema) -> bool:
    """Whether some object's keys keep the schema's order all the same."""
    # A definition that nothing refers to may be malformed.
    with suppress(TypeError):
        return any(_too_many(keys_of([part])) for part in subschemas(schema))
    return False


def _too_many(keys: dict[str, bool]) -> bool:
    return sum(keys.values()) > MOST_MEMBERS or len(keys) > _MOST_KEYS


def _is_awkward(value: object) -> bool:
    return isinstance(value, dict | list) or is_inexact(value)


class _SpelledOut(NestedGrammar):
    """Lists and objects as rules of their own."""

    _any_key = r'"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|u[0-9a-fA-F]{4}))*"'

    def __init__(self, lark: Lark) -> None:
        super().__init__(lark, NamedCall())
        self._separator = lark.spaced('","')

    def value(self, schema: Schema, root: Root, argument: bool = False) -> str:
        root.spend(4 * size_of(schema))
        if schema.get("allOf") == [False] or needs_spelling_out(schema):
            return super().value(schema, root)
        return self._lark.json(schema)

    def _key(self, key: str, required: bool) -> str:
        spellings = either([*map(literal, dict.fromkeys([as_json(key), json.dumps(key)]))])
        return f"{literal(chr(HINT))}? {spellings}" if required and self._lark.hints else spellings

    def _obstacle(self, branch: Branch) -> str:
        keys = keys_of(branch)
        if _too_many(keys):
            return "too many keys"
        if sum(bool(part.get("patternProperties")) for part in branch) > 1:
            return "patternProperties"
        least, most = counts(branch, "Properties")
        if not all(keys.values()) and (least > sum(keys.values()) or most is not None):
            return "a count of keys"
        return next((keyword for part in branch for keyword in ("enum", "const") if keyword in part), "")

    def _members(self, branch: Branch, root: Root, rule: MemberRule) -> str:
        (least, most), count = counts(branch, "Properties"), sum(keys_of(branch).values())
        if least <= count and most is None:
            return super()._members(branch, root, rule)
        # To be counted, the undeclared members come last.
        least, most = max(least - count, 0), None if most is None else most - count
        if not (other := self._other(branch, root, rule)) and least:
            raise SchemaError("no object has enough keys")
        if not count:
            return self._repeated(other, least, most)
        declared = self._lark.any_order(*self._declared(branch, root, rule), "", self._separator)
        if not other or most == 0:
            return declared
        return f"{declared} ({self._separator} {other}){{{least},{most or ''}}}"

    def _undeclared(self, key: str, branch: Branch, root: Root, rule: MemberRule) -> str:
        """llguidance has made sure that no key matches two patterns."""
        if not (patterns := [pattern for part in branch for pattern in part.get("patternProperties", ())]):
            return super()._undeclared(key, branch, root, rule)
        # A pattern would not see through an escape.
        key, matching = rf"({key} & /[^\\]*/)", [rf'("\"" {searched(pattern)} "\"")' for pattern in patterns]
        rules = [super()._undeclared(f"({key} & ~{either(matching)})", branch, root, rule)]
        for pattern, keys in zip(patterns, matching, strict=True):
            rules.append(rule(f"({key} & {keys})", subschema(branch, partial(_matched, pattern)), root))
        return self._lark.rule(either(found)) if (found := list(filter(None, rules))) else ""

    def _member(self, key: str, schema: Schema, root: Root) -> str:
        lark, value = self._lark, self.value(schema, root)
        return value and lark.rule(lark.spaced(lark.terminal(key), '":"', value))

    def _forms(self, options: list[Option], root: Root, argument: bool) -> list[str]:
        if (
            sum(kind == "object" and "properties" in chain(*branch) for branch, kind in options)
            > _MOST_OBJECTS
        ):
            raise SchemaError(f"anyOf or oneOf gives a value more than {_MOST_OBJECTS} kinds of object")
        return [self._form(branch, kind, root) for branch, kind in options]

    def _form(self, branch: Branch, kind: str, root: Root) -> str:
        if kind in ("array", "object") and (common := common_values(branch, kind)):
            return either([self.value(_only(value), root) for value in common])
        if kind == "array" and any("prefixItems" in part for part in branch) and not any(map(listed, branch)):
            return self._tuple(branch, root)
        return self._bracketed(branch, kind, root, self._member)

    def _tuple(self, branch: Branch, root: Root) -> str:
        lark = self._lark
        least, most = counts(branch, "Items")
        count = max(len(part.get("prefixItems", ())) for part in branch)
        count = count if most is None else min(count, most)
        lark.deepen(count // 2)
        items = [self.value(subschema(branch, partial(_item, at)), root) for at in range(count + 1)]
        more = max(least - count, 1), most and most - count
        rest = self._repeated(lark.rule(lark.spaced(items[-1])), *more) if items[-1] and most != count else ""
        # From the last position to the first: what may stand there and after it.
        for at in reversed(range(count)):
            after = rest and f"({self._separator} {rest}){'' if at + 1 < least else '?'}"
            rest = items[at] and lark.rule(f"{lark.spaced(items[at])} {after}")
        inside = rest and f"({rest}){'' if least else '?'}"
        return f'"[" {inside} {lark.gap} "]"'


def _matched(pattern: str, part: Schema) -> Any:
    return part.get("patternProperties", {}).get(pattern, part.get("additionalProperties", True))


def _item(at: int, part: Schema) -> Any:
    first = part.get("prefixItems", ())
    return first[at] if at < len(first) else part.get("items", True)


def _only(value: list[Any] | dict[str, Any]) -> Schema:
    """A schema that takes this value alone, member by member."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    members = {key: {"const": member} for key, member in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}
