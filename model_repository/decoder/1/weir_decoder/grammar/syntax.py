"""What a request's output must look like (`GrammarSpec`), and the Lark grammar for it."""

import re

from llguidance.gbnf_to_lark import any_to_lark
from msgspec import Struct

from weir_protocol.errors import WeirError
from weir_protocol.formats.arguments.grammar import OBJECT
from weir_protocol.formats.arguments.grammars import grammar_for
from weir_protocol.formats.arguments.json.exact import json_value
from weir_protocol.formats.arguments.json.syntax import JsonObject
from weir_protocol.formats.arguments.literals.syntax import Literals
from weir_protocol.formats.chat_format import ChatFormat
from weir_protocol.formats.dialects import DIALECTS
from weir_protocol.formats.grammar.lark import ANY, Lark, either, literal, regex
from weir_protocol.formats.grammar.schemas import Schema, rewritten
from weir_protocol.formats.markers import NAME, filled
from weir_protocol.options import StructuredOutputs


class SourcedSchema(Struct, frozen=True):
    """A schema, and the request's field that it came from."""

    schema: Schema
    field: str


class ToolSpec(Struct, frozen=True):
    name: str
    # None unless the tool is strict.
    parameters: SourcedSchema | None


class GrammarSpec(Struct, frozen=True):
    """Allows tool calls, a JSON answer, or either. If `lazy`, it covers only the inside of a call block."""

    answer: SourcedSchema | None = None
    tools: tuple[ToolSpec, ...] = ()
    format: ChatFormat = DIALECTS["hermes"]
    many_calls: bool = False
    lazy: bool = False
    # The prompt has already opened the answer.
    in_answer: bool = False
    # In place of `answer`, for one that is not JSON.
    text: StructuredOutputs | None = None

    @property
    def field(self) -> str:
        """The request's field to blame."""
        return self.answer.field if self.answer else "structured_outputs" if self.text else "tools"


def grammar_text(spec: GrammarSpec, whitespace: int) -> str:
    lark = Lark(whitespace)
    options = [_answer(spec, lark, lark.spaced(json_value(lark, spec.answer.schema)))] if spec.answer else []
    if spec.text:
        options.append(_answer(spec, lark, _text(spec.text, lark)))
    if spec.tools:
        blocks = _Blocks(spec, lark)
        options.append(blocks.after_opener() if spec.lazy else blocks.whole())
    return lark.text(either(options))


def _marker(lark: Lark, text: str) -> str:
    return lark.spaced(literal(text.strip())) if text.strip() else ""


def _text(wanted: StructuredOutputs, lark: Lark) -> str:
    if wanted.choice:
        return lark.terminal(either([*map(literal, wanted.choice)]))
    if wanted.regex:
        # It must match the whole answer anyway.
        return lark.terminal(regex(re.sub(r"\A\^|(?<!\\)\$\Z", "", wanted.regex) or "()"))
    try:
        return lark.rule(f"%lark {{\n{any_to_lark(wanted.grammar)}\n}}")
    except Exception as error:  # Its parser raises bare ones.
        raise WeirError(
            f"is neither GBNF nor Lark: {str(error)[:200]}", "structured_outputs.grammar"
        ) from None


def _answer(spec: GrammarSpec, lark: Lark, value: str) -> str:
    """It ends with the value, since a finished grammar ends the turn."""
    form = spec.format
    if spec.in_answer or not (opener := _marker(lark, form.answer[0])):
        return value
    if form.channels:
        return f"({_marker(lark, form.channels.start)})? {opener} {value}"
    return f"({opener})? {value}"


def _alphabetical(part: Schema) -> Schema:
    if not isinstance(properties := part.get("properties"), dict):
        return part
    return part | {"properties": {key: properties[key] for key in sorted(properties, key=str.lower)}}


class _Blocks:
    def __init__(self, spec: GrammarSpec, lark: Lark) -> None:
        self._lark, self._many, self._in_answer = lark, spec.many_calls, spec.in_answer
        self._form, self._calls = spec.format, spec.format.calls
        self._grammar = grammar_for(self._calls, lark)
        self._arguments = {tool.name: self._arguments_of(tool) for tool in spec.tools}
        self._call = self._call_to(list(self._arguments))
        self._any_schema = any(tool.parameters for tool in spec.tools)

    def after_opener(self) -> str:
        """The token that ends the block may run on into free text."""
        lark, calls, inside = self._lark, self._calls, self._inside(self._call)
        syntax = calls.syntax
        if isinstance(syntax, Literals) and not (syntax.escapes or syntax.delimiter or self._any_schema):
            # Only what comes much later tells which quote ends an unescaped string, so only the name is held.
            rest = lark.terminal(f"{literal(syntax.brackets[0])} {ANY}")
            return (
                f"{lark.gap} {literal('[' * calls.listed)} {self._grammar.call(list(self._arguments), rest)}"
            )
        if all(closer.strip() for _, closer in calls.blocks):
            return f"{inside} {lark.spaced(either([*map(literal, calls.closers)]))} {ANY}"
        start = "{" if isinstance(calls.syntax, JsonObject) else calls.syntax.name_start
        if calls.listed or not start:
            return f"{inside} {ANY}"
        # With no closer, the tracker reads another call here as part of the block.
        prose = lark.terminal(rf"/[^ \t\r\n,;\]}}]/ {ANY} & ~({literal(start)} {ANY})")
        more = f"(({lark.gap} /[,;]/)? {self._call})*" if self._many else ""
        return f"{inside} {more} {lark.gap} {prose}?"

    def whole(self) -> str:
        lark, calls, channels = self._lark, self._calls, self._form.channels
        if NAME in calls.header:
            blocks = [
                self._block(filled(calls.header, name), self._call_to([name])) for name in self._arguments
            ]
        else:
            blocks = [self._block(calls.header, self._call)]
        block = lark.rule(either(blocks))
        if not channels:
            again = f"({lark.gap} /[,;]/)? {block}" if calls.bare else block
            # Some formats write the answer's wrapper even with nothing in it.
            first, last = self._optional(*self._form.answer), self._optional(self._form.ending)
            return f"{first} {block} ({again})* {last} {lark.gap}" if self._many else f"{first} {block}"
        end, start = _marker(lark, channels.end), _marker(lark, channels.start)
        first = f"{end} {start}" if self._in_answer else f"({start})?"
        more = f"({end} {start} {block})* ({end})? {lark.gap}" if self._many else ""
        return f"{first} {block} {more}"

    def _optional(self, *markers: str) -> str:
        return " ".join(f"({_marker(self._lark, marker)})?" for marker in markers if marker.strip())

    def _block(self, header: str, call: str) -> str:
        lark, calls, inside = self._lark, self._calls, self._inside(call)
        forms = []
        for opener, closer in calls.blocks:
            starts = [header + opener] if calls.in_header else [header, opener]
            forms.append(
                " ".join([*(_marker(lark, start) for start in starts), inside, _marker(lark, closer)])
            )
        return either(forms)

    def _inside(self, call: str) -> str:
        lark, calls = self._lark, self._calls
        more = f'({lark.gap} "," {call})*' if self._many else ""
        listed = f'{lark.gap} "[" {call} {more} {lark.gap} "]"'
        if calls.listed:
            return lark.rule(listed)
        separator = f"({lark.markup(calls.separator)})?" if calls.separator else ""
        plain = f"{call} ({separator} {call})*" if self._many and calls.many_a_block else call
        # Models that were trained on one object a block write a list now and then.
        return lark.rule(
            f"{plain} | {listed}" if isinstance(calls.syntax, JsonObject) and calls.closers else plain
        )

    def _call_to(self, names: list[str]) -> str:
        sharing: dict[str, list[str]] = {}
        for name in names:
            sharing.setdefault(self._arguments[name], []).append(name)
        return self._lark.rule(either([self._grammar.call(same, rule) for rule, same in sharing.items()]))

    def _arguments_of(self, tool: ToolSpec) -> str:
        if tool.parameters is None:
            return self._grammar.arguments(OBJECT)
        schema = tool.parameters.schema
        try:
            return self._grammar.arguments(
                rewritten(schema, _alphabetical) if self._calls.sorted_keys else schema
            )
        except WeirError as error:
            raise WeirError(error.message, tool.parameters.field) from None
