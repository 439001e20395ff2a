"""Builds a request's `GrammarSpec`, and gives way where a schema asks for more than a grammar can do."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec.structs import replace

from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema, ToolSpec
from weir_decoder.grammar.trial import TooCostly
from weir_protocol.errors import WeirError
from weir_protocol.formats.arguments.grammar import OBJECT
from weir_protocol.formats.grammar.relaxing import SOMETIMES_ENFORCED, relaxed
from weir_protocol.formats.grammar.schemas import Schema, check_references, tidied
from weir_protocol.frames import ParserConfig
from weir_protocol.options import Function, NamedTool, Options

_NO_ARGUMENTS: Schema = OBJECT | {"additionalProperties": False}
# A request's schemas get this many more compiles, once the first has failed.
_MOST_RETRIES = 256


class Fitted(NamedTuple):
    spec: GrammarSpec
    # The keywords that are not enforced, and the fields of schemas that are not enforced at all.
    relaxed: list[str]


class _Wanted(NamedTuple):
    schema: Schema
    field: str
    # The request is refused if the schema is broken. Otherwise it is only not enforced.
    binding: bool
    # Empty for the answer.
    tool: str = ""


class _Prepared(NamedTuple):
    tool: str
    sourced: SourcedSchema | None
    relaxed: list[str]


class SpecFitter:
    """For one request. `check` raises `WeirError` for a spec that does not compile."""

    def __init__(
        self, options: Options, config: ParserConfig | None, check: Callable[[GrammarSpec], object]
    ) -> None:
        self._check, self._retries = check, _MOST_RETRIES
        named = options.tool_choice.function.name if isinstance(options.tool_choice, NamedTool) else None
        tools = {
            f"tools[{at}].function.parameters": tool.function
            for at, tool in enumerate(options.callable_tools if config else ())
            if named in (None, tool.function.name)
        }
        answers = not (tools and options.call_required)
        self._wanted = [each for field, tool in tools.items() if (each := _of_tool(tool, field, options))]
        self._wanted += _of_answer(options) if answers else []
        self._bare = GrammarSpec(
            tools=tuple(ToolSpec(tool.name, None) for tool in tools.values()),
            format=(config or ParserConfig()).chat_format,
            many_calls=bool(tools) and options.parallel_tool_calls and named is None,
            lazy=bool(tools) and not (options.call_required or options.constrains_answer),
            in_answer=bool(config and config.starts_in_answer),
            text=options.structured_outputs if answers else None,
        )

    def fit(self) -> Fitted:
        """Nearly every request compiles at once. Only if it does not is each schema tried by itself."""
        wanted = self._wanted
        try:
            return self._compiled([_prepared(each) for each in wanted])
        except TooCostly:
            if all(each.binding for each in wanted):
                raise
        except (WeirError, RecursionError):
            try:
                return self._compiled([self._alone(each) for each in wanted])
            except WeirError:
                if all(each.binding for each in wanted):
                    raise
        return self._compiled([self._alone(each) if each.binding else _given_up(each) for each in wanted])

    def _compiled(self, schemas: list[_Prepared]) -> Fitted:
        sourced = {each.tool: each.sourced for each in schemas}
        tools = tuple(ToolSpec(tool.name, sourced.get(tool.name)) for tool in self._bare.tools)
        spec = replace(self._bare, answer=sourced.get(""), tools=tools)
        if spec.answer or spec.tools or spec.text:
            self._check(spec)
        return Fitted(spec, list(dict.fromkeys(name for each in schemas for name in each.relaxed)))

    def _alone(self, wanted: _Wanted) -> _Prepared:
        try:
            return self._least_relaxed(wanted)
        except TooCostly:
            raise
        except (WeirError, RecursionError):
            if wanted.binding:
                raise
            return _given_up(wanted)

    def _least_relaxed(self, wanted: _Wanted) -> _Prepared:
        """As it is, then without one kind of keyword, and last without all such kinds."""
        whole = _prepared(wanted)
        try:
            return self._tried(whole)
        except WeirError as error:
            if isinstance(error, TooCostly) or "Unsatisfiable" in error.message:
                raise
            for keywords in *SOMETIMES_ENFORCED, sum(SOMETIMES_ENFORCED, ()):
                if (less := _prepared(wanted, keywords)) != whole:
                    try:
                        return self._tried(less)
                    except TooCostly:
                        raise
                    except WeirError:
                        continue
            raise

    def _tried(self, prepared: _Prepared) -> _Prepared:
        assert prepared.sourced
        if (retries := self._retries) <= 0:
            raise TooCostly("too many schemas cannot be compiled as they are", prepared.sourced.field)
        self._retries = retries - 1
        tools = (ToolSpec(prepared.tool, prepared.sourced),) if prepared.tool else ()
        self._check(GrammarSpec(None if tools else prepared.sourced, tools, self._bare.format))
        return prepared


def _prepared(wanted: _Wanted, without: Collection[str] = ()) -> _Prepared:
    try:
        check_references(wanted.schema)
        schema, keywords = relaxed(tidied(wanted.schema), without)
    except WeirError as error:
        raise WeirError(error.message, wanted.field) from None
    return _Prepared(wanted.tool, SourcedSchema(schema, wanted.field), keywords)


def _given_up(wanted: _Wanted) -> _Prepared:
    return _Prepared(wanted.tool, None, [wanted.field])


def _of_answer(options: Options) -> list[_Wanted]:
    wanted = options.response_format
    if wanted is None or wanted.type == "text":
        return []
    if wanted.type == "json_schema" and wanted.json_schema and wanted.json_schema.schema is not None:
        return [_Wanted(wanted.json_schema.schema, "response_format.json_schema.schema", True)]
    return [_Wanted(OBJECT, "response_format", True)]


def _of_tool(function: Function, field: str, options: Options) -> _Wanted | None:
    """A call that the request forces fits its schema even if the tool is not strict."""
    if not (function.strict or (options.call_required and function.parameters)):
        return None
    schema = function.parameters or _NO_ARGUMENTS
    # llguidance cannot intersect a recursive reference with a type.
    return _Wanted(
        schema if "$ref" in schema else OBJECT | schema, field, bool(function.strict), function.name
    )
