"""Checks a format against the template: what it writes must parse back, and pass the grammar."""

from collections.abc import Sequence
from functools import cache

from weir_decoder.grammar.alphabet import byte_tokenizer
from weir_decoder.grammar.checks import compiled
from weir_decoder.grammar.syntax import GrammarSpec, grammar_text
from weir_decoder.prompt.probes import KEYS, tool_for
from weir_formats.arguments.parsers import read_calls
from weir_formats.arguments.syntax import ToolCall, as_json
from weir_formats.chat_format import ChatFormat
from weir_formats.parser_config import ParserConfig
from weir_formats.schema.validation import validator_for
from weir_formats.spans import Kind, Span
from weir_formats.tracking.tracker import Tracker
from weir_formats.values.json_text import parsed
from weir_protocol.errors import WeirError
from weir_protocol.options import read_options

# The arguments of two calls, with a value of every kind.
ARGUMENTS = (
    {KEYS[0]: 'a "b" < c\n  é', KEYS[1]: 3, "set": True},
    {KEYS[0]: ["x", "y"], KEYS[1]: {"k": 1}},
)
_HIDDEN = (Kind.MARKUP, Kind.ORPHAN, Kind.LEAK, Kind.TOOL_RESPONSE)
_WHITESPACE = 64
_bytes = cache(byte_tokenizer)


def misread_answer(form: ChatFormat, text: str, reasoning: str, answer: str) -> str:
    """What goes wrong with this turn, if anything."""
    spans = _spans(form, text, [])
    if (_text(spans, Kind.REASONING), _text(spans, Kind.CONTENT)) != (reasoning, answer):
        return f"the template's answer {text!r} does not parse back"
    return ""


def misread_calls(form: ChatFormat, text: str, calls: Sequence[ToolCall]) -> str:
    """What goes wrong with this turn, if anything."""
    if stops := [stop for stop in form.stops if stop in text]:
        return f"the template's calls {text!r} come after {stops[0]}, which ends the turn"
    spans = _spans(form, text, calls)
    schemas = {call.name: validator_for(tool_for(call)["function"]["parameters"]) for call in calls}
    read = read_calls(spans, form.calls.syntax, schemas) or []
    found = [(call.name, call.can_be_run() and _canonical(parsed(call.take()))) for call in read]
    stray = _text(spans, Kind.CONTENT, Kind.REASONING, *_HIDDEN)
    if stray or found != [(call.name, _canonical(call.arguments)) for call in calls]:
        return f"the template's calls {text!r} do not parse back"
    if not _passes_grammar(form, text, calls):
        return f"the template's calls {text!r} do not pass the grammar"
    return ""


def _canonical(arguments: object) -> str:
    """As text, since Python takes 1 for True."""
    return as_json(sorted(arguments.items())) if isinstance(arguments, dict) else ""


def _spans(form: ChatFormat, text: str, calls: Sequence[ToolCall]) -> list[Span]:
    tools = read_options({"tools": [*map(tool_for, calls)]}).declared_tools()
    tracker = Tracker(ParserConfig(format=form), tools)
    return [*tracker.feed(text.encode()), *tracker.flush(natural=True)]


def _text(spans: list[Span], *kinds: Kind) -> str:
    return b"".join(span.data for span in spans if span.kind in kinds).decode().strip()


def _passes_grammar(form: ChatFormat, text: str, calls: Sequence[ToolCall]) -> bool:
    spec = GrammarSpec(tools=tuple(call.name for call in calls), format=form)
    try:
        matcher = compiled(grammar_text(spec, _WHITESPACE), spec.field, _bytes())
    except WeirError:
        return False
    data = list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()
