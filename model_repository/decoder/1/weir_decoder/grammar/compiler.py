"""From a request's options to a grammar, with a cache of compiled ones."""

import time
from functools import lru_cache

import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from weir_decoder.grammar.alphabet import Alphabet
from weir_decoder.grammar.checks import check_tools, matcher_for
from weir_decoder.grammar.closing import JsonCloser, shortest_form
from weir_decoder.grammar.interface import Grammar
from weir_decoder.grammar.matcher import CompiledGrammar, Matcher
from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema, ToolSpec, grammar_text
from weir_decoder.grammar.trial import TrialCompiler
from weir_decoder.vocabulary import Vocabulary
from weir_protocol.errors import WeirError
from weir_protocol.formats.arguments.grammar import OBJECT
from weir_protocol.formats.arguments.tagged.syntax import Tags
from weir_protocol.formats.grammar.schemas import Schema, reference_depth, rewritten, tidied
from weir_protocol.frames import ParserConfig
from weir_protocol.options import Function, NamedTool, Options
from weir_protocol.settings.rules import RuleSettings

_CACHED_GRAMMARS = 64
_MAX_SAMPLES = 64
# CPU time allowed for finding example strings for patterns. They only help to close truncated JSON.
_SAMPLING_SECONDS = 1.0
# llguidance follows references recursively, and overflows its stack somewhere past 1,000 levels.
_MAX_REFERENCE_DEPTH = 1000
_NO_ARGUMENTS: Schema = OBJECT | {"additionalProperties": False}


class GrammarCompiler:
    """Thread-safe. With `seconds`, a schema is refused if a trial compile takes longer than that."""

    def __init__(self, vocabulary: Vocabulary, settings: RuleSettings, seconds: float | None = None) -> None:
        self._trials = TrialCompiler(seconds, settings.json_whitespace) if seconds else None
        self._eos = vocabulary.eos
        self._settings = settings
        self._alphabet = Alphabet(vocabulary)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def build_each(
        self, options: Options, parser_config: ParserConfig | None, count: int
    ) -> list[Grammar | None]:
        """One for each of a request's choices."""
        try:
            spec = _grammar_spec(options, parser_config)
            if not spec.answer and not spec.tools:
                return [None] * count
            if options.continue_final_message and parser_config and not spec.lazy:
                raise WeirError("cannot go with response_format or a required call", "continue_final_message")
            compiled = self._compiled(msgspec.json.encode(spec))
        except RecursionError:
            field = "response_format" if _answer(options) else "tools"
            raise WeirError(
                "a schema is nested too deeply, or is only a reference to itself", field
            ) from None
        stops = self._alphabet.mask_of([*self._eos, *options.stop_token_ids])
        return [Matcher(compiled, self._alphabet, stops) for _ in range(count)]

    def _compile(self, key: bytes) -> CompiledGrammar:
        spec = msgspec.json.decode(key, type=GrammarSpec)
        alphabet, whitespace = self._alphabet, self._settings.json_whitespace
        if self._trials and (spec.answer or any(tool.parameters for tool in spec.tools)):
            self._trials.check(key, spec.field)
        check_tools(spec, alphabet.bytes_only, whitespace)
        syntax = spec.format.calls.syntax
        answer = replace(spec, tools=()) if spec.answer and spec.tools else None
        return CompiledGrammar(
            over_bytes=matcher_for(spec, alphabet.bytes_only, whitespace),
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


def _grammar_spec(options: Options, parser_config: ParserConfig | None) -> GrammarSpec:
    answer = _answer(options)
    answer = answer and _sourced(answer.schema, answer.field)
    if parser_config is None:
        return GrammarSpec(answer)
    form, in_answer = parser_config.chat_format, parser_config.starts_in_answer
    if not options.callable_tools:
        return GrammarSpec(answer, format=form, in_answer=in_answer)
    named = options.tool_choice.function.name if isinstance(options.tool_choice, NamedTool) else None
    return GrammarSpec(
        answer=None if options.call_required else answer,
        tools=tuple(
            _tool_spec(tool.function, f"tools[{at}].function.parameters")
            for at, tool in enumerate(options.tools)
            if named in (None, tool.function.name)
        ),
        format=form,
        in_answer=in_answer,
        many_calls=options.parallel_tool_calls and named is None,
        lazy=not options.call_required and answer is None,
    )


def _answer(options: Options) -> SourcedSchema | None:
    wanted = options.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.json_schema and wanted.json_schema.schema is not None:
        return SourcedSchema(wanted.json_schema.schema, "response_format.json_schema.schema")
    return SourcedSchema(OBJECT, "response_format")


def _tool_spec(function: Function, field: str) -> ToolSpec:
    if not function.strict:
        return ToolSpec(function.name, None)
    schema = function.parameters or _NO_ARGUMENTS
    # llguidance cannot intersect a recursive reference with a type.
    return ToolSpec(function.name, _sourced(schema if "$ref" in schema else OBJECT | schema, field))


def _sourced(schema: Schema, field: str) -> SourcedSchema:
    if reference_depth(schema) > _MAX_REFERENCE_DEPTH:
        raise WeirError("the schema refers to too many definitions; about 200 is the most", field)
    return SourcedSchema(tidied(schema), field)
