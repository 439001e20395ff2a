"""The parser for each syntax, and whole calls read with it."""

from collections.abc import Iterable

from weir_formats.arguments.elements.parser import ElementsParser
from weir_formats.arguments.elements.syntax import Elements
from weir_formats.arguments.json.parser import JsonArgumentsParser, JsonCallParser
from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.literals.parser import LiteralsParser
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.arguments.parser import CallParser, Schemas
from weir_formats.arguments.tagged.parser import TaggedCallParser
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.chat_format import Syntax
from weir_formats.spans import Kind, Span


def parser_for(syntax: Syntax, schemas: Schemas) -> CallParser:
    match syntax:
        case JsonObject():
            return JsonCallParser(syntax, schemas)
        case JsonArguments():
            return JsonArgumentsParser(syntax, schemas)
        case Tags():
            return TaggedCallParser(syntax, schemas)
        case Literals():
            return LiteralsParser(syntax, schemas)
        case Elements():
            return ElementsParser(syntax, schemas)


def read_calls(spans: Iterable[Span], syntax: Syntax, schemas: Schemas) -> list[CallParser] | None:
    """A parser for each call among these spans, which has read it. None if one of them does not end."""
    calls: list[CallParser] = []
    call = None
    for span in spans:
        if span.kind is Kind.CALL_START:
            if call:
                return None
            calls.append(call := parser_for(syntax, schemas))
        elif call:
            call.read_span(span)
            call = None if span.kind is Kind.CALL_END else call
    return None if call else calls
