"""Finds a short suffix that makes truncated JSON fit its schema.

llguidance only says which bytes may come next. So the search walks byte by byte, prefers closing quotes and
brackets, and identifies a grammar state by its set of allowed bytes. If a choice leads back to the same
state, it tries the next one. The grammar takes a `HINT` before a required key, so that no other is added.
"""

import random
import re
import string
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from llguidance import LLMatcher

from weir_decoder.grammar.writing.lark import HINT

_QUOTE, _BACKSLASH = b'"\\'
_PRINTABLE = (string.digits + string.ascii_letters + string.punctuation).encode()
_ANY_BYTE = _PRINTABLE.replace(b"\\", b"") + bytes(range(0x80, 0xFF))
# Cheapest first. A backslash or white space is taken only where nothing else is allowed.
_IN_STRING = bytes(dict.fromkeys(b"a1@Z0.-:_ " + _ANY_BYTE))
_OUTSIDE = bytes(dict.fromkeys(b',:0123456789"ntf[{' + _ANY_BYTE))
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_REPEAT = re.compile(r"(\\[pPux]\{[^}]{0,64}\}|\\.|\[(?:\\.|[^\]\\])*+\]?)|(\*|\+|\{(\d+),\d*\})\??")
# All the walks of one search compute at most this many masks for each byte of its limit.
_MASKS_PER_BYTE = 16
# An ending this short is not worth another walk.
_SHORT = 12
_MAX_TAILS = 512
# The CPU time of one search.
_SECONDS = 0.25


@dataclass
class _JsonState:
    """Where the text stands in JSON's own syntax."""

    in_string: bool
    escaped: bool
    depth: int = 0
    # Changes whenever a string or a number ends.
    scalar: int = 0

    def read(self, byte: int) -> None:
        if self.escaped:
            self.escaped = False
        elif self.in_string:
            self.escaped, self.in_string = byte == _BACKSLASH, byte != _QUOTE
        elif byte in b'"{}[],:':
            self.in_string = byte == _QUOTE
            self.depth += (byte in b"{[") - (byte in b"}]")
            self.scalar += 1


class _Masking(Protocol):
    def compute_bitmask(self) -> bytes: ...


def next_bytes(matcher: _Masking) -> int:
    """Bit b is set if the byte b may come next."""
    return int.from_bytes(matcher.compute_bitmask()[:32], "little") & ((1 << 255) - 1)


def shortest_form(pattern: str) -> str:
    """The pattern, anchored, with each repeat as short as it may be."""

    def least(match: re.Match[str]) -> str:
        return match[1] or f"{{{match[3] or int(match[2] == '+')}}}"

    return f"^(?:{_REPEAT.sub(least, pattern).removeprefix('^').removesuffix('$')})$"


class JsonCloser:
    """`samples` are example strings for the schema's patterns, each with a closing but no opening quote."""

    def __init__(self, writable: int, limit: int, samples: Sequence[bytes] = ()) -> None:
        self._writable = writable
        self._limit = limit
        tails = {sample[at:] for sample in samples for at in range(len(sample) - 1)}
        # One that starts inside an escape may not close its string.
        closing = sorted((len(tail), tail) for tail in tails if _STRING.fullmatch(b'"' + tail))
        self._tails = [list(tail) for _, tail in closing[:_MAX_TAILS]]

    def close(self, matcher: LLMatcher, text: bytes) -> bytes | None:
        """An ending for `text`, which `matcher` has taken. The matcher is left as it was."""
        unclosed = _unclosed_string(text)
        start = _JsonState(bool(unclosed), (len(unclosed) - len(unclosed.rstrip(b"\\"))) % 2 == 1)
        best: bytes | None = None
        choices: dict[int, int] = {}
        budget = _MASKS_PER_BYTE * self._limit
        deadline = time.thread_time() + _SECONDS
        for attempt in range(_MASKS_PER_BYTE * 2):
            # The first walk takes the cheapest bytes, the next two avoid cycles, and the rest also randomize.
            shuffle = random.Random(attempt) if attempt > 2 else None
            choices = {} if shuffle else choices
            max_bytes = self._limit if best is None else len(best) - 1
            fed = self._walk(
                matcher, replace(start), max_bytes, choices if attempt else None, shuffle, deadline
            )
            ending = fed.replace(bytes([HINT]), b"")
            if matcher.is_accepting() and len(ending) <= max_bytes:
                best = ending
            if fed:
                matcher.rollback(len(fed))
            budget -= len(fed)
            if budget <= 0 or (best is not None and (len(best) <= _SHORT or attempt >= 6)):
                break
        return best

    def _walk(
        self,
        matcher: LLMatcher,
        place: _JsonState,
        max_bytes: int,
        choices: dict[int, int] | None,
        shuffle: random.Random | None,
        deadline: float,
    ) -> bytes:
        """Feeds the matcher until it can stop, or is stuck, or has had `max_bytes` or its time."""
        ending = bytearray()
        visits: dict[int, tuple[int, int]] = {}
        sampled = -1
        while len(ending) < max_bytes and not matcher.is_accepting() and time.thread_time() < deadline:
            allowed = next_bytes(matcher) & (self._writable | 1 << HINT)
            step = _closer(allowed, place)
            if not step and allowed >> HINT & 1:
                step, max_bytes = [HINT], max_bytes + 1
            if not step and place.in_string and not place.escaped and sampled != place.scalar:
                # Inside `.*` every state allows the same bytes, so only a sample can show how to finish the
                # pattern.
                sampled, step = place.scalar, self._fitting_tail(matcher)
            if not step:
                order = _IN_STRING if place.in_string else _OUTSIDE
                options = [b for b in order if allowed >> b & 1] or [b for b in b'\\"' if allowed >> b & 1]
                if not options:
                    break
                choice = 0 if choices is None else _choose(allowed, place, choices, visits, shuffle)
                step = [options[choice % len(options)]]
            matcher.try_consume_tokens(step)
            ending += bytes(step)
            for byte in step:
                place.read(byte)
        return bytes(ending)

    def _fitting_tail(self, matcher: LLMatcher) -> list[int]:
        return next((tail for tail in self._tails if matcher.validate_tokens(tail) == len(tail)), [])


def _closer(allowed: int, place: _JsonState) -> list[int]:
    closers = b"}]" if not place.in_string else b"" if place.escaped else b'"'
    return [byte for byte in closers if allowed >> byte & 1][:1]


def _choose(
    allowed: int,
    place: _JsonState,
    choices: dict[int, int],
    visits: dict[int, tuple[int, int]],
    shuffle: random.Random | None,
) -> int:
    """Which option to take in this state. It changes if the last choice cycled or nested deeper."""
    choice = choices.setdefault(allowed, shuffle.randrange(256) if shuffle and place.in_string else 0)
    if visit := visits.get(allowed):
        if visit[0] == place.scalar:
            choice += shuffle.randrange(256) if shuffle else 1
        elif visit[1] < place.depth:
            choice += shuffle.randrange(2) if shuffle else 1
    visits[allowed] = place.scalar, place.depth
    choices[allowed] = choice
    return choice


def _unclosed_string(text: bytes) -> bytes:
    at = 0
    while (at := text.find(b'"', at)) >= 0:
        if not (closed := _STRING.match(text, at)):
            return text[at:]
        at = closed.end()
    return b""
