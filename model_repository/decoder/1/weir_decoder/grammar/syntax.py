"""What a request's output must look like (`GrammarSpec`), and the Lark grammar for it."""

import re
from collections.abc import Sequence

from llguidance.gbnf_to_lark import any_to_lark
from msgspec import Struct

from weir_decoder.grammar.writing.arguments import OBJECT
from weir_decoder.grammar.writing.branches import Root
from weir_decoder.grammar.writing.json_values import json_value
from weir_decoder.grammar.writing.lark import ANY, Lark, either, literal, regex
from weir_decoder.grammar.writing.styles import grammar_for
from weir_formats.arguments.json.syntax import JsonObject
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.chat_format import ChatFormat
from weir_formats.dialects import DIALECTS
from weir_formats.errors import SchemaError
from weir_formats.markers import NAME, filled
from weir_formats.schema.keywords import Schema
from weir_protocol.errors import WeirError
from weir_protocol.options import StructuredOutputs


class SourcedSchema(Struct, frozen=True):
    """A schema, and the request's field that it came from."""

    schema: Schema
    field: str


class GrammarSpec(Struct, frozen=True):
    """Allows a call to one of the tools, a constrained answer, or either. It has one schema at most."""

    answer: SourcedSchema | None = None
    tools: tuple[str, ...] = ()
    format: ChatFormat = DIALECTS["hermes"]
    # With none, a call takes any.
    arguments: SourcedSchema | None = None
    strict: bool = False
    # The tools that a next call may name, where only that shows that this one has ended.
    followers: tuple[str, ...] = ()
    # It starts after a block's opener.
    in_block: bool = False
    # The prompt has already opened the answer.
    in_answer: bool = False
    # In place of `answer`, for one that is not JSON.
    text: StructuredOutputs | None = None
    # As `Lark` has them.
    ordered: bool = False
    hints: bool = False

    @property
    def schema(self) -> SourcedSchema | None:
        return self.answer or self.arguments

    @property
    def field(self) -> str:
        """The request's field to blame."""
        return self.schema.field if self.schema else "structured_outputs" if self.text else "tools"


def grammar_text(spec: GrammarSpec, whitespace: int) -> str:
    lark = Lark(whitespace, closed=bool(spec.arguments), ordered=spec.ordered, hints=spec.hints)
    try:
        options = (
            [_answer(spec, lark, lark.spaced(json_value(lark, spec.answer.schema, Root(spec.answer.schema))))]
            if spec.answer
            else []
        )
        if spec.text:
            options.append(_answer(spec, lark, _text(spec.text, lark)))
        if spec.tools:
            block = _Block(spec, lark)
            options.append(block.after_opener(spec.tools) if spec.in_block else block.whole())
        return lark.text(either(options))
    except SchemaError as error:
        raise WeirError(str(error), spec.field) from None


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


class _Block:
    """A block with one call. Once the tracker has seen that call end, the model is free again."""

    def __init__(self, spec: GrammarSpec, lark: Lark) -> None:
        self._lark, self._names, self._in_answer = lark, spec.tools, spec.in_answer
        self._followers = spec.followers or spec.tools
        self._form, self._calls = spec.format, spec.format.calls
        self._grammar = grammar_for(self._calls, lark)
        self._arguments = self._grammar.arguments(spec.arguments.schema if spec.arguments else OBJECT)

    def after_opener(self, names: Sequence[str]) -> str:
        lark, calls = self._lark, self._calls
        # Models that were trained on one object a block write a list now and then.
        may_list = isinstance(calls.syntax, JsonObject) and calls.closers
        bracket = lark.spaced('"["')
        start = bracket if calls.listed else f"({bracket})?" if may_list else ""
        return f"{start} {lark.rule(self._grammar.call(names, self._arguments))} {self._after_call()}"

    def _after_call(self) -> str:
        """The token that ends a call may run on: into the block's closer, or towards another call."""
        lark, calls = self._lark, self._calls
        if calls.closers and isinstance(calls.syntax, Tags) and not calls.syntax.call_close:
            return f"{lark.spaced(either([*map(literal, calls.closers)]))} {ANY}"
        if (
            isinstance(syntax := calls.syntax, Literals)
            and calls.listed
            and not (syntax.escapes or syntax.delimiter)
        ):
            # Before anything else, a quote and a bracket would be more of the last string.
            names = either([literal(name + syntax.brackets[0]) for name in self._followers])
            end = lark.spaced(either([*map(literal, calls.closers)])) if calls.closers else r"/[ \t\r\n]/"
            return f"({lark.spaced(literal(','), names)} {ANY} | {lark.spaced(literal(']'))} ({end} {ANY})?)"
        if not calls.closers or (calls.many_a_block and not calls.syntax.first_characters):
            return ANY
        markers = [*calls.closers, calls.separator.strip(), *calls.syntax.first_characters, ",", "]"]
        firsts = either([literal(first) for first in sorted({marker[0] for marker in markers if marker})])
        return f"{lark.gap} ({firsts} {ANY})?"

    def whole(self) -> str:
        lark, calls, channels = self._lark, self._calls, self._form.channels
        groups = [[name] for name in self._names] if NAME in calls.header else [self._names]
        block = lark.rule(either([self._block(filled(calls.header, names[0]), names) for names in groups]))
        if not channels:
            # Some formats write the answer's wrapper even with nothing in it.
            wrapper = [f"({_marker(lark, marker)})?" for marker in self._form.answer if marker.strip()]
            return f"{' '.join(wrapper)} {block}"
        end, start = _marker(lark, channels.end), _marker(lark, channels.start)
        return f"{end} {start} {block}" if self._in_answer else f"({start})? {block}"

    def _block(self, header: str, names: Sequence[str]) -> str:
        lark, calls = self._lark, self._calls
        starts = [[header + opener] if calls.in_header else [header, opener] for opener, _ in calls.blocks]
        openers = either(
            [" ".join(_marker(lark, text) for text in start).strip() or '""' for start in starts]
        )
        return f"{openers} {self.after_opener(names)}"
