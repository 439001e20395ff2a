"""Tracks one choice's state in a compiled grammar."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from weir_decoder.grammar.alphabet import Alphabet
from weir_decoder.grammar.closing import JsonCloser, next_bytes
from weir_protocol.errors import WeirError

_MAX_FORCED_BYTES = 64
# Output that fits the answer's grammar for this many bytes is no call.
_DECIDING_BYTES = 512


@dataclass(frozen=True)
class CompiledGrammar:
    """The grammar compiled over tokens and over bytes. Searches use bytes, whose masks take microseconds."""

    over_tokens: LLMatcher
    over_bytes: LLMatcher
    lazy: bool
    # The request's field to blame if the grammar fails while it runs.
    field: str
    # None unless the answer may be JSON.
    closer: JsonCloser | None
    # Where calls are allowed too: the answer's grammar alone, over bytes.
    answer: LLMatcher | None
    value_close: bytes


class _Consumed(NamedTuple):
    """The bytes consumed so far, as an immutable linked list, so that saving the state is free."""

    before: "_Consumed | None"
    data: bytes
    length: int
    # They can only be calls, and no JSON answer.
    calls: bool


_NOTHING = _Consumed(None, b"", 0, False)


class Matcher:
    """The `Grammar` that llguidance runs."""

    def __init__(self, compiled: CompiledGrammar, alphabet: Alphabet, stops: NDArray[np.int32]) -> None:
        self.lazy = compiled.lazy
        self._compiled = compiled
        self._alphabet = alphabet
        self._stops = stops
        self._tokens = compiled.over_tokens.deep_copy()
        self._bytes = compiled.over_bytes.deep_copy()
        self._consumed = _NOTHING
        self._mask: NDArray[np.int32] | None = None

    @property
    def can_stop(self) -> bool:
        return self._bytes.is_accepting()

    @property
    def finished(self) -> bool:
        return self.can_stop and not next_bytes(self._bytes)

    def restart(self) -> None:
        self.restore(_NOTHING)

    def allowed(self) -> NDArray[np.int32]:
        if self._mask is None:
            mask = self._alphabet.model_mask(self._tokens.compute_bitmask())
            mask = mask | self._stops if self.can_stop else mask & ~self._stops
            for rest in self._false_closers():
                mask &= ~self._alphabet.starting_with(rest)
            if (error := self._tokens.get_error() or self._bytes.get_error()) or not mask.any():
                why = error.partition("\n")[0] or "no token fits it"
                raise WeirError(f"the schema cannot be followed any further: {why}", self._compiled.field)
            self._mask = mask
        return self._mask

    def advance(self, data: bytes) -> bool:
        if data:
            # An internal llguidance error is not a rejection of the bytes. The next mask reports it.
            if not self._fits(data) and not self._bytes.is_error():
                return False
            self._feed(data)
            consumed = self._consumed
            calls = consumed.calls or self._leaves_answer(data)
            self._consumed = _Consumed(consumed, data, consumed.length + len(data), calls)
        return True

    def forced_bytes(self) -> bytes:
        forced = bytearray()
        while len(forced) < _MAX_FORCED_BYTES and not self.can_stop:
            allowed = next_bytes(self._bytes)
            if allowed.bit_count() != 1:
                break
            forced.append(allowed.bit_length() - 1)
            self._bytes.try_consume_tokens([forced[-1]])
        if forced:
            self._bytes.rollback(len(forced))
        return bytes(forced)

    def closing(self) -> bytes | None:
        compiled, matcher = self._compiled, self._bytes
        if compiled.closer is None or self._consumed.calls:
            return None
        text = self._last(self._consumed.length)
        if compiled.answer:
            matcher = compiled.answer.deep_copy()
            if matcher.try_consume_tokens(list(text)) < len(text):
                return None
        return compiled.closer.close(matcher, text)

    def save(self) -> object:
        return self._consumed

    def restore(self, state: object) -> None:
        here, there = self._consumed, cast(_Consumed, state)
        again = []
        while here is not there:
            if here.length > there.length:
                here = here.before or _NOTHING
            else:
                again.append(there.data)
                there = there.before or _NOTHING
        if undone := self._consumed.length - here.length:
            self._tokens.rollback(undone)
            self._bytes.rollback(undone)
        self._feed(b"".join(reversed(again)))
        self._consumed = cast(_Consumed, state)

    def _leaves_answer(self, data: bytes) -> bool:
        if not self._compiled.answer or self._consumed.length >= _DECIDING_BYTES:
            return False
        text = list(self._last(self._consumed.length) + data)
        return self._compiled.answer.deep_copy().validate_tokens(text) < len(text)

    def _fits(self, data: bytes) -> bool:
        return b"\xff" not in data and self._bytes.validate_tokens(list(data)) == len(data)

    def _feed(self, data: bytes) -> None:
        self._mask = None
        if data:
            self._tokens.try_consume_tokens(list(data))
            self._bytes.try_consume_tokens(list(data))

    def _last(self, count: int) -> bytes:
        """At least the last `count` bytes taken, if there are as many."""
        parts = []
        link = self._consumed
        while link.before and self._consumed.length - link.length < count:
            parts.append(link.data)
            link = link.before
        return b"".join(reversed(parts))

    def _false_closers(self) -> list[bytes]:
        """Bytes to ban: they would complete a closing tag that the grammar reads as value text."""
        if self._compiled.answer and not self._consumed.calls:
            return []
        closer = self._compiled.value_close
        tail = self._last(len(closer))
        rests = [closer[at:] for at in range(len(closer)) if tail.endswith(closer[:at])]
        return [rest for rest in rests if self._fits(rest) and not self._ends_value(rest)]

    def _ends_value(self, rest: bytes) -> bool:
        """Whether `rest` really closes the value: only then is a newline allowed next, but no letter."""
        return self._fits(rest + b"\n") and not self._fits(rest + b"x")
