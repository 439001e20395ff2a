"""A schema in the form that parsers and checks use. Making it is the only walk, and is a worker's job."""

from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Struct

from weir_formats.errors import SchemaError
from weir_formats.schema.keywords import Schema
from weir_formats.schema.matching import Cost, cost_of
from weir_formats.schema.nodes import Node, nodes_of
from weir_formats.schema.outlines import ROOT, Outline, outlines_of
from weir_formats.schema.patterns import runnable
from weir_formats.schema.references import Flat
from weir_formats.schema.spellings import as_meant
from weir_formats.schema.steps import Steps

# What combining a schema's parts may cost.
_FREE_STEPS, _STEPS_A_BYTE = 2000, 2
_LARGEST_CACHED = 8 << 10


class Prepared(Struct, array_like=True):
    outlines: list[Outline]
    # Empty if the schema is malformed.
    nodes: list[Node]
    costs: dict[str, Cost]


decode = msgspec.json.Decoder(Prepared).decode


class Encoded(NamedTuple):
    # For `decode`.
    data: bytes
    # What is wrong with it as a strict tool's, as far as that shows without compiling a grammar.
    fault: str


def prepared(schema: Schema | None, strict: bool = False, salt: str = "") -> Encoded:
    """Only requests with the same salt share the work, since a hit shows in the time taken."""
    text = msgspec.json.encode(schema)
    return _cached(text, strict, salt) if len(text) <= _LARGEST_CACHED else _prepared(text, strict)


# An agent sends the same tools with every turn.
@lru_cache(maxsize=512)
def _cached(text: bytes, strict: bool, salt: str) -> Encoded:
    return _prepared(text, strict)


def _prepared(text: bytes, strict: bool) -> Encoded:
    steps = _FREE_STEPS + _STEPS_A_BYTE * len(text)
    flat = as_meant(schema := msgspec.json.decode(text), strict)
    outlines = outlines_of(flat.schema, Steps(steps))
    if schema is None:
        outlines[ROOT].other = None
    fault = _malformation(flat.schema)
    nodes = [] if fault or flat.broken else nodes_of(flat.schema, Steps(steps))
    patterns = {pattern for outline in outlines for pattern, _ in outline.patterns}
    for node in nodes:
        patterns.update(node.get("patternProperties", ()), [node["pattern"]] if "pattern" in node else ())
    if strict and not fault:
        fault = _unfit_for_a_grammar(flat, sorted(patterns), outlines)
    return Encoded(
        msgspec.json.encode(Prepared(outlines, nodes, {each: cost_of(each) for each in patterns})), fault
    )


def _malformation(schema: Schema) -> str:
    # Imported here, so that the engine's GPU tests run on a machine without it.
    import jsonschema_rs

    try:
        jsonschema_rs.meta.validate(schema)
    except ValueError as error:
        return f"is not a valid JSON schema: {str(error).partition(chr(10))[0][:300]}"
    return ""


def _unfit_for_a_grammar(flat: Flat, patterns: list[str], outlines: list[Outline]) -> str:
    try:
        flat.check_references()
        for pattern in patterns:
            runnable(pattern)
    except SchemaError as error:
        return str(error)
    return "must describe an object" if "object" not in outlines[ROOT].types else ""
