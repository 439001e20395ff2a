"""The grammar for each syntax."""

from weir_decoder.grammar.writing.arguments import CallGrammar
from weir_decoder.grammar.writing.elements import ElementsGrammar
from weir_decoder.grammar.writing.json import JsonArgumentsGrammar, JsonObjectGrammar
from weir_decoder.grammar.writing.lark import Lark
from weir_decoder.grammar.writing.literals import LiteralsGrammar
from weir_decoder.grammar.writing.tagged import TaggedGrammar
from weir_formats.arguments.elements.syntax import Elements
from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.chat_format import Calls


def grammar_for(calls: Calls, lark: Lark) -> CallGrammar:
    match syntax := calls.syntax:
        case JsonObject():
            return JsonObjectGrammar(lark, syntax, name_first=not calls.announced)
        case JsonArguments():
            return JsonArgumentsGrammar(lark, syntax)
        case Tags():
            return TaggedGrammar(lark, syntax)
        case Literals():
            return LiteralsGrammar(lark, syntax)
        case Elements():
            return ElementsGrammar(lark, syntax)
