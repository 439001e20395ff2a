"""From a request's options to a grammar, with a cache of compiled ones."""

import time
from functools import lru_cache

import msgspec
from llguidance import LLMatcher

from weir_decoder.grammar.alphabet import Alphabet
from weir_decoder.grammar.checks import check_tools, matcher_for
from weir_decoder.grammar.closing import Closer, shortest_form
from weir_decoder.grammar.interface import Grammar
from weir_decoder.grammar.matcher import Compiled, Matcher
from weir_decoder.grammar.schemas import Schema, reference_depth, rewritten, tidied
from weir_decoder.grammar.syntax import OBJECT, Callee, Demand, Held, grammar_text
from weir_decoder.grammar.trial import Trials
from weir_decoder.vocabulary import Vocabulary
from weir_protocol.dialects import DIALECTS
from weir_protocol.errors import WeirError
from weir_protocol.frames import Framing
from weir_protocol.options import Function, NamedTool, Options
from weir_protocol.settings.rules import RuleSettings

_CACHED_GRAMMARS = 64
_MOST_SAMPLES = 64
# Of CPU. Samples only help to close an answer that was cut off.
_SAMPLING_SECONDS = 1.0
# llguidance follows references by recursion, and somewhere past 1,000 levels its stack ends the process.
_DEEPEST = 1000
_NO_ARGUMENTS: Schema = OBJECT | {"additionalProperties": False}


class Grammars:
    """Safe to share between threads. With `seconds`, a schema is refused if its trial takes longer."""

    def __init__(self, vocabulary: Vocabulary, settings: RuleSettings, seconds: float | None = None) -> None:
        self._trials = Trials(seconds, settings.json_whitespace) if seconds else None
        self._eos = vocabulary.eos
        self._settings = settings
        self._alphabet = Alphabet(vocabulary)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def build(self, options: Options, framing: Framing | None) -> Grammar | None:
        return self.build_each(options, framing, 1)[0]

    def build_each(self, options: Options, framing: Framing | None, count: int) -> list[Grammar | None]:
        """One for each of a request's choices."""
        try:
            demand = _demand(options, framing)
            if not demand.answer and not demand.callees:
                return [None] * count
            if options.continue_final_message and framing and not demand.lazy:
                raise WeirError("cannot go with response_format or a required call", "continue_final_message")
            compiled = self._compiled(msgspec.json.encode(demand))
        except RecursionError:
            field = "response_format" if _answer(options) else "tools"
            raise WeirError(
                "a schema is nested too deeply, or is only a reference to itself", field
            ) from None
        stops = self._alphabet.mask_of([*self._eos, *options.stop_token_ids])
        return [Matcher(compiled, self._alphabet, stops) for _ in range(count)]

    def _compile(self, key: bytes) -> Compiled:
        demand = msgspec.json.decode(key, type=Demand)
        alphabet, whitespace = self._alphabet, self._settings.json_whitespace
        if self._trials and (demand.answer or any(callee.parameters for callee in demand.callees)):
            self._trials.check(key, demand.field)
        check_tools(demand, alphabet.bytes_only, whitespace)
        tags = DIALECTS[demand.dialect].tags
        return Compiled(
            over_bytes=matcher_for(demand, alphabet.bytes_only, whitespace),
            over_tokens=matcher_for(demand, alphabet.tokens, whitespace),
            lazy=demand.lazy,
            field=demand.field,
            closer=self._closer(demand.answer) if demand.answer else None,
            value_close=tags.value_close.encode() if tags else b"",
        )

    def _closer(self, answer: Held) -> Closer:
        patterns: dict[str, None] = {}

        def collect(part: Schema) -> Schema:
            if isinstance(pattern := part.get("pattern"), str):
                patterns[shortest_form(pattern)] = None
            return part

        rewritten(answer.schema, collect)
        plain = Closer(self._alphabet.writable, self._settings.closing_bytes)
        samples = []
        deadline = time.thread_time() + _SAMPLING_SECONDS
        for pattern in list(patterns)[:_MOST_SAMPLES]:
            if time.thread_time() > deadline:
                break
            text = grammar_text(Demand(Held({"type": "string", "pattern": pattern}, answer.field)), 0)
            if sample := plain.close(LLMatcher(self._alphabet.bytes_only, text, log_level=0), b""):
                samples.append(sample[1:])
        return Closer(self._alphabet.writable, self._settings.closing_bytes, samples)


def _demand(options: Options, framing: Framing | None) -> Demand:
    answer = _answer(options)
    answer = answer and _held(answer.schema, answer.field)
    if framing is None or not options.callable_tools:
        return Demand(answer)
    named = options.tool_choice.function.name if isinstance(options.tool_choice, NamedTool) else None
    return Demand(
        answer=None if options.call_required else answer,
        callees=tuple(
            _callee(tool.function, f"tools[{at}].function.parameters")
            for at, tool in enumerate(options.tools)
            if named in (None, tool.function.name)
        ),
        dialect=framing.dialect,
        many_calls=options.parallel_tool_calls and named is None,
        lazy=not options.call_required and answer is None,
    )


def _answer(options: Options) -> Held | None:
    wanted = options.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.json_schema and wanted.json_schema.schema is not None:
        return Held(wanted.json_schema.schema, "response_format.json_schema.schema")
    return Held(OBJECT, "response_format")


def _callee(function: Function, field: str) -> Callee:
    if not function.strict:
        return Callee(function.name, None)
    schema = function.parameters or _NO_ARGUMENTS
    # llguidance cannot intersect a recursive reference with a type.
    return Callee(function.name, _held(schema if "$ref" in schema else OBJECT | schema, field))


def _held(schema: Schema, field: str) -> Held:
    if reference_depth(schema) > _DEEPEST:
        raise WeirError("the schema refers to too many definitions; about 200 is the most", field)
    return Held(tidied(schema), field)
