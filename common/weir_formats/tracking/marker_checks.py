"""Runs the check that a marker's move asks for, and keeps what later checks need to know."""

from functools import partial

from weir_formats.arguments.literals.string_ends import StringEnds
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.arguments.tagged import value_ends
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.arguments.tagged.value_ends import OpenCall, ValueEnds
from weir_formats.declared import DeclaredTools
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind
from weir_formats.tracking.call_starts import CallStarts
from weir_formats.tracking.headers import Headers
from weir_formats.tracking.lookahead import Lookahead, Spot
from weir_formats.tracking.markdown import CodeState
from weir_formats.tracking.modes import TEXT, Check, Decision, Mode, Move, Table
from weir_formats.tracking.prose_checks import ProseChecks, ProseState

_BACKSLASHES = 16


class MarkerChecks:
    """A check raises `Undecided`, and changes nothing, while the bytes that settle it have not come."""

    def __init__(self, config: ParserConfig, tools: DeclaredTools, table: Table, output: bytearray) -> None:
        """`output` is the tracker's own, and holds all that comes before the marker."""
        self._tools, self._output, calls = tools, output, config.chat_format.calls
        self._starts = starts = CallStarts(calls, tools)
        self._headers = Headers(config.chat_format, tools)
        # These two syntaxes have raw values, whose ends depend on the call that they are in.
        self._syntax = syntax = calls.syntax if isinstance(calls.syntax, Tags | Literals) else None
        self._ends = ValueEnds(calls, syntax, tools, starts) if isinstance(syntax, Tags) else None
        sure_call = partial(starts.call_follows, sure=True)
        self._string_ends = (
            StringEnds(syntax, calls.closers, sure_call) if isinstance(syntax, Literals) else None
        )
        self._stem = syntax.value_stem.encode() if isinstance(syntax, Tags) else b""
        self.prose = ProseChecks(config, tools, table, output, starts, self._headers)
        self._call = OpenCall()

    def save(self) -> tuple[ProseState, OpenCall]:
        return self.prose.save(), self._call

    def restore(self, state: tuple[ProseState, OpenCall]) -> None:
        prose, self._call = state
        self.prose.restore(prose)

    def passed(self, kind: Kind, length: int) -> None:
        """A real marker of this length has just been added to the output."""
        end, call = len(self._output), self._call
        self.prose.restart()
        if not (syntax := self._syntax):
            return
        if kind is Kind.CALL_START:
            self._call, self.prose.after_interrupted_call = OpenCall(start=end), False
        elif kind is Kind.BLOCK_CLOSE:
            self._call = OpenCall()
            self.prose.after_interrupted_call = not (length or syntax.call_close or self._string_ends)
        elif kind is Kind.KEY_START:
            self._call = call._replace(start=end)
        elif kind in (Kind.NAME_END, Kind.VALUE_START):
            text = self._output[call.start : end - length].decode(errors="replace")
            if kind is Kind.NAME_END:
                self._call = call._replace(name=syntax.name_in(text, self._tools.schemas).encode())
                return
            key = (
                syntax.key_in(text.partition(syntax.key_end)[0])[0] if isinstance(syntax, Tags) else text
            ).encode()
            keys = call.keys | {key} if self._tools.has_argument(call.name, key) else call.keys
            self._call = OpenCall(call.name, keys, key, end)

    def decide(self, move: Move, marker: bytes, spot: Spot, code: CodeState, mode: Mode) -> Decision:
        """With no `marker`, of other bytes where the mode expects one."""
        if move.check is Check.NEXT_CALL:
            return Decision(move if self._starts.body_follows(spot.ahead()) else move.otherwise)
        if move.check is Check.HEADER:
            length = self._headers.length(spot.ahead())
            return Decision(move, length) if length else Decision(move.otherwise)
        if move.check is Check.RECIPIENT:
            return Decision(move if self._headers.is_call(spot.ahead(len(marker))) else move.otherwise)
        if mode.in_call:
            return self._in_value(move, marker, spot)
        return self.prose.decide(move, marker, spot, code, mode.thinking)

    def _in_value(self, move: Move, marker: bytes, spot: Spot) -> Decision:
        if move.check is Check.BARE_QUOTE:
            ahead = spot.ahead(len(marker), value_ends.LOOKAHEAD)
            return Decision(move if self._quote_ends(marker, ahead) else None)
        call, output, ends, check = self._call, self._output, self._ends, move.check
        assert ends
        closer = check is Check.VALUE_CLOSER
        ahead = spot.ahead(closer * len(marker), value_ends.LOOKAHEAD)
        if closer:
            if ends.closer_ends(call, output, ahead):
                return Decision(move)
            self._call = call._replace(nested=max(call.nested - 1, 0))
        elif check is Check.NESTED_TAG:
            if ends.next_key_ends(call, output, ahead):
                return Decision(move)
            self._call = call._replace(nested=call.nested + (marker == self._stem))
        elif check is Check.NESTED_CALL:
            self._call = call._replace(quotes_call=call.quotes_call or ends.example_starts(ahead))
        elif check is Check.CALL_CLOSER:
            return Decision(move if ends.call_end_ends(call, output, ahead) else None)
        elif length := ends.misspelt_closer(call, output, ahead):
            return Decision(move, length)
        return TEXT

    def _quote_ends(self, quote: bytes, ahead: Lookahead) -> bool:
        call = self._call
        assert self._string_ends

        def is_next_key(key: bytes) -> bool:
            quotes = call.quotes + self._output.count(quote, max(call.start, call.counted))
            self._call = call._replace(quotes=quotes, counted=len(self._output))
            # The string's own opening quote makes the count odd, unless this one closes a quotation in it.
            return self._tools.has_argument(call.name, key) or (quotes % 2 == 1 and not escaped)

        last = self._output[-_BACKSLASHES:]
        escaped = (len(last) - len(last.rstrip(b"\\"))) % 2 == 1
        return self._string_ends.quote_ends(ahead, is_next_key, escaped)
