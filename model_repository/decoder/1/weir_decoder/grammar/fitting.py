"""Puts a schema in a `GrammarSpec`, and gives way where it asks for more than a grammar can do."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec
from llguidance import LLTokenizer
from msgspec.structs import replace

from weir_decoder.grammar.checks import checked_text
from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema
from weir_decoder.grammar.writing.json_values import has_too_many_keys, needs_spelling_out
from weir_decoder.grammar.writing.relaxing import SOMETIMES_ENFORCED, relaxed
from weir_decoder.grammar.writing.tidying import as_arguments, tidied
from weir_decoder.workers.jobs import OverLimit
from weir_formats.errors import SchemaError
from weir_protocol.errors import WeirError


class Fitted(NamedTuple):
    """A grammar that compiles."""

    # As JSON, with the schema as it is enforced.
    spec: bytes
    text: str
    # The keywords that are not enforced, or the field of a schema that is not enforced at all.
    relaxed: list[str]
    # It may run in the decoder's process.
    small: bool
    # Another try might let its keys come in any order.
    may_reorder: bool


# `tried`, with all but its `without` and `ordered` given. Each try has its own limits.
Try = Callable[[tuple[str, ...], bool], Fitted | None]


class Hopeless(WeirError):
    """It would not help to leave a keyword out."""


def fitted(attempt: Try) -> Fitted:
    """The grammar with as much of its schema as compiles."""
    # llguidance's own JSON comes first, since it says best what is wrong with a schema.
    without, ordered = _least_relaxed(attempt)
    try:
        return (ordered.may_reorder and attempt(without, False)) or ordered
    except WeirError as error:
        if error.code != "invalid_request":
            raise
        return ordered


def _least_relaxed(attempt: Try) -> tuple[tuple[str, ...], Fitted]:
    """As it is, then without one kind of keyword, and last without all such kinds."""
    errors = []
    for without in (), *SOMETIMES_ENFORCED, sum(SOMETIMES_ENFORCED, ()):
        try:
            if found := attempt(without, True):
                return without, found
        except WeirError as error:
            if isinstance(error, OverLimit | Hopeless) or error.code != "invalid_request":
                raise
            if not without and "Unsatisfiable" in error.message:
                raise
            errors.append(error)
    raise errors[0]


def tried(
    asked: GrammarSpec, without: tuple[str, ...], ordered: bool, tokenizer: LLTokenizer, whitespace: int
) -> Fitted | None:
    """None if there are no such keywords to do without."""
    if not (sourced := asked.schema):
        return None if without else _fitted(asked, [], False, tokenizer, whitespace)
    try:
        asked = replace(asked, ordered=ordered)
        spec, dropped = _without(without, asked, sourced)
        if without and ordered and (spec, dropped) == _without((), asked, sourced):
            return None
        assert spec.schema
        may_reorder = ordered and needs_spelling_out(spec.schema.schema)
        keeps_order = may_reorder if ordered else has_too_many_keys(spec.schema.schema)
        return _fitted(spec, dropped + ["key_order"] * keeps_order, may_reorder, tokenizer, whitespace)
    except RecursionError:
        why = "the schema is nested too deeply, or is only a reference to itself"
        raise Hopeless(why, sourced.field) from None


def _fitted(
    spec: GrammarSpec, dropped: list[str], may_reorder: bool, tokenizer: LLTokenizer, whitespace: int
) -> Fitted:
    text, small = checked_text(spec, tokenizer, whitespace)
    return Fitted(msgspec.json.encode(spec), text, dropped, small, may_reorder)


def _without(
    keywords: Collection[str], spec: GrammarSpec, sourced: SourcedSchema
) -> tuple[GrammarSpec, list[str]]:
    try:
        schema = as_arguments(sourced.schema, spec.strict) if spec.arguments else tidied(sourced.schema)
        schema, dropped = relaxed(schema, keywords)
    except SchemaError as error:
        raise Hopeless(str(error), sourced.field) from None
    changed = replace(sourced, schema=schema)
    return replace(spec, answer=changed) if spec.answer else replace(spec, arguments=changed), dropped
