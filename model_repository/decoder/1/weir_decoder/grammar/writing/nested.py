"""For syntaxes that write lists and objects in a notation of their own."""

import json

from weir_decoder.grammar.writing.arguments import KeyedGrammar, MemberRule
from weir_decoder.grammar.writing.branches import Branch, Root, common_values, counts, is_inexact, subschema
from weir_decoder.grammar.writing.lark import either, literal
from weir_formats.schema.keywords import Schema, listed

# One type of value that a schema allows, and the branch that allows it.
Option = tuple[Branch, str]

_JSON_ONLY = ("prefixItems", "enum", "const")


class NestedGrammar(KeyedGrammar):
    """Where a keyword is beyond the notation, the value is JSON, which the parsers read too."""

    def value(self, schema: Schema, root: Root, argument: bool = False) -> str:
        """The rule for a value, or an empty string if none fits."""
        root.spend(len(key := f"{type(self).__name__} {argument} {json.dumps(schema)}"))
        if name := self._lark.known(key):
            return name
        if not (options := root.options(schema)):
            return ""
        return self._lark.recursive(key, lambda: either(self._forms(options, root, argument)))

    def _forms(self, options: list[Option], root: Root, argument: bool) -> list[str]:
        """All the ways to write these."""
        raise NotImplementedError

    def _json(self, branch: Branch, kind: str, root: Root) -> str:
        if kind == "integer" and any(is_inexact(value) for part in branch for value in listed(part) or ()):
            return either([literal(str(value)) for value in common_values(branch, kind)])
        return self._lark.json(root.standalone({"allOf": [*branch, {"type": kind}]}))

    def _bracketed(self, branch: Branch, kind: str, root: Root, member: MemberRule) -> str:
        """A list or an object in JSON's brackets, or any other value as JSON."""
        lark = self._lark
        if kind == "array" and (item := self._item(branch, root)) is not None:
            items = self._repeated(item and lark.rule(lark.spaced(item)), *counts(branch, "Items"))
            return f'"[" {items} {lark.gap} "]"'
        if kind == "object" and not self._obstacle(branch):
            return f'"{{" {self._members(branch, root, member)} {lark.gap} "}}"'
        return self._json(branch, kind, root)

    def _item(self, branch: Branch, root: Root) -> str | None:
        """The rule for each item of a list. None if the list must be JSON."""
        if any(key in part or isinstance(part.get("items"), list) for part in branch for key in _JSON_ONLY):
            return None
        return self.value(subschema(branch, lambda part: part.get("items", True)), root)

    def _repeated(self, item: str, least: int, most: int | None) -> str:
        if not item or most == 0:
            return '""'
        count = f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        more = "" if most == 1 else f"({self._separator} {item}){count}"
        return f"({item} {more}){'' if least else '?'}"
