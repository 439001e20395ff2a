"""Compiles a `GrammarSpec`, with a cache."""

import time
from functools import cache, lru_cache, partial

import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from weir_decoder.grammar.alphabet import Alphabet
from weir_decoder.grammar.checks import checked_matcher, matcher_for
from weir_decoder.grammar.closing import JsonCloser, shortest_form
from weir_decoder.grammar.fitting import fitted
from weir_decoder.grammar.matcher import CompiledGrammar
from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema, grammar_text
from weir_decoder.grammar.trial import TrialCompiler
from weir_decoder.vocabulary import Vocabulary
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.schema.schemas import subschemas
from weir_protocol.errors import WeirError
from weir_protocol.settings.rules import RuleSettings

_CACHED_GRAMMARS = 64
_MAX_SAMPLES = 64
# CPU time allowed for finding example strings for patterns. They only help to close truncated JSON.
_SAMPLING_SECONDS = 1.0


class GrammarCompiler:
    """Thread-safe. With `seconds`, a schema is refused if a trial compile takes longer than that."""

    def __init__(self, vocabulary: Vocabulary, settings: RuleSettings, seconds: float | None = None) -> None:
        self._trials = TrialCompiler(seconds, settings.json_whitespace) if seconds else None
        self.vocabulary = vocabulary
        self.alphabet = Alphabet(vocabulary)
        self._settings = settings
        self._cached = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def compile(self, spec: GrammarSpec, salt: str) -> CompiledGrammar:
        """Only requests with the same salt share a grammar, since a hit shows in the time taken."""
        if isinstance(compiled := self._cached(msgspec.json.encode(spec), salt), WeirError):
            raise type(compiled)(compiled.message, compiled.param)
        return compiled

    def _compile(self, key: bytes, salt: str) -> CompiledGrammar | WeirError:
        """A refusal is cached too, since an agent sends the same schemas with every turn."""
        over_bytes: list[LLMatcher] = []
        try:
            asked = msgspec.json.decode(key, type=GrammarSpec)
            spec, relaxed = fitted(asked, lambda tried: over_bytes.append(self._over_bytes(tried)))
            over_tokens = matcher_for(spec, self.alphabet.tokens, self._settings.json_whitespace)
        except WeirError as error:
            return type(error)(error.message, error.param)
        syntax = spec.format.calls.syntax
        return CompiledGrammar(
            over_bytes=over_bytes[-1],
            over_tokens=over_tokens,
            field=spec.field,
            relaxed=relaxed,
            closer=cache(partial(self._closer, spec)) if spec.answer else None,
            value_close=syntax.value_close.encode() if spec.in_block and isinstance(syntax, Tags) else b"",
        )

    def _over_bytes(self, spec: GrammarSpec) -> LLMatcher:
        if self._trials and (spec.schema or spec.text):
            self._trials.check(msgspec.json.encode(spec), spec.field)
        return checked_matcher(spec, self.alphabet.bytes_only, self._settings.json_whitespace)

    def _closer(self, spec: GrammarSpec) -> tuple[JsonCloser, LLMatcher]:
        """With the grammar of the answer alone, since a call is never completed."""
        assert spec.answer
        alphabet, limit = self.alphabet, self._settings.closing_bytes
        written = [part.get("pattern") for part in subschemas(spec.answer.schema)]
        patterns = dict.fromkeys(shortest_form(each) for each in written if isinstance(each, str))
        plain = JsonCloser(alphabet.writable, limit)
        samples = []
        deadline = time.thread_time() + _SAMPLING_SECONDS
        for pattern in list(patterns)[:_MAX_SAMPLES]:
            if time.thread_time() > deadline:
                break
            text = grammar_text(GrammarSpec(SourcedSchema({"type": "string", "pattern": pattern}, "")), 0)
            if sample := plain.close(LLMatcher(alphabet.bytes_only, text, log_level=0), b""):
                samples.append(sample[1:])
        alone = replace(spec, tools=(), hints=True)
        matcher = matcher_for(alone, alphabet.bytes_only, self._settings.json_whitespace)
        return JsonCloser(alphabet.writable, limit, samples), matcher
