"""JSON whose schema lists an integer that llguidance would round to a float."""

from weir_protocol.formats.arguments.nested_grammar import NestedGrammar, Option
from weir_protocol.formats.arguments.syntax import NamedCall
from weir_protocol.formats.grammar.lark import Lark
from weir_protocol.formats.grammar.schemas import Schema, is_inexact, listed, rewritten


def json_value(lark: Lark, schema: Schema) -> str:
    inexact: list[int] = []

    def look(part: Schema) -> Schema:
        if isinstance(values := listed(part), list):
            inexact.extend(filter(is_inexact, values))
        return part

    rewritten(schema, look)
    return _SpelledOut(lark).value(schema, schema) if inexact else lark.json(schema)


class _SpelledOut(NestedGrammar):
    """Lists and objects as rules of their own, so that such an integer can be a literal."""

    _any_key = r'[^"\\\x00-\x1f]+'

    def __init__(self, lark: Lark) -> None:
        super().__init__(lark, NamedCall())
        self._separator = lark.spaced('","')

    def _member(self, key: str, schema: Schema, root: Schema) -> str:
        lark, value = self._lark, self.value(schema, root)
        return value and lark.rule(lark.spaced(lark.terminal(f'"\\"" {key} "\\""'), '":"', value))

    def _forms(self, options: list[Option], root: Schema, argument: bool) -> list[str]:
        return [self._bracketed(branch, kind, root, self._member) for branch, kind in options]
