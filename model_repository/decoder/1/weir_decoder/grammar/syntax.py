"""What a request's output must look like (`GrammarSpec`), and the Lark grammar for it."""

import json
import re

from msgspec import Struct

from weir_decoder.grammar.lark import ANY, Lark, either, literal
from weir_decoder.grammar.schemas import Schema
from weir_decoder.grammar.tagged import TaggedArguments
from weir_protocol.errors import WeirError
from weir_protocol.formats.dialects import DIALECTS, DialectName, Tags

OBJECT: Schema = {"type": "object"}
_TAGGABLE_NAME = re.compile(r"""[^\s<>"']([^\n<>"]*[^\s<>"'])?""")


class SourcedSchema(Struct, frozen=True):
    """A schema, and the request's field that it came from."""

    schema: Schema
    field: str


class ToolSpec(Struct, frozen=True):
    name: str
    # None unless the tool is strict.
    parameters: SourcedSchema | None


class GrammarSpec(Struct, frozen=True):
    """Allows tool calls, a JSON answer, or either. If `lazy`, it covers only the inside of a call block."""

    answer: SourcedSchema | None = None
    tools: tuple[ToolSpec, ...] = ()
    dialect: DialectName = "hermes"
    many_calls: bool = False
    lazy: bool = False

    @property
    def field(self) -> str:
        """The request's field to blame."""
        return self.answer.field if self.answer else "tools"


def grammar_text(spec: GrammarSpec, whitespace: int) -> str:
    lark = Lark(whitespace)
    options = [lark.spaced(lark.json(spec.answer.schema))] if spec.answer else []
    if spec.tools:
        options.append(_calls(spec, lark))
    return lark.text(either(options))


def _calls(spec: GrammarSpec, lark: Lark) -> str:
    dialect = DIALECTS[spec.dialect]
    inside = _tagged_block(spec, lark, dialect.tags) if dialect.tags else _json_block(spec, lark)
    if spec.lazy:
        # The token that ends the closer may run on into free text.
        closer = either([literal(closer) for _, closer in dialect.blocks])
        return f"{inside} {lark.spaced(closer)} {ANY}"
    blocks = [
        f"{literal(opener)} {inside} {lark.spaced(literal(closer))}" for opener, closer in dialect.blocks
    ]
    block = lark.rule(lark.spaced(either(blocks)))
    return f"{block}+ {lark.gap}" if spec.many_calls else block


def _json_block(spec: GrammarSpec, lark: Lark) -> str:
    names: dict[str, list[str]] = {}
    for tool in spec.tools:
        arguments = lark.json(tool.parameters.schema if tool.parameters else OBJECT)
        names.setdefault(arguments, []).append(literal(json.dumps(tool.name, ensure_ascii=False)))
    bodies = []
    for arguments, sharing in names.items():
        name_member = lark.spaced(literal('"name"'), '":"', either(sharing))
        arguments_member = lark.spaced(literal('"arguments"'), '":"', arguments)
        bodies.append(f'{name_member} {lark.gap} "," {arguments_member}')
        bodies.append(f'{arguments_member} {lark.gap} "," {name_member}')
    call = lark.rule(f'{lark.gap} "{{" {either(bodies)} {lark.gap} "}}"')
    more = f'({lark.gap} "," {call})*' if spec.many_calls else ""
    return lark.rule(f'{call} | {lark.gap} "[" {call} {more} {lark.gap} "]"')


def _tagged_block(spec: GrammarSpec, lark: Lark, tags: Tags) -> str:
    arguments = TaggedArguments(lark, tags)
    bodies = []
    for tool in spec.tools:
        if not _TAGGABLE_NAME.fullmatch(tool.name):
            raise WeirError(f"this model's dialect cannot write the name {tool.name!r}", "tools")
        head = literal(f"{tags.name_open}{tool.name}{tags.name_close}")
        bodies.append(f"{head} {_arguments(arguments, tool.parameters)}")
    end = lark.spaced(literal(tags.call_close)) if tags.call_close else ""
    call = lark.rule(f"{lark.gap} {either(bodies)} {end}")
    return f"{call}+" if spec.many_calls and DIALECTS[spec.dialect].many_calls_a_block else call


def _arguments(arguments: TaggedArguments, parameters: SourcedSchema | None) -> str:
    if parameters is None:
        return arguments.loose()
    try:
        return arguments.strict(parameters.schema)
    except WeirError as error:
        raise WeirError(error.message, parameters.field) from None
