"""Writes the long lists of a reply's JSON in pieces. Logprobs take far longer to write than to send."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

# The items that are written at a time: a few milliseconds' work, with 20 alternatives each.
_AT_ONCE = 64
_PIECE_BYTES = 64 << 10
# It stands around the number of a list that is still to be written. JSON never has this byte.
_GAP = b"\0"


class LongLists:
    """For one response. Each event or body with lists from `of` goes through `pieces` before the next."""

    def __init__(self) -> None:
        self._later: list[tuple[Callable[[Any], object], Sequence[Any]]] = []
        self._written = 0

    def of(self, write: Callable[[T], object], items: Sequence[T]) -> object:
        """`write` of each item, or a stand-in for that."""
        if not items or (not self._later and self._written + len(items) <= _AT_ONCE):
            self._written += len(items)
            return list(map(write, items))
        self._later.append((write, items))
        return msgspec.Raw(b"%b%d%b" % (_GAP, len(self._later) - 1, _GAP))

    def pieces(self, data: bytes) -> Iterator[bytes] | None:
        """The bytes with their lists filled in, or None if they are whole already."""
        later, self._later, self._written = self._later, [], 0
        return _gathered(_filled(data, later)) if later else None


def _filled(data: bytes, later: list[tuple[Callable[[Any], object], Sequence[Any]]]) -> Iterator[bytes]:
    text, *rest = data.split(_GAP)
    yield text
    for number, text in zip(rest[::2], rest[1::2], strict=True):
        write, items = later[int(number)]
        for start in range(0, len(items), _AT_ONCE):
            yield b"," if start else b"["
            yield msgspec.json.encode(list(map(write, items[start : start + _AT_ONCE])))[1:-1]
        yield b"]" + text


def _gathered(parts: Iterable[bytes]) -> Iterator[bytes]:
    piece = bytearray()
    for part in parts:
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
        piece += part
    yield bytes(piece)
