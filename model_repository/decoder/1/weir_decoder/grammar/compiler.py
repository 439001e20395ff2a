"""From a request's options to a grammar, with a cache of compiled ones."""

import time
from functools import lru_cache
from typing import NamedTuple

import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from weir_decoder.grammar.alphabet import Alphabet
from weir_decoder.grammar.checks import check_tools, matcher_for
from weir_decoder.grammar.closing import JsonCloser, shortest_form
from weir_decoder.grammar.fitting import SpecFitter
from weir_decoder.grammar.interface import Grammar
from weir_decoder.grammar.matcher import CompiledGrammar, Matcher
from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema, grammar_text
from weir_decoder.grammar.trial import TrialCompiler
from weir_decoder.vocabulary import Vocabulary
from weir_protocol.errors import WeirError
from weir_protocol.formats.arguments.tagged.syntax import Tags
from weir_protocol.formats.grammar.schemas import Schema, rewritten
from weir_protocol.frames import ParserConfig
from weir_protocol.options import Options
from weir_protocol.settings.rules import RuleSettings

_CACHED_GRAMMARS = 64
_MAX_SAMPLES = 64
# CPU time allowed for finding example strings for patterns. They only help to close truncated JSON.
_SAMPLING_SECONDS = 1.0


class Built(NamedTuple):
    # One for each of a request's choices.
    grammars: list[Grammar | None]
    # What of the request's schemas they do not enforce.
    relaxed: list[str]


class GrammarCompiler:
    """Thread-safe. With `seconds`, a schema is refused if a trial compile takes longer than that."""

    def __init__(self, vocabulary: Vocabulary, settings: RuleSettings, seconds: float | None = None) -> None:
        self._trials = TrialCompiler(seconds, settings.json_whitespace) if seconds else None
        self._vocabulary = vocabulary
        self._settings = settings
        self._alphabet = Alphabet(vocabulary)
        self._tried = lru_cache(_CACHED_GRAMMARS)(self._try)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def build(self, options: Options, parser_config: ParserConfig | None, count: int) -> Built:
        if (
            options.continue_final_message
            and parser_config
            and (options.constrains_answer or options.call_required)
        ):
            raise WeirError("cannot go with response_format or a required call", "continue_final_message")
        try:
            fitter = SpecFitter(
                options, parser_config, lambda spec: self._over_bytes(msgspec.json.encode(spec))
            )
            spec, relaxed = fitter.fit()
            if not (spec.answer or spec.text or spec.tools):
                return Built([None] * count, [])
            compiled = self._compiled(msgspec.json.encode(spec))
        except RecursionError:
            field = "response_format" if options.constrains_answer else "tools"
            raise WeirError(
                "a schema is nested too deeply, or is only a reference to itself", field
            ) from None
        stops = self._alphabet.mask_of(
            [*self._vocabulary.stops(raw=parser_config is None), *options.stop_token_ids]
        )
        return Built([Matcher(compiled, self._alphabet, stops) for _ in range(count)], relaxed)

    def _over_bytes(self, key: bytes) -> LLMatcher:
        if isinstance(tried := self._tried(key), WeirError):
            raise type(tried)(tried.message, tried.param)
        return tried

    def _try(self, key: bytes) -> LLMatcher | WeirError:
        """A refusal is cached too, since an agent sends the same schemas with every turn."""
        spec = msgspec.json.decode(key, type=GrammarSpec)
        alphabet, whitespace = self._alphabet, self._settings.json_whitespace
        try:
            if self._trials and (spec.answer or spec.text or any(tool.parameters for tool in spec.tools)):
                self._trials.check(key, spec.field)
            check_tools(spec, alphabet.bytes_only, whitespace)
            return matcher_for(spec, alphabet.bytes_only, whitespace)
        except WeirError as error:
            return type(error)(error.message, error.param)

    def _compile(self, key: bytes) -> CompiledGrammar:
        spec = msgspec.json.decode(key, type=GrammarSpec)
        alphabet, whitespace = self._alphabet, self._settings.json_whitespace
        syntax = spec.format.calls.syntax
        answer = replace(spec, tools=()) if (spec.answer or spec.text) and spec.tools else None
        return CompiledGrammar(
            over_bytes=self._over_bytes(key),
            over_tokens=matcher_for(spec, alphabet.tokens, whitespace),
            lazy=spec.lazy,
            field=spec.field,
            closer=self._closer(spec.answer) if spec.answer else None,
            answer=matcher_for(answer, alphabet.bytes_only, whitespace) if answer else None,
            value_close=syntax.value_close.encode() if spec.tools and isinstance(syntax, Tags) else b"",
        )

    def _closer(self, answer: SourcedSchema) -> JsonCloser:
        patterns: dict[str, None] = {}

        def collect(part: Schema) -> Schema:
            if isinstance(pattern := part.get("pattern"), str):
                patterns[shortest_form(pattern)] = None
            return part

        rewritten(answer.schema, collect)
        plain = JsonCloser(self._alphabet.writable, self._settings.closing_bytes)
        samples = []
        deadline = time.thread_time() + _SAMPLING_SECONDS
        for pattern in list(patterns)[:_MAX_SAMPLES]:
            if time.thread_time() > deadline:
                break
            text = grammar_text(
                GrammarSpec(SourcedSchema({"type": "string", "pattern": pattern}, answer.field)), 0
            )
            if sample := plain.close(LLMatcher(self._alphabet.bytes_only, text, log_level=0), b""):
                samples.append(sample[1:])
        return JsonCloser(self._alphabet.writable, self._settings.closing_bytes, samples)
