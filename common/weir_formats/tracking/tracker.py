"""Turns a choice's bytes into spans, the same ones however the bytes are chunked."""

from typing import Any, cast

from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.declared import DeclaredTools
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind, Span
from weir_formats.tracking.lookahead import Spot, Undecided
from weir_formats.tracking.markdown import LINE_START, CodeState
from weir_formats.tracking.marker_checks import MarkerChecks
from weir_formats.tracking.modes import Decision, Mode, Move, Reading
from weir_formats.tracking.table import IMPLIED_OPENER, table_for

NO_TOOLS = DeclaredTools()

_PHASE_CHANGES = frozenset({Kind.THINK_OPEN, Kind.THINK_CLOSE, Kind.BLOCK_OPEN, Kind.LAYOUT})
_TEXT = (Kind.CONTENT, Kind.REASONING)
_MOST_KNOWN, _LONGEST_KNOWN = 512, 16
_State = tuple[Mode, CodeState, int, int, Any, tuple[bytes, bool, bool]]


class Tracker:
    _mode: Mode

    def __init__(self, config: ParserConfig, tools: DeclaredTools = NO_TOOLS, in_block: bool = False) -> None:
        """With `in_block`, the output starts as if after a block's opener."""
        form = config.chat_format
        self._modes = table_for(form, config.thinking, config.steering, config.json_answer, bool(tools))
        start = "thinking" if config.starts_in_thinking else "answer" if config.starts_in_answer else "start"
        self._enter(self._modes["block" if in_block else start])
        self._code = LINE_START
        self._depth = 0
        # The bytes that are in spans.
        self._output = bytearray()
        self._checks = MarkerChecks(config, tools, self._modes, self._output)
        # Where a call's name has no tag of its own, any line of the answer may start with one.
        bare_names = form.calls.starts_with_name and tools.callable and not config.json_answer
        self._names_start_lines = self._modes["answer"] if bare_names else None
        # Tags after the name show at once that it is a call. In other syntaxes, only the call's end does.
        self._tags_follow = isinstance(form.calls.syntax, Tags)
        # Fed, but in no span yet, since it may be a marker.
        self.pending = b""
        # `pending` starts with a whole marker, and the bytes after it will tell whether that is real.
        self.undecided = False
        # Whether ordinary bytes would change nothing but the output.
        self._steady = False

    @property
    def in_code(self) -> bool:
        """In inline code, a fence, or a string in a JSON answer or in a JSON call's arguments."""
        return self._mode.quoted or self._code.inside

    @property
    def in_header(self) -> bool:
        """Between two messages of a format with channels, or before the first."""
        return self._mode.kind is Kind.LAYOUT and not self.in_block

    @property
    def in_fence(self) -> bool:
        return self._code.fenced

    @property
    def plain_span(self) -> tuple[Kind, bool]:
        """The kind of bytes that are `plain`, and whether they are code."""
        return self._mode.kind, self._mode.quoted or self._code.form is not None

    def plain(self, data: bytes) -> bool:
        """Whether these bytes would be one span and change nothing, however they were chunked."""
        return self._steady and not self._mode.notable.search(data)

    def skip(self, data: bytes) -> bool:
        """Take the bytes if they are `plain` reasoning or content, and make no span."""
        mode = self._mode
        if self._steady and mode.kind in _TEXT and not mode.notable.search(data):
            self._output += data
            return True
        return False

    def feed(self, data: bytes) -> list[Span]:
        mode = self._mode
        if self._steady and data and not mode.notable.search(data):
            start = len(self._output)
            self._output += data
            return [Span(mode.kind, data, start, mode.quoted or self._code.form is not None)]
        if mode.known is None or self.pending or not data:
            return self._read(data, None)
        return self.feed_value(data) or self._read_and_note(data, mode.known)

    def feed_value(self, data: bytes) -> list[Span]:
        """Like `feed`, for bytes that are known to stay inside a call's value. Any others are not taken."""
        mode, output = self._mode, self._output
        if mode.kind is not Kind.VALUE or not self._steady:
            return []
        if not mode.notable.search(data):
            output += data
            return [
                Span(Kind.VALUE, data, len(output) - len(data), mode.quoted or self._code.form is not None)
            ]
        if not (reading := mode.known and mode.known.get((data, self._depth))):
            return []
        parts, self._mode, self._depth = reading
        spans = []
        for part, code in parts:
            spans.append(Span(Kind.VALUE, part, len(output), code))
            output += part
        return spans

    def _read_and_note(self, data: bytes, known: dict[tuple[bytes, int], Reading]) -> list[Span]:
        key, spans = (data, self._depth), self._read(data, None)
        stayed = self._mode.known is not None and all(span.kind is Kind.VALUE for span in spans)
        if stayed and not self.pending and len(data) <= _LONGEST_KNOWN:
            if len(known) >= _MOST_KNOWN:
                known.clear()
            known[key] = Reading(tuple((span.data, span.code) for span in spans), self._mode, self._depth)
        return spans

    def flush(self, natural: bool = False) -> list[Span]:
        """The output has ended, `natural`ly if the model chose to end it."""
        return self._read(b"", natural)

    def spans_if_ended(self) -> list[Span]:
        """What the pending bytes would be if the model ended its turn here. Nothing changes."""
        state = self.save()
        spans = self.flush(natural=True)
        self.restore(state)
        return spans

    def save(self) -> object:
        waiting = self.pending, self.undecided, self._steady
        return self._mode, self._code, self._depth, len(self._output), self._checks.save(), waiting

    def restore(self, state: object) -> None:
        """Only to a state that came before the present one."""
        mode, self._code, self._depth, length, checks, waiting = cast(_State, state)
        self.pending, self.undecided, self._steady = waiting
        del self._output[length:]
        self._checks.restore(checks)
        self._enter(mode)

    def _enter(self, mode: Mode) -> None:
        self._mode = mode
        # Fields, not properties: the rules read them several times a token.
        self.thinking, self.in_block, self.in_call = mode.thinking, mode.in_block, mode.in_call

    def _read(self, data: bytes, natural_end: bool | None) -> list[Span]:
        spans: list[Span] = []
        data, self.pending = self.pending + data, b""
        self.undecided = False
        before, position, stalls = len(self._output), 0, 0
        try:
            while position < len(data):
                start, position = position, self._step(data, position, spans, natural_end)
                stalls = stalls + 1 if position == start else 0
                # In a format whose markers clash, two modes may hand one back and forth for ever.
                if stalls > len(self._modes):
                    self._text(data[position : position + 1], spans)
                    position += 1
        except Undecided:
            self.pending = data[len(self._output) - before :]
            self.undecided = True
        self._steady = (
            not self.pending
            and (not self._mode.prose or self._code.steady)
            and not (self._names_start_lines and self._checks.prose.at_line_start)
        )
        return spans

    def _step(self, data: bytes, start: int, spans: list[Span], natural_end: bool | None) -> int:
        """Reads up to and through the next marker, and returns where it stopped."""
        mode, stop = self._mode, len(data)
        if mode is self._names_start_lines:
            if (
                self._checks.prose.at_line_start
                and not self._code.inside
                and self._checks.prose.call_without_opener(Spot(data, start, natural_end), self._code)
            ):
                if self._tags_follow:
                    self._move(IMPLIED_OPENER, b"", spans)
                    return start
                self._emit(Kind.POSSIBLE_CALL, b"", spans)
                self._text(data[start : start + 1], spans)
                return start + 1
            stop = data.find(b"\n", start) + 1 or stop
        at, marker = mode.find(data, start, stop, natural_end is None)
        if mode.only and (other := mode.only[0].search(data, start, at)):
            self._text(data[start : other.start()], spans)
            return other.start() + self._meet(mode.only[1], b"", data, other.start(), spans, natural_end)
        self._text(data[start:at], spans)
        if at == stop:
            return at
        found = marker or data[at:]
        if mode.prose and self._code.inside and found not in self._even_in_code():
            # Only its first byte, since a marker that counts in code may start inside it.
            self._text(found[:1], spans)
            return at + 1
        if marker:
            return at + self._meet(mode.moves[marker], marker, data, at, spans, natural_end)
        self.pending = found
        return len(data)

    def _even_in_code(self) -> set[bytes]:
        # A fence that a quoted call has opened in a value is none.
        fenced = self._code.fenced and not self._checks.prose.in_quoted_call
        return self._mode.even_in_fence if fenced else self._mode.even_inline

    def _meet(
        self, move: Move, marker: bytes, data: bytes, at: int, spans: list[Span], natural_end: bool | None
    ) -> int:
        """Acts on a marker, or passes it on as text. Returns how many bytes that consumed."""
        decision = Decision(move)
        if move.check:
            decision = self._checks.decide(move, marker, Spot(data, at, natural_end), self._code, self._mode)
        self._code = decision.code or self._code
        if decision.move:
            marker = data[at : at + decision.length] or marker
            self._move(decision.move, marker, spans)
            return len(marker) if decision.move.kind else 0
        if decision.notice:
            self._emit(decision.notice, b"", spans, self._code.inside)
        self._text(marker, spans)
        return len(marker)

    def _move(self, move: Move, marker: bytes, spans: list[Span]) -> None:
        self._depth = self._depth + move.nesting if self._mode.in_call else 0
        if move.outermost and not self._depth:
            move = move.outermost
        for kind in move.implied:
            self._emit_marker(kind, b"", spans)
        if move.kind:
            self._emit_marker(move.kind, marker, spans, self._mode.quoted)
        if move.then:
            self._emit_marker(move.then, b"", spans)
        self._code = LINE_START if move.kind in _PHASE_CHANGES else self._code.settled()
        self._enter(self._modes[move.to])

    def _text(self, data: bytes, spans: list[Span]) -> None:
        if not data:
            return
        mode = self._mode
        if not mode.prose:
            self._emit(mode.kind, data, spans, mode.quoted)
            return
        self._code, parts = self._code.read(data)
        for part, code in parts:
            self._emit(mode.kind, part, spans, code)

    def _emit_marker(self, kind: Kind, data: bytes, spans: list[Span], code: bool = False) -> None:
        self._emit(kind, data, spans, code)
        if kind is not Kind.VALUE:
            self._checks.passed(kind, len(data))

    def _emit(self, kind: Kind, data: bytes, spans: list[Span], code: bool = False) -> None:
        spans.append(Span(kind, data, len(self._output), code))
        self._output += data
