"""The grammar of calls whose arguments are literals."""

import json

from weir_decoder.grammar.writing.branches import Branch, Root
from weir_decoder.grammar.writing.lark import ANY, Lark, either, literal, without
from weir_decoder.grammar.writing.nested import NestedGrammar, Option
from weir_decoder.grammar.writing.raw_strings import raw_string, words
from weir_formats.arguments.literals.string_ends import KEY
from weir_formats.arguments.literals.syntax import PYTHON_QUOTES, Literals
from weir_formats.schema.keywords import Schema, listed

_QUOTED_KEY = r"""/[^'"<\\\n]+/"""


class LiteralsGrammar(NestedGrammar):
    _any_key = f"{KEY}+( {KEY}+)*"

    def __init__(self, lark: Lark, syntax: Literals) -> None:
        super().__init__(lark, syntax)
        self._literals = syntax
        # A quote ends an unescaped string only right before a comma or the bracket.
        self._after_value = lark.gap if syntax.escapes or syntax.delimiter else ""
        self._separator = f'{self._after_value} ","'

    def arguments(self, schema: Schema) -> str:
        opener, closer = map(literal, self._literals.brackets)
        return f"{opener} {super().arguments(schema)} {self._after_value} {closer}"

    def _argument(self, key: str, schema: Schema, root: Root) -> str:
        keys = either([key, *self._quoted(key)]) if self._literals.delimiter else key
        value = self.value(schema, root, argument=True)
        return value and self._pair(
            self._lark.terminal(f'{keys} " "? {literal(self._literals.assign)}'), value
        )

    def _member(self, key: str, schema: Schema, root: Root) -> str:
        keys = self._quoted(key.replace(f"/{self._any_key}/", _QUOTED_KEY))
        if self._literals.delimiter:
            keys.append(key)
        elif key == f"/{self._any_key}/":
            keys = [_escaped(quote) for quote in PYTHON_QUOTES]
        value = self.value(schema, root)
        return value and self._pair(self._lark.terminal(f'{either(keys)} ":"'), value)

    def _quoted(self, key: str) -> list[str]:
        quotes = map(literal, filter(None, (*PYTHON_QUOTES, self._literals.delimiter)))
        return [f"{quote} {key} {quote}" for quote in quotes]

    def _pair(self, key: str, value: str) -> str:
        return self._lark.rule(self._lark.spaced(key, value))

    def _forms(self, options: list[Option], root: Root, argument: bool) -> list[str]:
        forms = []
        for branch, kind in options:
            if kind == "string":
                forms += self._strings(branch, root, argument)
            elif kind in ("null", "boolean"):
                forms += [
                    literal(spell(word)) for word in words(branch, kind) for spell in (json.dumps, repr)
                ]
            else:
                forms.append(self._bracketed(branch, kind, root, self._member))
        return forms

    def _strings(self, branch: Branch, root: Root, argument: bool) -> list[str]:
        lark, syntax, text = self._lark, self._literals, raw_string(branch)
        if delimiter := syntax.delimiter:
            text = text if text == ANY else f"({text} & {without(delimiter)})"
            return [f"{literal(delimiter)} {lark.until(text, literal(delimiter))}"]
        if argument and not syntax.escapes:
            text = raw_string([_with_backslashes_doubled(part) for part in branch])
            return [lark.terminal(self._unescaped(quote, text)) for quote in PYTHON_QUOTES]
        # In single quotes, what needs no escape. The rest can be written as JSON.
        if text != ANY:
            return [self._json(branch, "string", root), lark.terminal(rf'''"'" ({text} & /[^'\\]*/) "'"''')]
        forms = [lark.terminal(_escaped(quote)) for quote in PYTHON_QUOTES]
        if argument and not syntax.quote and branch == [{}]:
            forms.append(lark.terminal(r"""/[^\s,()\[\]{}'"][^,()\[\]{}]*/"""))
        for triple in (literal(quote * 3) for quote in PYTHON_QUOTES if argument):
            forms.append(lark.until(rf"{triple} /(?s:[^\\]|\\.)*/", triple))
        return forms

    def _unescaped(self, quote: str, text: str) -> str:
        """A quote ends the string if a comma or the call's bracket follows it, and is text otherwise."""
        ends = f",{self._literals.brackets[1]}"
        string = f"/{quote}([^{quote}]|{quote}+[^{quote}{ends}])*{quote}+/"
        return string if text == ANY else f"({literal(quote)} ({text}) {literal(quote)}) & {string}"


def _with_backslashes_doubled(part: Schema) -> Schema:
    """The parser reads Python's escapes in a string, unless a line break comes before the first."""
    if (values := listed(part)) is None:
        return part
    texts = [value for value in values if isinstance(value, str)]
    doubled = [text if "\n" in text.partition("\\")[0] else text.replace("\\", "\\\\") for text in texts]
    return {key: value for key, value in part.items() if key != "const"} | {"enum": doubled}


def _escaped(quote: str) -> str:
    return rf"/{quote}(?s:[^{quote}\\]|\\.)*{quote}/"
