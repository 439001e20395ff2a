"""Tracks one choice's state in a compiled grammar."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from weir_decoder.grammar.alphabet import Alphabet
from weir_decoder.grammar.closing import next_bytes
from weir_decoder.grammar.metering import MeteredMatcher
from weir_protocol.errors import WeirError

_MAX_FORCED_BYTES = 64


Parser = LLMatcher | MeteredMatcher


@dataclass(frozen=True)
class CompiledGrammar:
    """It starts parsers over tokens and over bytes. Only masks use tokens, since bytes cost far less."""

    over_tokens: Callable[[], Parser]
    over_bytes: Callable[[], Parser]
    # The request's field to blame if the grammar fails while it runs.
    field: str
    # What of the schema it does not enforce.
    relaxed: list[str]
    # Finds an ending for the start of an answer, in a job. None unless the answer may be JSON.
    close: Callable[[bytes], bytes | None] | None
    value_close: bytes


class _Consumed(NamedTuple):
    """The bytes consumed so far, as an immutable linked list, so that saving the state is free."""

    before: "_Consumed | None"
    data: bytes
    length: int

    def last(self, count: int) -> bytes:
        """At least the last `count` bytes, if there are as many."""
        parts, link = [], self
        while link.before and self.length - link.length < count:
            parts.append(link.data)
            link = link.before
        return b"".join(reversed(parts))


_NOTHING = _Consumed(None, b"", 0)


class Matcher:
    """The `Grammar` that llguidance runs."""

    def __init__(
        self, compiled: CompiledGrammar, alphabet: Alphabet, stops: NDArray[np.int32], workers: Executor
    ) -> None:
        self._compiled = compiled
        self._alphabet = alphabet
        self._stops = stops
        self._workers = workers
        self._bytes = compiled.over_bytes()
        self._consumed = _NOTHING
        # This one is made and brought up to date only for a mask.
        self._tokens: Parser | None = None
        self._tokens_consumed = _NOTHING
        self._mask: NDArray[np.int32] | None = None

    @property
    def can_stop(self) -> bool:
        return self._bytes.is_accepting()

    @property
    def finished(self) -> bool:
        return self.can_stop and not (next_bytes(self._bytes) or self._bytes.get_error())

    def restart(self) -> None:
        self.restore(_NOTHING)

    def allowed(self) -> NDArray[np.int32]:
        if self._mask is None:
            self._tokens = tokens = self._tokens or self._compiled.over_tokens()
            _move(tokens, self._tokens_consumed, self._consumed)
            self._tokens_consumed = self._consumed
            bits, can_stop, false_closers = tokens.compute_bitmask(), self.can_stop, self._false_closers()
            if error := tokens.get_error() or self._bytes.get_error():
                raise self._stuck(error.partition("\n")[0])
            mask = self._alphabet.model_mask(bits)
            mask = mask | self._stops if can_stop else mask & ~self._stops
            for rest in false_closers:
                mask &= ~self._alphabet.starting_with(rest)
            if not mask.any():
                raise self._stuck("no token fits it")
            self._mask = mask
        return self._mask

    def accepts(self, data: bytes) -> int:
        if self._compiled.value_close and any(map(data.startswith, self._false_closers())):
            return 0
        return self._accepted(data)

    def advance(self, data: bytes) -> bool:
        if data:
            # An internal llguidance error is not a rejection of the bytes. The next mask reports it.
            if not self._fits(data) and not self._bytes.get_error():
                return False
            self._bytes.try_consume_tokens(list(data))
            self._consumed, self._mask = (
                _Consumed(self._consumed, data, self._consumed.length + len(data)),
                None,
            )
        return True

    def forced_bytes(self) -> bytes:
        """They only save steps, at three calls a byte, so a step that is short of time goes without."""
        if isinstance(self._bytes, MeteredMatcher) and not self._bytes.may_draft:
            return b""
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

    def closing(self) -> Future[bytes | None]:
        return self._workers.submit(self._closing, self._consumed)

    def save(self) -> object:
        return self._consumed

    def restore(self, state: object) -> None:
        _move(self._bytes, self._consumed, cast(_Consumed, state))
        self._consumed, self._mask = cast(_Consumed, state), None

    def _closing(self, consumed: _Consumed) -> bytes | None:
        return self._compiled.close(consumed.last(consumed.length)) if self._compiled.close else None

    def _stuck(self, why: str) -> WeirError:
        return WeirError(f"the schema cannot be followed any further: {why}", self._compiled.field)

    def _accepted(self, data: bytes) -> int:
        return self._bytes.validate_tokens(list(data.partition(b"\xff")[0]))

    def _fits(self, data: bytes) -> bool:
        return self._accepted(data) == len(data)

    def _false_closers(self) -> list[bytes]:
        """Bytes to ban: they would complete a closing tag that the grammar reads as value text."""
        closer = self._compiled.value_close
        tail = self._consumed.last(len(closer))
        rests = [closer[at:] for at in range(len(closer)) if tail.endswith(closer[:at])]
        return [rest for rest in rests if self._fits(rest) and not self._ends_value(rest)]

    def _ends_value(self, rest: bytes) -> bool:
        """Whether `rest` really closes the value: only then is a newline allowed next, but no letter."""
        return self._fits(rest + b"\n") and not self._fits(rest + b"x")


def _move(matcher: Parser, start: _Consumed, end: _Consumed) -> None:
    """Takes a matcher from one state to another, by way of the last that they have in common."""
    here, there, again = start, end, []
    while here is not there:
        if here.length > there.length:
            here = here.before or _NOTHING
        else:
            again.append(there.data)
            there = there.before or _NOTHING
    if undone := start.length - here.length:
        matcher.rollback(undone)
    if again:
        matcher.try_consume_tokens(list(b"".join(reversed(again))))
