"""Reads part of an output again, to tell whether it is a call."""

from weir_formats.arguments.json.parser import JsonCallParser
from weir_formats.arguments.parser import CallParser
from weir_formats.arguments.parsers import read_calls
from weir_formats.arguments.syntax import NamedCall
from weir_formats.chat_format import Syntax
from weir_formats.declared import DeclaredTools
from weir_formats.markers import is_distinct
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind, Span
from weir_formats.tracking.tracker import Tracker
from weir_formats.values.json_text import parsed

# All that may stand around calls, and between their parts.
_PADDING = {Kind.CONTENT: b" \t\r\n", Kind.FILLER: b' \t\r\n[]{},"', Kind.ORPHAN: b""}


def _in_answer(config: ParserConfig) -> ParserConfig:
    return ParserConfig(config.dialect, starts_in_answer=True, format=config.format)


class CallProbe:
    """Reads the text from where a call may start. With `opener`, as if the format's opener came first."""

    def __init__(self, config: ParserConfig, tools: DeclaredTools, opener: bool = False) -> None:
        self._tracker = Tracker(_in_answer(config), tools, in_block=opener)
        self._tools = tools
        calls = config.chat_format.calls
        self._syntax = calls.syntax
        self.spans = [Span(Kind.BLOCK_OPEN, calls.blocks[0][0].encode(), 0)] if opener else []
        # Something other than calls has come.
        self.has_prose = False

    def feed(self, data: bytes) -> list[Span]:
        return self._add(self._tracker.feed(data))

    def finish(self) -> list[Span]:
        """The model has ended its turn."""
        return self._add(self._tracker.flush(natural=True))

    def _add(self, spans: list[Span]) -> list[Span]:
        self.spans += spans
        self.has_prose = self.has_prose or any(map(is_prose, spans))
        return spans

    def calls(self, spans: list[Span] | None = None) -> list[CallParser]:
        """No calls, unless all are whole, the request allows them, and each strict one fits."""
        calls = read_calls(self.spans if spans is None else spans, self._syntax, self._tools.schemas) or []
        return calls if all(self._tools.accepts(call.name, call.arguments) for call in calls) else []


def is_prose(span: Span) -> bool:
    return span.kind in _PADDING and bool(span.data.strip(_PADDING[span.kind]))


def is_bare_call(call: CallParser, syntax: Syntax) -> bool:
    """Whether a body with no marker around it is a call, and not, say, a tool's definition or code."""
    if isinstance(syntax, NamedCall):
        # Its head is the format's own, unless it is only a name before a bracket.
        return bool(syntax.name_open.strip()) or is_distinct(syntax.name_close)
    if not isinstance(call, JsonCallParser) or call.left_out_members or len(call.arguments_keys) != 1:
        return False
    if not isinstance(arguments := parsed(call.arguments), dict):
        return False
    is_schema = (arguments.get("type") == "object" and "properties" in arguments) or any(
        isinstance(value, dict) and "type" in value for value in arguments.values()
    )
    return "parameters" not in call.arguments_keys or not is_schema


def has_name(call: bytes, config: ParserConfig, tools: DeclaredTools) -> bool:
    """`call` is the bytes from a CALL_START through its CALL_END."""
    tracker = Tracker(_in_answer(config), tools, in_block=True)
    # A call's end may be only implied by what followed it.
    spans = [*tracker.feed(call), *tracker.flush(), Span(Kind.NAME_END, b"", 0), Span(Kind.CALL_END, b"", 0)]
    return any(each.name for each in read_calls(spans, config.chat_format.calls.syntax, tools.schemas) or ())
