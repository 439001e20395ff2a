"""The transitions around the calls of a block, which every syntax shares."""

from collections.abc import Iterable
from typing import NamedTuple

from weir_formats.markers import SPACE, is_distinct, pieces_of
from weir_formats.spans import Kind
from weir_formats.tracking.modes import Check, Mode, Move, Table

_PROSE = Move(None, "answer", (Kind.BLOCK_CLOSE,))


class Block(NamedTuple):
    """A format's call block, as a syntax needs to know it."""

    openers: list[str]
    closers: list[str]
    # With channels, what ends any message.
    message_end: str
    # Where the call's name stands in a message's header, what ends that header.
    header_end: str
    many: bool
    listed: bool
    separator: str

    def ends(self, *implied: Kind) -> dict[str, Move]:
        """A block ends at its closer, or at the next opener if the model forgot to close it."""
        moves = dict.fromkeys(self.openers, Move(None, "answer", (*implied, Kind.BLOCK_CLOSE)))
        moves |= dict.fromkeys(self.closers, Move(Kind.BLOCK_CLOSE, "answer", implied))
        if self.message_end:
            moves[self.message_end] = Move(None, "header", (*implied, Kind.BLOCK_CLOSE))
        return moves

    def between_calls(self, start: str, to: str, filler: str = "", layout: Iterable[str] = ()) -> Table:
        """`start` is the marker that starts a call, if any. `layout` is what may follow a whole one."""
        moves = self.ends() | ({start: Move(Kind.CALL_START, to)} if start else {})
        pieces = [piece for text in (*layout, self.separator) for piece in pieces_of(text)]
        first = dict.fromkeys(filter(is_distinct, pieces), Move(Kind.LAYOUT, "block")) | moves
        after = dict.fromkeys(pieces, Move(Kind.LAYOUT, "after call")) | moves
        if self.listed:
            after["]"] = Move(Kind.LAYOUT, "after call") if self.closers else Move(Kind.BLOCK_CLOSE, "answer")
        unmarked = Move(None, to, (Kind.CALL_START,))
        # Prose after a whole call means that the closer was forgotten, or that there is none.
        other = (
            _PROSE if start or not self.many else unmarked._replace(check=Check.NEXT_CALL, otherwise=_PROSE)
        )
        return {
            "block": Mode(
                Kind.FILLER,
                first,
                in_block=True,
                only=None if start else (SPACE + "[]" * self.listed, unmarked),
            ),
            "after call": Mode(Kind.FILLER, after, in_block=True, only=(SPACE + filler, other)),
        }


def in_call(kind: Kind, moves: dict[str, Move], quoted: bool = False) -> Mode:
    return Mode(kind, moves, in_call=True, quoted=quoted)


def string_moves(kind: Kind, mode: str, end: Move, quote: str = '"') -> dict[str, Move]:
    """Of a string with backslash escapes."""
    return {f"\\{quote[0]}": Move(kind, mode), "\\\\": Move(kind, mode), quote: end}
