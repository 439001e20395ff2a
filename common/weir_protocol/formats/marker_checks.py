"""Runs the check that a marker's move asks for, and keeps what later checks need to know."""

import re
from typing import NamedTuple

from weir_protocol.formats import prose_markers, quoting
from weir_protocol.formats.arguments.literals.string_ends import StringEnds
from weir_protocol.formats.arguments.literals.syntax import Literals
from weir_protocol.formats.arguments.tagged import value_ends
from weir_protocol.formats.arguments.tagged.syntax import Tags
from weir_protocol.formats.arguments.tagged.value_ends import OpenCall, ValueEnds
from weir_protocol.formats.call_starts import CallStarts
from weir_protocol.formats.declared import DeclaredTools
from weir_protocol.formats.headers import Headers
from weir_protocol.formats.lookahead import Lookahead
from weir_protocol.formats.markdown import CodeState
from weir_protocol.formats.mentions import Place, Prose, stands_alone
from weir_protocol.formats.misspellings import misspelt_length
from weir_protocol.formats.modes import Check, Move, Table
from weir_protocol.formats.quotations import Quotation
from weir_protocol.formats.spans import Kind
from weir_protocol.formats.table import IMPLIED_OPENER
from weir_protocol.frames import ParserConfig

_OPENERS = (Check.BLOCK_OPENER, Check.PLAIN_OPENER, Check.BARE_CALL)
_BETWEEN_SENTENCES = (Place.START, Place.PUNCTUATION)
_INK = re.compile(rb"\S")
_BACKSLASHES = 16


class Decision(NamedTuple):
    """With no move, the marker is text."""

    move: Move | None = None
    # The marker's length, where it is not the one that was matched.
    length: int = 0
    # A span with no bytes before the text, which says that it may turn out to be a call.
    notice: Kind | None = None
    # Markdown's state before the marker, where a quoted call has thrown the tracker's off.
    code: CodeState | None = None


TEXT = Decision()
_POSSIBLE_CALL = Decision(notice=Kind.POSSIBLE_CALL)
_State = tuple[Prose, Quotation, frozenset[bytes], OpenCall]


class MarkerChecks:
    """A check raises `Undecided`, and changes nothing, while the bytes that settle it have not come."""

    def __init__(self, config: ParserConfig, tools: DeclaredTools, table: Table, output: bytearray) -> None:
        """`output` is the tracker's own, and holds all that comes before the marker."""
        self._tools, self._table, self._output = tools, table, output
        calls, self._json_answer = config.chat_format.calls, config.json_answer
        self._calls = calls
        self._starts = starts = CallStarts(calls, tools)
        self._headers = Headers(config.chat_format, tools)
        # These two syntaxes have raw values, whose ends depend on the call that they are in.
        self._syntax = syntax = calls.syntax if isinstance(calls.syntax, Tags | Literals) else None
        self._ends = ValueEnds(calls, syntax, tools, starts) if isinstance(syntax, Tags) else None
        self._string_ends = (
            StringEnds(syntax, calls.closers, starts.callable_call) if isinstance(syntax, Literals) else None
        )
        self._stem = syntax.value_stem.encode() if isinstance(syntax, Tags) else b""
        self._prose, self._quotation = Prose(), Quotation()
        # The closers whose openers were mentioned.
        self._mentioned: frozenset[bytes] = frozenset()
        self._call = OpenCall()
        # The lookahead of the last check.
        self.ahead = Lookahead(b"", 0, 1, None)

    def save(self) -> _State:
        return self._prose, self._quotation, self._mentioned, self._call

    def restore(self, state: _State) -> None:
        self._prose, self._quotation, self._mentioned, self._call = state

    def passed(self, kind: Kind, length: int) -> None:
        """A real marker of this length has just been added to the output."""
        end, call = len(self._output), self._call
        self._prose, self._quotation, self._mentioned = Prose(end, end, end), Quotation(end), frozenset()
        if not (syntax := self._syntax):
            return
        if kind is Kind.CALL_START:
            self._call = OpenCall(start=end)
        elif kind is Kind.BLOCK_CLOSE:
            self._call = OpenCall(interrupted=not (length or syntax.call_close or self._string_ends))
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

    @property
    def at_line_start(self) -> bool:
        return len(self._output) == self._prose.start or self._output.endswith(b"\n")

    @property
    def in_quoted_call(self) -> bool:
        """As of the last marker. The call may have ended since."""
        return bool(self._quotation.call)

    def call_without_opener(self, data: bytes, at: int, natural_end: bool | None, code: CodeState) -> bool:
        """At the start of a line, outside code."""
        if not self._starts.recoverable_call(Lookahead(data, at, prose_markers.LOOKAHEAD, natural_end)):
            return False
        self._quotation, _ = self._quotation.caught_up(self._output, code, self._table)
        return not self._quotation.mark

    def unmarked(self, move: Move, data: bytes, at: int, natural_end: bool | None) -> Decision:
        """Of bytes that are no marker, where the mode expects one."""
        self.ahead = ahead = Lookahead(data, at, prose_markers.LOOKAHEAD, natural_end)
        if move.check is Check.NEXT_CALL:
            return Decision(move if self._starts.body_follows(ahead) else move.otherwise)
        length = self._headers.length(ahead)
        return Decision(move, length) if length else Decision(move.otherwise)

    def recipient(self, move: Move, data: bytes, at: int, natural_end: bool | None) -> Decision:
        self.ahead = ahead = Lookahead(data, at, prose_markers.LOOKAHEAD, natural_end)
        return Decision(move if self._headers.is_call(ahead) else move.otherwise)

    def _unannounced_call(self, place: Place, data: bytes, at: int, natural_end: bool | None) -> bool:
        """Whether a call starts here, in a format whose opener is absent or is ordinary text too."""
        start, end = self._prose.start, len(self._output)
        first = _INK.search(self._output, start, min(end, start + value_ends.LOOKAHEAD))
        if not first and end - start > value_ends.LOOKAHEAD:
            return False
        if first:
            # Inside a sentence or a JSON answer, it is an example.
            glued = place is Place.GLUED and self._output[-1] in b".!?"
            if self._json_answer or first[0] in b"{[" or not (glued or place in _BETWEEN_SENTENCES):
                return False
        return self._starts.callable_call(Lookahead(data, at, value_ends.LOOKAHEAD, natural_end))

    def _call_starts_here(self, place: Place, data: bytes, at: int, natural_end: bool | None) -> bool:
        ahead = Lookahead(data, at, prose_markers.LOOKAHEAD, natural_end)
        if not self._starts.recoverable_call(ahead):
            return False
        # In the middle of a sentence it is an example, unless it is laid out on lines as a real one is.
        in_sentence = (
            place is Place.WORD and not self._output.endswith((b": ", b"  ")) and self._output[-1:].isascii()
        )
        return not in_sentence or b"\n" in data[at : at + ahead.position]

    def in_prose(
        self,
        move: Move,
        marker: bytes,
        data: bytes,
        at: int,
        natural_end: bool | None,
        code: CodeState,
        thinking: bool,
    ) -> Decision:
        output = self._output
        self.ahead = ahead = Lookahead(data, at + len(marker), prose_markers.LOOKAHEAD, natural_end)
        if move.check is Check.THINK_CLOSER and prose_markers.alone_in_quotes(output, ahead):
            return TEXT
        # Otherwise only inline code keeps a thought from ending, so most are spared the scan.
        if move.check is Check.THINK_CLOSER and not (code.inline_ticks or self.in_quoted_call):
            return Decision(move)
        quotation, code = self._quotation.caught_up(output, code, self._table)
        place = self._place(move, code)
        if move.check is Check.THINK_CLOSER:
            # The last backtick may have closed code that began on an earlier line.
            width = code.inline_ticks if quotation.mark or place is Place.QUOTED else 0
            mentioned = width and prose_markers.ticks_close_on_this_line(ahead, width)
            decision = TEXT if mentioned else Decision(move)
        elif move.check is Check.ANSWER_CLOSER and ahead.at_eos():
            decision = Decision(move)
        elif not quoting.is_quoted(move, place, quotation, output, code):
            decision = self._unquoted(move, marker, place, data, at, natural_end)
        else:
            decision = TEXT
            # A quoted call that never ends must not hide a real one, so an opener in it starts another.
            if move.check in _OPENERS or not quotation.call:
                # Without the margin that a block quote gives each line.
                text = data[at : at + prose_markers.LOOKAHEAD].replace(b"\n>", b"\n ")
                whole = Lookahead(text, 0, prose_markers.LOOKAHEAD, natural_end)
                if (body := quoting.body_offset(move, marker, whole, self._starts)) is not None:
                    decision = self._quoted_call(move, place, quotation, code, thinking)
                    quotation = quotation.with_call(len(output) + body, code)
            if place is Place.QUOTED and not code.inside:
                quotation = quotation.to_end_of_line()
        self._quotation = quotation
        return decision._replace(code=code)

    def _quoted_call(
        self, move: Move, place: Place, quotation: Quotation, code: CodeState, thinking: bool
    ) -> Decision:
        """It is text, but a later stage may find that what seemed to quote it never closes."""
        if not self._tools.callable or move.check not in (*_OPENERS, Check.INNER_TAG):
            return TEXT
        if code.fenced:
            return _POSSIBLE_CALL if move.check is Check.BLOCK_OPENER and not thinking else TEXT
        certain = place is Place.QUOTED or quotation.is_certain(self._output)
        return TEXT if certain else Decision(notice=Kind.QUOTED_CALL)

    def _unquoted(
        self, move: Move, marker: bytes, place: Place, data: bytes, at: int, natural_end: bool | None
    ) -> Decision:
        ahead = self.ahead
        if move.check is Check.NO_OPENER:
            return _POSSIBLE_CALL if self._call_starts_here(place, data, at, natural_end) else TEXT
        if move.check is Check.MISSPELT_OPENER:
            length = misspelt_length(marker, ahead, self._calls)
            ahead.run()
            return Decision(move, length) if length and self._starts.callable_call(ahead) else TEXT
        if move.check is Check.MISSPELT_CLOSER:
            after_call = len(self._output) == self._prose.start > 0
            length = after_call and misspelt_length(marker, ahead, self._calls)
            return Decision(move, length) if length else TEXT
        if move.check is Check.BARE_CALL:
            return Decision(move if self._unannounced_call(place, data, at, natural_end) else None)
        if move.check is Check.PLAIN_OPENER:
            ahead.run()
            real = self._unannounced_call(place, data, at + len(marker) + ahead.position, natural_end)
            return Decision(move if real else None)
        if move.check is Check.ANSWER_CLOSER and self._headers.turn_goes_on(ahead):
            return Decision(move)
        if move.check in (Check.CLOSER, Check.ANSWER_CLOSER):
            if marker not in self._mentioned:
                return Decision(move if prose_markers.closer_is_real(place, ahead.rewind()) else None)
            self._mentioned -= {marker}
            return TEXT
        if move.check is Check.BLOCK_OPENER:
            real = prose_markers.block_opener_is_real(place, ahead, self._starts)
        elif move.check is Check.OPENER:
            real = prose_markers.opener_is_real(place, ahead)
        elif self._call_starts_here(place, data, at, natural_end):
            return Decision(move if move.kind is Kind.LEAK else IMPLIED_OPENER)
        else:
            real = self._call.interrupted or prose_markers.inner_tag_is_real(place, ahead, marker)
        if real:
            return Decision(move)
        if not stands_alone(ahead.rewind()):
            self._mentioned |= {move.closer.encode()}
        return TEXT

    def in_value(self, move: Move, marker: bytes, data: bytes, at: int, natural_end: bool | None) -> Decision:
        if move.check is Check.BARE_QUOTE:
            self.ahead = Lookahead(data, at + len(marker), value_ends.LOOKAHEAD, natural_end)
            return Decision(move if self._quote_ends(marker, self.ahead) else None)
        call, output, ends, check = self._call, self._output, self._ends, move.check
        assert ends
        closer = check is Check.VALUE_CLOSER
        self.ahead = ahead = Lookahead(data, at + closer * len(marker), value_ends.LOOKAHEAD, natural_end)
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

    def _place(self, move: Move, code: CodeState) -> Place:
        if code.inside:
            return Place.QUOTED if self._output.endswith(b"`") else Place.OPEN_QUOTE
        self._prose = prose = self._prose.caught_up(self._output)
        # For these the quotation decides, since a line's count of marks takes in those of its quoted calls.
        return (prose._replace(in_quote=False) if quoting.bears_on_calls(move) else prose).place(self._output)
