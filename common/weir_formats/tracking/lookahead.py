"""Reads the bytes after a marker, and says so when they have not all arrived."""

import re
from typing import NamedTuple

# The most bytes after a marker in prose that may decide it.
IN_PROSE = 256

_SPACE = re.compile(rb"[ \t\r\n]*")


class Undecided(Exception):
    """The answer depends on bytes that the model has not written yet."""


class Lookahead:
    """A cursor over at most `limit` bytes. A read gives its final answer or raises `Undecided`.

    A decision that is built from such reads is the same however the output is chunked.
    """

    def __init__(self, data: bytes, start: int, limit: int, natural_end: bool | None) -> None:
        """`natural_end` is None while the output goes on, and otherwise whether the model chose to end it."""
        self._data = data[start : start + limit]
        full = len(self._data) == limit
        self._more = natural_end is None and not full
        # The model's own end of turn follows these bytes.
        self.reaches_eos = bool(natural_end) and not full
        self.position = 0

    def peek(self) -> bytes:
        """The next byte, or none at the end."""
        if self._more and self.position == len(self._data):
            raise Undecided
        return self._data[self.position : self.position + 1]

    def at_eos(self) -> bool:
        return not self.peek() and self.reaches_eos

    def take(self, *literals: bytes) -> bytes:
        """Moves past the first of these that comes next, and returns it."""
        rest = self._data[self.position :]
        for literal in filter(None, literals):
            if rest.startswith(literal):
                self.position += len(literal)
                return literal
            if self._more and literal.startswith(rest):
                raise Undecided
        return b""

    def run(self, pattern: re.Pattern[bytes] = _SPACE) -> bytes:
        """Moves past a run of one class of bytes, by default white space, and returns it."""
        match = pattern.match(self._data, self.position)
        assert match
        self.position = match.end()
        self.peek()
        return match[0]

    def first(self, *literals: bytes) -> bytes:
        """Whichever of these occurs first from here on. The cursor stays."""
        found = [
            (at, literal) for literal in literals if (at := self._data.find(literal, self.position)) >= 0
        ]
        if not found and self._more:
            raise Undecided
        return min(found)[1] if found else b""

    def skip_past(self, literal: bytes) -> bool:
        """Moves past the next occurrence of it, if there is one."""
        if found := self.first(literal):
            self.position = self._data.index(literal, self.position) + len(literal)
        return bool(found)

    def rewind(self) -> "Lookahead":
        self.position = 0
        return self


class Spot(NamedTuple):
    """A place in the bytes that are being read."""

    data: bytes
    at: int
    natural_end: bool | None

    def ahead(self, skip: int = 0, limit: int = IN_PROSE) -> Lookahead:
        return Lookahead(self.data, self.at + skip, limit, self.natural_end)
