"""One choice's place in a compiled grammar."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from weir_decoder.grammar.alphabet import Alphabet
from weir_decoder.grammar.closing import JsonCloser, next_bytes
from weir_protocol.errors import WeirError

_MOST_FORCED = 64


@dataclass(frozen=True)
class CompiledGrammar:
    """A grammar at its start, twice: masks over bytes take microseconds, so searches use `over_bytes`."""

    over_tokens: LLMatcher
    over_bytes: LLMatcher
    lazy: bool
    # The request's field to blame if the grammar fails while it runs.
    field: str
    # None unless the answer may be JSON.
    closer: JsonCloser | None
    value_close: bytes


class _Taken(NamedTuple):
    """The bytes taken so far, as a chain, so that saving them costs nothing."""

    before: "_Taken | None"
    data: bytes
    length: int
    # The first byte that is not white space, which tells calls from a JSON answer.
    first: bytes


_NOTHING = _Taken(None, b"", 0, b"")


class Matcher:
    """The `Grammar` that llguidance runs."""

    def __init__(self, compiled: CompiledGrammar, alphabet: Alphabet, stops: NDArray[np.int32]) -> None:
        self.lazy = compiled.lazy
        self._compiled = compiled
        self._alphabet = alphabet
        self._stops = stops
        self._tokens = compiled.over_tokens.deep_copy()
        self._bytes = compiled.over_bytes.deep_copy()
        self._taken = _NOTHING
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
            # A failure of llguidance's is not a refusal. The next mask reports it.
            if not self._fits(data) and not self._bytes.is_error():
                return False
            self._feed(data)
            taken = self._taken
            self._taken = _Taken(taken, data, taken.length + len(data), taken.first or data.lstrip()[:1])
        return True

    def forced_bytes(self) -> bytes:
        forced = bytearray()
        while len(forced) < _MOST_FORCED and not self.can_stop:
            allowed = next_bytes(self._bytes)
            if allowed.bit_count() != 1:
                break
            forced.append(allowed.bit_length() - 1)
            self._bytes.try_consume_tokens([forced[-1]])
        if forced:
            self._bytes.rollback(len(forced))
        return bytes(forced)

    def closing(self) -> bytes | None:
        if self._compiled.closer is None or self._taken.first == b"<":
            return None
        return self._compiled.closer.close(self._bytes, self._last(self._taken.length))

    def save(self) -> object:
        return self._taken

    def restore(self, state: object) -> None:
        here, there = self._taken, cast(_Taken, state)
        again = []
        while here is not there:
            if here.length > there.length:
                here = here.before or _NOTHING
            else:
                again.append(there.data)
                there = there.before or _NOTHING
        if undone := self._taken.length - here.length:
            self._tokens.rollback(undone)
            self._bytes.rollback(undone)
        self._feed(b"".join(reversed(again)))
        self._taken = cast(_Taken, state)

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
        link = self._taken
        while link.before and self._taken.length - link.length < count:
            parts.append(link.data)
            link = link.before
        return b"".join(reversed(parts))

    def _false_closers(self) -> list[bytes]:
        """What would complete a value's closer where the grammar would take it for part of the value."""
        if self._compiled.closer and self._taken.first != b"<":
            return []
        closer = self._compiled.value_close
        tail = self._last(len(closer))
        rests = [closer[at:] for at in range(len(closer)) if tail.endswith(closer[:at])]
        return [rest for rest in rests if self._fits(rest) and not self._ends_value(rest)]

    def _ends_value(self, rest: bytes) -> bool:
        """Only after a real closer may a newline come, but no letter."""
        return self._fits(rest + b"\n") and not self._fits(rest + b"x")
