"""Turns a choice's bytes into spans, the same ones however the bytes are cut."""

from typing import cast

from weir_protocol.formats.dialects import THINK_CLOSE
from weir_protocol.formats.markdown import LINE_START, Code
from weir_protocol.formats.modes import Mode, Move
from weir_protocol.formats.spans import Kind, Span
from weir_protocol.formats.table import JSON_VALUE_END, table_for
from weir_protocol.frames import ParserConfig

_THINK_CLOSE = THINK_CLOSE.encode()
_PHASE_CHANGES = frozenset({Kind.THINK_OPEN, Kind.THINK_CLOSE, Kind.BLOCK_OPEN})
_State = tuple[Mode, Code, int, int, bytes, bool]


class Tracker:
    def __init__(self, parser_config: ParserConfig) -> None:
        self._modes = table_for(parser_config.dialect, parser_config.steering, parser_config.json_answer)
        self._enter(self._modes["thinking" if parser_config.starts_in_thinking else "start"])
        self._code = LINE_START
        self._depth = 0
        self._offset = 0
        # Fed, but in no span yet, since it may become a marker.
        self.pending = b""
        # Whether ordinary bytes would change nothing but the offset.
        self._steady = False

    @property
    def in_code(self) -> bool:
        """In inline code, a fence, or a string in a JSON answer or in a JSON call's arguments."""
        return self._mode.quoted or self._code.inside

    @property
    def in_fence(self) -> bool:
        return self._code.fenced

    def feed(self, data: bytes) -> list[Span]:
        mode = self._mode
        if self._steady and data and not mode.notable.search(data):
            start = self._offset
            self._offset = start + len(data)
            return [Span(mode.kind, data, start, mode.quoted or self._code.form is not None)]
        spans: list[Span] = []
        data, self.pending = self.pending + data, b""
        position = 0
        while position < len(data):
            position = self._step(data, position, spans)
        self._steady = not self.pending and (not self._mode.prose or self._code.steady)
        return spans

    def flush(self) -> list[Span]:
        """The output has ended, so what is pending is no marker."""
        spans: list[Span] = []
        self._text(self.pending, spans)
        self.pending = b""
        return spans

    def save(self) -> object:
        return self._mode, self._code, self._depth, self._offset, self.pending, self._steady

    def restore(self, state: object) -> None:
        mode, self._code, self._depth, self._offset, self.pending, self._steady = cast(_State, state)
        self._enter(mode)

    def _enter(self, mode: Mode) -> None:
        self._mode = mode
        # Fields, not properties: the rules read them several times a token.
        self.thinking, self.in_block, self.in_call = mode.thinking, mode.in_block, mode.in_call

    def _step(self, data: bytes, start: int, spans: list[Span]) -> int:
        """Reads up to and through the next marker, and returns where it stopped."""
        mode = self._mode
        at, marker = mode.find(data, start)
        if mode.only and (other := mode.only[0].search(data, start, at)):
            self._text(data[start : other.start()], spans)
            self._move(mode.only[1], b"", spans)
            return other.start()
        self._text(data[start:at], spans)
        if at == len(data):
            return at
        found = marker or data[at:]
        if mode.prose and self._code.inside and not (mode.thinking and _THINK_CLOSE.startswith(found)):
            self._text(found, spans)
        elif not marker:
            self.pending = found
        elif not self._move(mode.moves[marker], marker, spans):
            return at
        return at + len(found)

    def _move(self, move: Move, marker: bytes, spans: list[Span]) -> bool:
        """Makes the move, and says whether it consumed the marker."""
        self._depth = self._depth + move.nesting if self._mode.in_call else 0
        if move.nesting < 0 and not self._depth:
            move = JSON_VALUE_END
        for kind in move.implied:
            self._emit(kind, b"", spans)
        if move.kind:
            self._emit(move.kind, marker, spans, self._mode.quoted)
        if move.then:
            self._emit(move.then, b"", spans)
        self._code = LINE_START if move.kind in _PHASE_CHANGES else self._code.settled()
        self._enter(self._modes[move.to])
        return move.kind is not None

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

    def _emit(self, kind: Kind, data: bytes, spans: list[Span], code: bool = False) -> None:
        spans.append(Span(kind, data, self._offset, code))
        self._offset += len(data)
