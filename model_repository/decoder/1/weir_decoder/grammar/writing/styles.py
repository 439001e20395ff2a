"""The grammar for each syntax."""

from weir_protocol.formats.arguments.elements.grammar import ElementsGrammar
from weir_protocol.formats.arguments.elements.syntax import Elements
from weir_protocol.formats.arguments.grammar import CallGrammar
from weir_protocol.formats.arguments.json.grammar import JsonArgumentsGrammar, JsonObjectGrammar
from weir_protocol.formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_protocol.formats.arguments.literals.grammar import LiteralsGrammar
from weir_protocol.formats.arguments.literals.syntax import Literals
from weir_protocol.formats.arguments.tagged.grammar import TaggedGrammar
from weir_protocol.formats.arguments.tagged.syntax import Tags
from weir_protocol.formats.chat_format import Calls
from weir_protocol.formats.grammar.lark import Lark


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
