"""The grammars that a request may need."""

from concurrent.futures import Future
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from weir_decoder.grammar.compiler import GrammarCompiler
from weir_decoder.grammar.interface import CallGrammar, Grammar
from weir_decoder.grammar.matcher import CompiledGrammar, Matcher
from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema
from weir_decoder.grammar.writing.arguments import OBJECT
from weir_decoder.workers.jobs import IN_PROCESS, Jobs
from weir_formats.declared import DeclaredTools
from weir_formats.parser_config import ParserConfig
from weir_protocol.errors import WeirError
from weir_protocol.options import Options


class RequestGrammars:
    """The `Grammars` of each of a request's choices. It refuses a faulty answer's schema."""

    def __init__(
        self,
        compiler: GrammarCompiler,
        options: Options,
        config: ParserConfig | None,
        jobs: Jobs = IN_PROCESS,
    ) -> None:
        if options.continue_final_message and config and (options.constrains_answer or options.call_required):
            raise WeirError("cannot go with response_format or a required call", "continue_final_message")
        self._compiler, self._options, self._config = compiler, options, config
        self._jobs = jobs
        self._tools = options.declared_tools() if config else DeclaredTools()
        self._answer = None
        if options.constrains_answer and not (self._tools.callable and options.call_required):
            answer, text = _answer_schema(options), options.structured_outputs
            self._answer = compiler.compile(
                replace(self._calls(), answer=answer, text=text), options.cache_salt, jobs
            )
        # What of the answer's schema is not enforced.
        self.relaxed = self._answer.relaxed if self._answer else []

    def for_answer(self) -> Grammar | None:
        return self._matcher(self._answer) if self._answer else None

    def for_turn(self) -> Future[CallGrammar]:
        return self._jobs.submit(self._compiled, self._calls())

    def for_block(self, tool: str | None) -> Future[CallGrammar]:
        return self._jobs.submit(self._for_block, tool)

    def _for_block(self, tool: str | None) -> CallGrammar:
        spec = replace(self._calls(), in_block=True)
        if tool is None and len(spec.tools) > 1:
            return self._compiled(spec)
        tool = tool or spec.tools[0]
        spec = replace(spec, tools=(tool,), followers=spec.tools)
        if tool not in self._tools.enforced:
            return self._compiled(spec)
        function, field = self._tools.functions[tool], self._tools.field_of(tool)
        arguments = SourcedSchema(function.parameters or {}, field)
        try:
            return self._compiled(replace(spec, arguments=arguments, strict=bool(function.strict)))
        except WeirError:
            if function.strict:
                raise
            return self._compiled(spec)._replace(relaxed=[field])

    def _calls(self) -> GrammarSpec:
        config = self._config or ParserConfig()
        names = tuple(sorted(name.decode() for name in self._tools.callable))
        return GrammarSpec(tools=names, format=config.chat_format, in_answer=config.starts_in_answer)

    def _compiled(self, spec: GrammarSpec) -> CallGrammar:
        compiled = self._compiler.compile(spec, self._options.cache_salt, self._jobs)
        return CallGrammar(self._matcher(compiled), compiled.relaxed)

    def _matcher(self, compiled: CompiledGrammar) -> Matcher:
        return Matcher(compiled, self._compiler.alphabet, self._stops, self._jobs)

    @cached_property
    def _stops(self) -> NDArray[np.int32]:
        own = self._compiler.vocabulary.stops(raw=self._config is None)
        return self._compiler.alphabet.mask_of([*own, *self._options.stop_token_ids])


def _answer_schema(options: Options) -> SourcedSchema | None:
    wanted = options.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.json_schema and wanted.json_schema.schema is not None:
        return SourcedSchema(wanted.json_schema.schema, "response_format.json_schema.schema")
    return SourcedSchema(OBJECT, "response_format")
