"""The parts that the tracker's table is made of."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from weir_formats.markers import any_of
from weir_formats.spans import Kind
from weir_formats.tracking.markdown import CodeState


class Check(Enum):
    """What must be asked of a marker's surroundings before it counts."""

    # In prose.
    OPENER = auto()
    BLOCK_OPENER = auto()
    INNER_TAG = auto()
    CLOSER = auto()
    THINK_CLOSER = auto()
    NO_OPENER = auto()
    ANSWER_CLOSER = auto()
    # An opener that is ordinary text too, and the start of a call that has no opener at all.
    PLAIN_OPENER = auto()
    BARE_CALL = auto()
    # The start of a tag that may stand in for a block's opener or closer.
    MISSPELT_OPENER = auto()
    MISSPELT_CLOSER = auto()
    # In a header.
    RECIPIENT = auto()
    # Where no marker stands.
    HEADER = auto()
    NEXT_CALL = auto()
    # In a raw value.
    VALUE_CLOSER = auto()
    NESTED_TAG = auto()
    NESTED_CALL = auto()
    CALL_CLOSER = auto()
    OTHER_CLOSER = auto()
    BARE_QUOTE = auto()


_TAGGED_STARTS = frozenset({Check.BLOCK_OPENER, Check.INNER_TAG})
CALL_STARTS = _TAGGED_STARTS | {Check.NO_OPENER, Check.PLAIN_OPENER, Check.BARE_CALL, Check.MISSPELT_OPENER}


class Move(NamedTuple):
    """What a marker does. With no `kind` it is not consumed: the next mode reads it again."""

    kind: Kind | None
    to: str
    # Spans with no bytes, which the marker implies before and after itself.
    implied: tuple[Kind, ...] = ()
    then: Kind | None = None
    # How it changes the depth of brackets, and the move in its place where it closes the last one.
    nesting: int = 0
    outermost: "Move | None" = None
    check: Check | None = None
    # The move if the check fails. With none, the marker is text.
    otherwise: "Move | None" = None
    # An opener's closer, which is text too if the opener is only mentioned.
    closer: str = ""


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


class Reading(NamedTuple):
    """A token inside a value: its parts, each with whether it is a string's, and the state after it."""

    parts: tuple[tuple[bytes, bool], ...]
    mode: "Mode"
    depth: int


class Mode:
    """A place in the markup: the markers that count there, and the kind of all other bytes."""

    def __init__(
        self,
        kind: Kind,
        moves: Mapping[str, Move],
        *,
        prose: bool = False,
        thinking: bool = False,
        quoted: bool = False,
        in_block: bool = False,
        in_call: bool = False,
        calls_in_code: bool = False,
        only: tuple[str, Move] | None = None,
    ) -> None:
        """`prose` may hold code. `only` gives the bytes that may stand here, and the move for any other."""
        self.kind = kind
        self.moves = {marker.encode(): move for marker, move in moves.items() if marker}
        self.prose = prose
        self.thinking = thinking
        self.quoted = quoted
        self.in_block = in_block or in_call
        self.in_call = in_call
        self.only = only and (re.compile(b"[^%s]" % re.escape(only[0].encode())), only[1])
        starts = bytes({marker[0] for marker in self.moves})
        # Bytes without any of these are of `kind`, and change nothing.
        self.notable = re.compile(b".", re.DOTALL) if only else _any_byte(starts + b"`~\n" * prose)
        self._starts = _any_byte(starts)
        self._markers = re.compile(any_of(filter(None, moves)).encode())
        # The starts of the markers that are looked at even in a fence, and even in inline code.
        ends = {Check.THINK_CLOSER, Check.ANSWER_CLOSER}
        self.even_in_fence = self._starts_of(ends | _TAGGED_STARTS if calls_in_code else ends)
        self.even_inline = self._starts_of(set(Check) if calls_in_code else ends)
        self._prefixes = {marker[:size] for marker in self.moves for size in range(1, len(marker))}
        self._longest = max(map(len, self.moves), default=0)
        # With no check to run, what a token does here depends only on the depth of brackets. The tracker
        # notes that for the tokens that it meets, since JSON has the same few again and again.
        unchecked = in_call and kind is Kind.VALUE and not any(move.check for move in self.moves.values())
        self.known: dict[tuple[bytes, int], Reading] | None = {} if unchecked else None
        # The markers that may be a part of a longer one.
        self._parts = {part for part in self.moves for whole in self.moves if part in whole[:-1]}

    def _starts_of(self, checks: set[Check]) -> set[bytes]:
        markers = [marker for marker, move in self.moves.items() if move.check in checks]
        return {marker[:size] for marker in markers for size in range(1, len(marker) + 1)}

    def find(self, data: bytes, start: int, stop: int, more: bool) -> tuple[int, bytes]:
        """The next marker and its place or, if `more` may come, the place of a tail that may become one."""
        found = self._markers.search(data, start, stop)
        if more and (not found or found[0] in self._parts):
            last = found.start() + 1 if found else stop
            for match in self._starts.finditer(data, max(start, len(data) - self._longest), last):
                if data[match.start() :] in self._prefixes:
                    return match.start(), b""
        return (found.start(), found[0]) if found else (stop, b"")


Table = dict[str, Mode]


def _any_byte(values: bytes) -> re.Pattern[bytes]:
    return re.compile(b"[%s]" % re.escape(values) if values else b"(?!)")
