"""The grammar of calls whose arguments are nested elements."""

from weir_decoder.grammar.writing.arguments import key_before
from weir_decoder.grammar.writing.branches import Branch, Root, counts
from weir_decoder.grammar.writing.lark import Lark, either, literal, without
from weir_decoder.grammar.writing.nested import NestedGrammar, Option
from weir_decoder.grammar.writing.raw_strings import disambiguated, raw_string
from weir_formats.arguments.elements.syntax import Elements
from weir_formats.schema.keywords import Schema


class ElementsGrammar(NestedGrammar):
    """A value's rule takes in the start of its end tag, since only that can end raw text."""

    def __init__(self, lark: Lark, syntax: Elements) -> None:
        super().__init__(lark, syntax)
        self._elements = syntax
        # An end tag must not pass for the start of an element.
        self._any_key = key_before(syntax.key_close, syntax.end_open.removeprefix(syntax.key_open))

    def _argument(self, key: str, schema: Schema, root: Root) -> str:
        element = self._member(key, schema, root)
        return element and self._lark.rule(self._lark.spaced(element))

    def _member(self, key: str, schema: Schema, root: Root) -> str:
        return self._element(key, self.value(schema, root))

    def _element(self, key: str, value: str) -> str:
        lark, syntax = self._lark, self._elements
        rest = lark.terminal(f"{key} {literal(syntax.key_close)}")
        return value and lark.rule(f"{lark.terminal(f'{literal(syntax.key_open)} {rest}')} {value} {rest}")

    def _forms(self, options: list[Option], root: Root, argument: bool) -> list[str]:
        syntax, end = self._elements, literal(self._elements.end_open)
        strings = [raw_string(branch) for branch, kind in options if kind == "string"]
        scalars = [option for option in options if option[1] not in ("string", "array", "object")]
        if strings:
            strings, scalars = disambiguated(strings, scalars)
        containers = [option for option in options if option[1] in ("array", "object")]
        forms = [f"{self._content(branch, kind, root)} {end}" for branch, kind in scalars + containers]
        if strings:
            text = f"({either(strings)} & {without(syntax.key_open)} & {without(syntax.end_open)})"
            forms.append(self._lark.until(text, end))
        return forms

    def _content(self, branch: Branch, kind: str, root: Root) -> str:
        if kind == "array" and (item := self._item(branch, root)) is not None:
            return self._repeated(self._element(literal(self._elements.item), item), *counts(branch, "Items"))
        if kind == "object" and not self._obstacle(branch):
            return self._members(branch, root, self._member)
        return self._json(branch, kind, root)
