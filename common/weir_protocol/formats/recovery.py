"""Reads part of an output again, to tell whether it is a call."""

import re
from collections.abc import Container

import msgspec

from weir_protocol.formats.declared import DeclaredTools
from weir_protocol.formats.dialects import THINK_CLOSE, Dialect
from weir_protocol.formats.spans import Kind, Span
from weir_protocol.formats.tool_names import tagged_name, unquoted
from weir_protocol.formats.tracker import Tracker
from weir_protocol.frames import ParserConfig

# All that may stand around calls, and between their parts.
_PADDING = {Kind.CONTENT: b" \t\r\n", Kind.FILLER: b' \t\r\n[]{},"', Kind.ORPHAN: b""}
_NAME_MEMBER = re.compile(rb'"name"\s*:\s*"\s*[^"\s]')
_PARTS = (Kind.NAME, Kind.KEY, Kind.VALUE)


class CallProbe:
    """Reads the text from where a call may start. With `opener`, as if the dialect's opener came first."""

    def __init__(self, config: ParserConfig, tools: DeclaredTools, opener: bool = False) -> None:
        self._tracker = Tracker(ParserConfig(config.dialect), tools)
        self._tools = tools
        self._json = config.syntax.tags is None
        self.spans: list[Span] = []
        # Something other than calls has come.
        self.has_prose = False
        if opener:
            self.feed(config.syntax.blocks[0][0].encode())

    def feed(self, data: bytes) -> list[Span]:
        return self._add(self._tracker.feed(data))

    def finish(self) -> list[Span]:
        """The model has ended its turn."""
        return self._add(self._tracker.flush(natural=True))

    def _add(self, spans: list[Span]) -> list[Span]:
        self.spans += spans
        self.has_prose = self.has_prose or any(map(is_prose, spans))
        return spans

    def calls(self, spans: list[Span] | None = None) -> list[dict[str, str]]:
        """Each call's members as written, or none unless all are whole calls to recoverable tools."""
        calls: list[dict[str, str]] = []
        whole, key, parts = 0, "", bytearray()
        for span in self.spans if spans is None else spans:
            if span.kind is Kind.CALL_START:
                calls.append({})
                parts.clear()
            elif span.kind is Kind.CALL_END:
                whole += 1
            elif span.kind in _PARTS:
                parts += span.data
            elif span.kind in (Kind.NAME_END, Kind.VALUE_START, Kind.VALUE_END) and calls:
                text = parts.decode(errors="replace").strip()
                parts.clear()
                if span.kind is Kind.VALUE_START:
                    key = text
                elif self._json or span.kind is Kind.NAME_END:
                    calls[-1].setdefault(key if self._json else "name", text)
        known = all(unquoted(call.get("name", "")).encode() in self._tools.recoverable for call in calls)
        return calls if known and whole == len(calls) else []


def is_prose(span: Span) -> bool:
    return span.kind in _PADDING and bool(span.data.strip(_PADDING[span.kind]))


def is_bare_call(members: dict[str, str]) -> bool:
    """Whether JSON with no marker at all is a call, and not, say, a tool's definition."""
    others = members.keys() - {"name", "id", "type"}
    if others not in ({"arguments"}, {"parameters"}):
        return False
    key = others.pop()
    try:
        arguments = msgspec.json.decode(members[key])
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except (msgspec.DecodeError, RecursionError):
        return False
    if not isinstance(arguments, dict):
        return False
    is_schema = (arguments.get("type") == "object" and "properties" in arguments) or any(
        isinstance(value, dict) and "type" in value for value in arguments.values()
    )
    return key == "arguments" or not is_schema


def has_name(call: bytes, dialect: Dialect, declared: Container[str]) -> bool:
    """`call` is the bytes from a CALL_START through its CALL_END."""
    # After thinking's closer, the opener is real whatever follows it.
    before = f"{THINK_CLOSE}{dialect.blocks[0][0]}".encode()
    tracker = Tracker(ParserConfig(dialect.name, starts_in_thinking=True))
    spans = tracker.feed(before + call) + tracker.flush()
    if dialect.tags:
        name = b"".join(span.data for span in spans if span.kind is Kind.NAME)
        return bool(tagged_name(name.decode(errors="replace"), declared))
    # Strings in the arguments count as code, so an argument called `name` is left out.
    return bool(_NAME_MEMBER.search(b"".join(span.data for span in spans if not span.code)))
