"""Finds repetition at the end of the output. Tokens are spelled as characters, so that `str` searches."""

import re
from collections.abc import Iterator
from operator import ne
from typing import NamedTuple, Self

from weir_decoder.rules.output import Output
from weir_protocol.options import Options

_NUMBER = "\U0010ffff"
_LONG_NUMBER = re.compile(f"{_NUMBER}{{2,}}")
_DIGIT = re.compile(rb"\d")
_LIST_NUMBER = re.compile(r"(?m)^[ \t]*\d+[.)]")
_SYMBOL = re.compile(r"""\d+|[{}\[\]()<>=_/\\#$@;+~^%&\t]|[,.:"](?=[^\s*"”])""")
# Three dots are punctuation, unless they follow a number. More of them lead to a page number.
_ELLIPSIS = re.compile(r"(?<![.\d])\.{3}(?!\.)")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{32}")


class Tail(NamedTuple):
    """The tokens before the index `end`: as they are, and with every number the same."""

    end: int
    exact: str = ""
    folded: str = ""

    def extended(self, output: Output, keep: int) -> "Tail":
        text, offsets, tokens = output.text, output.offsets, output.tokens
        exact = folded = "".join(map(chr, tokens[self.end :]))
        if _DIGIT.search(text, offsets[self.end]):
            folded = "".join(
                _NUMBER if text[offsets[index] : offsets[index + 1]].strip().isdigit() else letter
                for index, letter in enumerate(exact, self.end)
            )
        return Tail(len(tokens), (self.exact + exact)[-keep:], (self.folded + folded)[-keep:])

    def merged(self) -> str:
        """`folded` with one character a number, so that item 10 lines up with item 9."""
        return _LONG_NUMBER.sub(_NUMBER, self.folded) if _NUMBER * 2 in self.folded else self.folded

    def tokens_in(self, length: int) -> int:
        """How many tokens the last `length` characters of `merged` stand for."""
        for number in _LONG_NUMBER.finditer(self.folded[::-1]):
            if number.start() >= length:
                break
            length += len(number[0]) - 1
        return length


class Pattern(NamedTuple):
    """The periods to look for, in tokens, and how many copies make a loop."""

    shortest: int
    longest: int
    copies: int

    def as_requested(self, options: Options) -> Self:
        wanted = options.repetition_detection
        if not (wanted and wanted.max_pattern_size):
            return self
        return type(self)(max(wanted.min_pattern_size, 1), wanted.max_pattern_size, wanted.min_count)

    def find(self, tail: str, least_span: int, longest_probe: int = 8) -> Iterator[tuple[int, int]]:
        """Each period of which the tail ends in two copies or more, with the tokens that they span."""
        probe = tail[-max(1, min(longest_probe, least_span // 2)) :]
        origin = len(tail) - len(probe)
        period = self.shortest
        while (
            period <= origin
            and (at := tail.rfind(probe, max(origin - self.longest, 0), len(tail) - period)) >= 0
        ):
            period = origin - at
            if tail.endswith(tail[-period:] * 2):
                span = _span(tail, period)
                yield period, span
                # Any period that fits twice into this span is only a multiple.
                period = max(period, span // 2)
            period += 1


def cycle_span(tail: str, longest: int) -> int:
    """The length of the cycle that ends the tail, with a period up to `longest`.

    It may be 0 for one of under twice `longest`. Unlike `Pattern.find`, this takes linear time on any text.
    """
    # Only a forward search has a linear worst case.
    backwards = tail[::-1]
    period = backwards.find(backwards[:longest], 1, 2 * longest)
    return _span(tail, period) if period > 0 else 0


def _span(tail: str, period: int) -> int:
    known, beyond = 2 * period, len(tail) + 1
    while beyond - known > 1:
        middle = (known + beyond) // 2
        if tail.endswith(tail[-middle:-period]):
            known = middle
        else:
            beyond = middle
    return known


def near_copies(tail: str, windows: range, tokens_per_change: int) -> Iterator[tuple[int, int]]:
    """Each width whose last two windows differ, but barely, with the tokens that such windows span."""
    shortest, longest = windows.start, windows.stop - 1
    # Ordinary text brings more new tokens than any width could excuse.
    news = set(tail[-shortest:]).difference(tail[-shortest - longest : -shortest])
    if len(news) > max(longest // tokens_per_change, 1):
        return
    for width in windows:
        if 2 * width > len(tail):
            return
        changes = max(width // tokens_per_change, 1)
        if not 0 < _differences(tail, len(tail) - width, width) <= changes:
            continue
        start = len(tail) - 2 * width
        while start >= width and _differences(tail, start, width) <= changes:
            start -= width
        yield width, len(tail) - start


def _differences(tail: str, middle: int, width: int) -> int:
    return sum(map(ne, tail[middle - width : middle], tail[middle : middle + width]))


def without_list_numbers(text: str) -> str:
    return _LIST_NUMBER.sub("", text)


def is_prose(data: bytes, in_fence: bool, data_share: float) -> bool:
    """False for code, tables and data, where honest text repeats far more."""
    # Whole fenced blocks that repeat are no more honest than sentences that do.
    if b"```" in data:
        return True
    # A period starts anywhere, so read it around the corner.
    text = _ELLIPSIS.sub("", without_list_numbers((data * 2).decode(errors="ignore")))
    ink = "".join(text.split())
    if in_fence or "|" in ink or _UNBROKEN.search(text):
        return False
    letters = sum(map(str.isalpha, ink))
    return not ink or (2 * letters >= len(ink) and len(_SYMBOL.findall(text)) < data_share * len(ink))
