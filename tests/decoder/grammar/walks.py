"""Grammars on real tokenizers, and a model that picks at random among the tokens allowed."""

from functools import cache

import numpy as np

from tests.decoder.prompt.models import SMOL2, prompter
from weir_decoder.grammar.compiler import GrammarCompiler
from weir_decoder.grammar.request import RequestGrammars
from weir_formats.dialects import DIALECTS
from weir_formats.parser_config import ParserConfig
from weir_protocol.options import read_options
from weir_protocol.settings.rules import RuleSettings

_CLOSERS = {dialect.calls.syntax.value_close for name, dialect in DIALECTS.items() if name != "hermes"}
_PHRASES = ['"', "}", "]", ",", "\n", "\\", "<tool_call>", "</think>", "é😀", *sorted(_CLOSERS) * 2]


@cache
def grammars(model):
    return GrammarCompiler(prompter(model).vocabulary, RuleSettings())


@cache
def encoded(model, text):
    return prompter(model).vocabulary.encode(text)


def of_request(model=SMOL2, dialect="hermes", **options):
    (read := read_options(options)).prepared_schemas()
    return RequestGrammars(grammars(model), read, ParserConfig(dialect))


def build(model=SMOL2, dialect="hermes", **options):
    return of_request(model, dialect, **options).for_answer()


def for_call(model=SMOL2, dialect="hermes", schema=None, strict=True):
    """The grammar under which a faulty call to `f` is written again, after its block's opener."""
    return of_request(model, dialect, tools=[tool("f", schema, strict)]).for_block("f").result().grammar


def answering(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tool(name, parameters=None, strict=False):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def allowed_tokens(grammar):
    return np.flatnonzero(np.unpackbits(grammar.allowed().view(np.uint8), bitorder="little").view(bool))


def allows(grammar, token):
    return bool(grammar.allowed()[token // 32] >> token % 32 & 1)


def write(grammar, model, text):
    """Writes the text's tokens while the mask lets it, and returns those written."""
    vocabulary = prompter(model).vocabulary
    written = []
    for token in encoded(model, text):
        if not allows(grammar, token):
            break
        assert grammar.advance(vocabulary.texts[token])
        written.append(token)
    return written


def admits(grammar, text, model=SMOL2):
    grammar.restart()
    return write(grammar, model, text) == encoded(model, text) and grammar.can_stop


def walk(grammar, model, random, most):
    """Random tokens, mixed with closers and markers, until the grammar can stop."""
    texts = prompter(model).vocabulary.texts
    grammar.restart()
    tokens = []
    while len(tokens) < most and not grammar.can_stop:
        for phrase in random.sample(_PHRASES, 3):
            if written := write(grammar, model, phrase):
                break
        else:
            written = [int(random.choice(allowed_tokens(grammar)))]
            assert texts[written[0]]
            assert grammar.advance(texts[written[0]])
        tokens += written
    return tokens
