"""The grammars of calls in JSON."""

from collections.abc import Sequence

from weir_decoder.grammar.writing.arguments import CallGrammar, NamedGrammar
from weir_decoder.grammar.writing.branches import Root
from weir_decoder.grammar.writing.json_values import json_value
from weir_decoder.grammar.writing.lark import Lark, either, literal
from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.syntax import as_json
from weir_formats.schema.keywords import Schema

_ID = r'/"[A-Za-z0-9_-]{0,64}"|[0-9]{1,9}/'


class JsonObjectGrammar(CallGrammar):
    def __init__(self, lark: Lark, syntax: JsonObject, name_first: bool) -> None:
        """`name_first` is for a call that nothing else tells from an answer."""
        super().__init__(lark)
        self._syntax, self._name_first = syntax, name_first

    def arguments(self, schema: Schema) -> str:
        return json_value(self._lark, schema, Root(schema))

    def call(self, names: Sequence[str], arguments: str) -> str:
        syntax, gap = self._syntax, self._lark.gap
        name = self._member(syntax.name_key, either([literal(as_json(name)) for name in names]))
        arguments = self._member(syntax.arguments_key, arguments)
        orders = [f'{name} {gap} "," {arguments}']
        # Where there is a choice, the name comes first, so that its tool's schema can follow.
        if len(names) == 1 and not self._name_first:
            orders.append(f'{arguments} {gap} "," {name}')
        leading = dict.fromkeys([*syntax.leading, *["type"] * self._name_first])
        before = " ".join(f'({self._member(key, _ID)} {gap} ",")?' for key in leading)
        after = " ".join(f'({gap} "," {self._member(key, _ID)})?' for key in syntax.trailing)
        opener, closer = self._lark.markup(syntax.call_open), self._lark.markup(syntax.call_close)
        return f'{opener} {gap} "{{" {before} {either(orders)} {after} {gap} "}}" {closer}'

    def _member(self, key: str, value: str) -> str:
        return self._lark.spaced(literal(as_json(key)), '":"', value)


class JsonArgumentsGrammar(NamedGrammar):
    def __init__(self, lark: Lark, syntax: JsonArguments) -> None:
        super().__init__(lark, syntax)
        self._name_closes += syntax.other_name_closes

    def arguments(self, schema: Schema) -> str:
        return self._lark.spaced(json_value(self._lark, schema, Root(schema)))
