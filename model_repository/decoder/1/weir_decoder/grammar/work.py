"""The jobs that work on grammars."""

import time
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from weir_decoder.grammar.alphabet import Alphabet
from weir_decoder.grammar.checks import compiled
from weir_decoder.grammar.closing import JsonCloser, shortest_form
from weir_decoder.grammar.fitting import Fitted, tried
from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema, grammar_text
from weir_decoder.vocabulary import Vocabulary
from weir_formats.schema.keywords import subschemas
from weir_protocol.settings.rules import RuleSettings

_CACHED_CLOSERS = 8
_MAX_SAMPLES = 64
# CPU time allowed for finding example strings for patterns. They only help to close truncated JSON.
SAMPLING_SECONDS = 1.0


class GrammarWork:
    """A resident of the workers. A spec comes as JSON, which the decoder need not parse."""

    def __init__(self, vocabulary: Vocabulary, settings: RuleSettings) -> None:
        self.vocabulary = vocabulary
        self._settings = settings
        self._closers = lru_cache(_CACHED_CLOSERS)(self._closer)
        # In a host: its grammar over bytes and over tokens, and the copies of those by their numbers.
        self._starts: tuple[LLMatcher, ...] = ()
        self._copies: dict[int, LLMatcher] = {}

    @cached_property
    def alphabet(self) -> Alphabet:
        return Alphabet(self.vocabulary)

    def fit(self, spec: bytes, without: tuple[str, ...], ordered: bool) -> Fitted | None:
        asked = msgspec.json.decode(spec, type=GrammarSpec)
        return tried(asked, without, ordered, self.alphabet.bytes_only, self._settings.json_whitespace)

    def matchers(self, text: str, field: str) -> tuple[LLMatcher, LLMatcher]:
        """Over bytes and over tokens. They cannot be pickled."""
        return compiled(text, field, self.alphabet.bytes_only), compiled(text, field, self.alphabet.tokens)

    def host(self, text: str, field: str) -> None:
        self._starts = self.matchers(text, field)

    def call(
        self, start: int, copy: int, method: str, args: tuple[Any, ...], dropped: Iterable[int]
    ) -> tuple[Any, float, str]:
        """In a host: what a copy of one of its matchers returns, the CPU time for that, and its error."""
        for each in dropped:
            self._copies.pop(each, None)
        began = time.thread_time()
        if copy not in self._copies:
            self._copies[copy] = self._starts[start].deep_copy()
        matcher = self._copies[copy]
        return getattr(matcher, method)(*args), time.thread_time() - began, matcher.get_error()

    def close(self, spec: bytes, salt: str, text: bytes) -> bytes | None:
        """An ending for this start of an answer."""
        closer, start = self._closers(spec, salt)
        matcher = start.deep_copy()
        return closer.close(matcher, text) if matcher.try_consume_tokens(list(text)) == len(text) else None

    def _closer(self, fitted: bytes, salt: str) -> tuple[JsonCloser, LLMatcher]:
        """With the grammar of the answer alone, since a call is never completed."""
        spec = msgspec.json.decode(fitted, type=GrammarSpec)
        assert spec.answer
        alphabet, limit = self.alphabet, self._settings.closing_bytes
        written = [part.get("pattern") for part in subschemas(spec.answer.schema)]
        patterns = dict.fromkeys(shortest_form(each) for each in written if isinstance(each, str))
        plain = JsonCloser(alphabet.writable, limit)
        samples = []
        deadline = time.thread_time() + SAMPLING_SECONDS
        for pattern in list(patterns)[:_MAX_SAMPLES]:
            if time.thread_time() > deadline:
                break
            text = grammar_text(GrammarSpec(SourcedSchema({"type": "string", "pattern": pattern}, "")), 0)
            if sample := plain.close(LLMatcher(alphabet.bytes_only, text, log_level=0), b""):
                samples.append(sample[1:])
        alone = grammar_text(replace(spec, tools=(), hints=True), self._settings.json_whitespace)
        return JsonCloser(alphabet.writable, limit, samples), compiled(alone, spec.field, alphabet.bytes_only)
