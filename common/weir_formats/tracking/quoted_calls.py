"""Finds where a quoted call ends, by the tracker's own table. Nothing in it is read as a call."""

from typing import NamedTuple

from weir_formats.tracking.markdown import CodeState
from weir_formats.tracking.modes import Check, Move, Table

# The other checks look for slips, so without them a value ends at its closer and nowhere else.
_TAKEN = (None, Check.VALUE_CLOSER, Check.BARE_QUOTE, Check.NEXT_CALL)


class QuotedCall(NamedTuple):
    """It never changes, so saving it costs nothing."""

    # How far the output has been read, which is the call's end once `mode` is none.
    scanned: int
    # Markdown's state where the call starts. The call's own newlines and backticks must not change it.
    code: CodeState
    mode: str = "block"
    depth: int = 0

    @property
    def whole(self) -> bool:
        return self.mode == "after call"

    def caught_up(self, output: bytearray, table: Table) -> "QuotedCall":
        data, name, depth = bytes(output[self.scanned :]), self.mode, self.depth
        position = stalls = 0
        # In a format whose markers clash, two modes may hand one back and forth for ever.
        while table[name].in_block and stalls <= len(table):
            mode, start = table[name], position
            at, marker = mode.find(data, position, len(data), more=True)
            move: Move | None = mode.moves.get(marker)
            if name == "after call" and (tick := data.find(b"`", position, at)) >= 0:
                return self._replace(scanned=self.scanned + tick, mode="")
            if mode.only and (other := mode.only[0].search(data, position, at)):
                at, marker, move = other.start(), b"", mode.only[1]
                move = move if other[0].isalpha() else move.otherwise or move
            if not move:
                return QuotedCall(self.scanned + at, self.code, name, depth)
            position = at + len(marker)
            if move.check in _TAKEN:
                depth = depth + move.nesting if mode.in_call else 0
                move = move.outermost if move.outermost and not depth else move
                name, position = move.to, position if move.kind else at
            stalls = stalls + 1 if position == start else 0
        return self._replace(scanned=self.scanned + position, mode="")
