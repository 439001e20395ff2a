"""Puts a schema in a `GrammarSpec`, and gives way where it asks for more than a grammar can do."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema
from weir_decoder.grammar.trial import TooCostly
from weir_decoder.grammar.writing.json_values import has_too_many_keys, needs_spelling_out
from weir_decoder.grammar.writing.references import with_paths
from weir_decoder.grammar.writing.relaxing import SOMETIMES_ENFORCED, relaxed
from weir_formats.errors import SchemaError
from weir_formats.schema.schemas import check_references, tidied
from weir_protocol.errors import WeirError

# Raises `WeirError` for a spec that does not compile.
Check = Callable[[GrammarSpec], object]


class Fitted(NamedTuple):
    spec: GrammarSpec
    # The keywords that are not enforced, or the field of a schema that is not enforced at all.
    relaxed: list[str]


def fitted(spec: GrammarSpec, check: Check) -> Fitted:
    """The spec with as much of its schema as compiles."""
    if not (sourced := spec.schema):
        check(spec)
        return Fitted(spec, [])
    try:
        # llguidance's own JSON comes first, since it says best what is wrong with a schema.
        spec, keywords = _least_relaxed(replace(spec, ordered=True), sourced, check)
    except RecursionError:
        why = "the schema is nested too deeply, or is only a reference to itself"
        raise WeirError(why, sourced.field) from None
    assert spec.schema
    if not needs_spelling_out(spec.schema.schema):
        return Fitted(spec, keywords)
    with suppress(WeirError, RecursionError):
        check(any_order := replace(spec, ordered=False))
        return Fitted(any_order, keywords + ["key_order"] * has_too_many_keys(spec.schema.schema))
    return Fitted(spec, [*keywords, "key_order"])


def _least_relaxed(spec: GrammarSpec, sourced: SourcedSchema, check: Check) -> Fitted:
    """As it is, then without one kind of keyword, and last without all such kinds."""
    whole = _without((), spec, sourced)
    try:
        check(whole.spec)
    except WeirError as error:
        if isinstance(error, TooCostly) or "Unsatisfiable" in error.message:
            raise
        for keywords in *SOMETIMES_ENFORCED, sum(SOMETIMES_ENFORCED, ()):
            if (less := _without(keywords, spec, sourced)) != whole:
                try:
                    check(less.spec)
                except TooCostly:
                    raise
                except WeirError:
                    continue
                return less
        raise
    return whole


def _without(keywords: Collection[str], spec: GrammarSpec, sourced: SourcedSchema) -> Fitted:
    try:
        check_references(sourced.schema)
        schema, dropped = relaxed(with_paths(tidied(sourced.schema)), keywords)
    except SchemaError as error:
        raise WeirError(str(error), sourced.field) from None
    changed = replace(sourced, schema=schema)
    return Fitted(replace(spec, answer=changed) if spec.answer else replace(spec, arguments=changed), dropped)
