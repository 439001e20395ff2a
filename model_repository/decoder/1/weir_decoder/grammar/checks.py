"""Compiles a `GrammarSpec` with llguidance. An error names the request field of the schema at fault."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema, grammar_text
from weir_formats.errors import SchemaError
from weir_formats.schema.schemas import branches, types_of
from weir_protocol.errors import WeirError

# llguidance points into the grammar's text, which the client never saw.
_POSITION = re.compile(r"at \d+\(\d+\): (failed to compile JSON schema: )?|\n\s+\d+ \|.*", re.DOTALL)
# With keys in any order, the parser tracks some three items for each key that may come next.
_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, verbose_errors=False)


def matcher_for(spec: GrammarSpec, tokenizer: LLTokenizer, whitespace: int) -> LLMatcher:
    text = grammar_text(spec, whitespace)
    matcher = LLMatcher(tokenizer, text, log_level=0, limits=_LIMITS)
    # llguidance reports some limits only when it computes the first mask.
    matcher.compute_bitmask()
    if matcher.is_error():
        why = " ".join(_POSITION.sub("", matcher.get_error()).split())
        raise WeirError(f"the schema cannot be compiled: {why[:500]}", spec.field)
    return matcher


def checked_matcher(spec: GrammarSpec, tokenizer: LLTokenizer, whitespace: int) -> LLMatcher:
    """A tool's schema is first compiled as plain JSON, so that only a sound one is read key by key."""
    if spec.arguments and spec.ordered:
        matcher_for(GrammarSpec(spec.arguments, ordered=True), tokenizer, whitespace)
        _check_is_object(spec.arguments)
    return matcher_for(spec, tokenizer, whitespace)


def _check_is_object(parameters: SourcedSchema) -> None:
    try:
        shapes = branches(parameters.schema, parameters.schema)
    except SchemaError as error:
        raise WeirError(str(error), parameters.field) from None
    if not any(types_of(branch) == ["object"] for branch in shapes):
        raise WeirError("must describe an object", parameters.field)
