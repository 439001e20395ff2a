"""Compiles a `GrammarSpec` with llguidance. An error names the request field of the schema at fault."""

import re
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema, grammar_text
from weir_decoder.grammar.writing.branches import Root, types_of
from weir_formats.errors import SchemaError
from weir_protocol.errors import WeirError

# llguidance points into the grammar's text, which the client never saw.
_POSITION = re.compile(r"at \d+\(\d+\): (failed to compile JSON schema: )?|\n\s+\d+ \|.*", re.DOTALL)
# With keys in any order, the parser tracks some three items for each key that may come next.
_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, verbose_errors=False)
# Parsing takes up to the cube of a JSON grammar's size. At this one, the worst known takes 4 ms a byte.
_SMALL = LLParserLimits(max_grammar_size=1250, verbose_errors=False)
# It bounds the size of the lexer, which each choice copies.
_SMALL_SECONDS = 0.03


def compiled(text: str, field: str, tokenizer: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokenizer, text, log_level=0, limits=_LIMITS)
    # llguidance reports some limits only when it computes the first mask.
    matcher.compute_bitmask()
    if matcher.is_error():
        why = " ".join(_POSITION.sub("", matcher.get_error()).split())
        raise WeirError(f"the schema cannot be compiled: {why[:500]}", field)
    return matcher


def checked_text(spec: GrammarSpec, tokenizer: LLTokenizer, whitespace: int) -> tuple[str, bool]:
    """The text of a grammar that compiles, and whether it is small enough to run in the decoder's process."""
    # A tool's schema is first compiled as plain JSON, so that only a sound one is read key by key.
    if spec.arguments and spec.ordered:
        compiled(grammar_text(GrammarSpec(spec.arguments, ordered=True), whitespace), spec.field, tokenizer)
        _check_is_object(spec.arguments)
    text = grammar_text(spec, whitespace)
    began = time.thread_time()
    compiled(text, spec.field, tokenizer)
    # A client's own grammar may be so ambiguous that one byte takes seconds, whatever its size.
    if time.thread_time() - began > _SMALL_SECONDS or (spec.text and spec.text.grammar):
        return text, False
    return text, not LLMatcher(tokenizer, text, log_level=0, limits=_SMALL).is_error()


def _check_is_object(parameters: SourcedSchema) -> None:
    try:
        shapes = Root(parameters.schema).options(parameters.schema)
    except SchemaError as error:
        raise WeirError(str(error), parameters.field) from None
    if not any(types_of(branch) == ["object"] for branch, _ in shapes):
        raise WeirError("must describe an object", parameters.field)
