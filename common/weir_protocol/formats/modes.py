"""The parts that the tracker's table is made of."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from weir_protocol.formats.spans import Kind


class Check(Enum):
    """What must be asked of a marker's surroundings before it counts."""

    # In prose.
    OPENER = auto()
    BLOCK_OPENER = auto()
    INNER_TAG = auto()
    CLOSER = auto()
    THINK_CLOSER = auto()
    JSON_START = auto()
    # In a raw value.
    VALUE_CLOSER = auto()
    NESTED_TAG = auto()
    NESTED_CALL = auto()
    CALL_CLOSER = auto()
    OTHER_CLOSER = auto()


class Move(NamedTuple):
    """What a marker does. With no `kind` it is not consumed: the next mode reads it again."""

    kind: Kind | None
    to: str
    # Spans with no bytes, which the marker implies before and after itself.
    implied: tuple[Kind, ...] = ()
    then: Kind | None = None
    # How it changes the depth of JSON brackets.
    nesting: int = 0
    check: Check | None = None
    # An opener's closer, which is text too if the opener is only mentioned.
    closer: str = ""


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
        self.moves = {marker.encode(): move for marker, move in moves.items()}
        self.prose = prose
        self.thinking = thinking
        self.quoted = quoted
        self.in_block = in_block or in_call
        self.in_call = in_call
        self.only = only and (re.compile(b"[^%s]" % re.escape(only[0].encode())), only[1])
        starts = bytes({marker[0] for marker in self.moves})
        # Bytes without any of these are of `kind`, and change nothing.
        self.notable = re.compile(b"." if only else b"[%s]" % re.escape(starts + b"`~\n" * prose), re.DOTALL)
        self._starts = re.compile(b"[%s]" % re.escape(starts))
        self._markers = re.compile(b"|".join(map(re.escape, sorted(self.moves, key=len, reverse=True))))
        # The starts of the markers that are looked at even in code.
        self.even_in_code = {
            marker[:size]
            for marker, move in self.moves.items()
            if move.check is Check.THINK_CLOSER or (calls_in_code and move.check is Check.BLOCK_OPENER)
            for size in range(1, len(marker) + 1)
        }
        self._prefixes = {marker[:size] for marker in self.moves for size in range(1, len(marker))}
        self._longest = max(map(len, self.moves))

    def find(self, data: bytes, start: int, stop: int) -> tuple[int, bytes]:
        """The next marker and its place; failing that, the place of a tail that may become one."""
        if match := self._markers.search(data, start, stop):
            return match.start(), match[0]
        for match in self._starts.finditer(data, max(start, len(data) - self._longest), stop):
            if data[match.start() :] in self._prefixes:
                return match.start(), b""
        return stop, b""
