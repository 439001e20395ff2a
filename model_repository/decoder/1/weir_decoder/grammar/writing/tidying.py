"""Puts a schema in a form that llguidance accepts and enforces exactly."""

from weir_formats.schema.keywords import Schema, as_list, listed, rewritten, without
from weir_formats.schema.references import Flat, flattened
from weir_formats.schema.spellings import as_meant, in_current_draft
from weir_formats.schema.string_formats import FORMATS

# llguidance refuses these keywords even where they ask for nothing.
_VACUOUS: tuple[tuple[str, object], ...] = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
)
_NUDGE = 1e-7


def tidied(schema: Schema) -> Schema:
    """An answer's, and flat."""
    return _tidied(flattened(schema, in_current_draft))


def as_arguments(parameters: Schema, strict: bool) -> Schema:
    """A tool's, and flat."""
    # A schema that refers to itself is an object there too.
    typed = parameters if "$ref" in parameters or not parameters else {"type": "object"} | parameters
    schema = _tidied(as_meant(typed, strict))
    # llguidance cannot intersect a recursive reference with a type.
    if "$ref" in schema or "object" not in as_list(schema.get("type", "object")):
        return schema
    return schema | {"type": "object"}


def _tidied(flat: Flat) -> Schema:
    def tidy(part: Schema) -> Schema:
        part = {key: value for key, value in part.items() if (key, value) not in _VACUOUS}
        return _with_one_enum(part) | _tightenings(part)

    flat.check_references()
    return dict(rewritten(flat.schema, tidy))


def _with_one_enum(part: Schema) -> Schema:
    """An enum whose values have titles is written as alternatives, of which a grammar takes far fewer."""
    for keyword in ("anyOf", "oneOf"):
        options = part.get(keyword)
        if not (options and isinstance(options, list)) or listed(part) is not None:
            continue
        if all(isinstance(each, dict) and each.keys() == {"const"} for each in options):
            return without(part, keyword) | {"enum": [each["const"] for each in options]}
    return part


def _tightenings(part: Schema) -> Schema:
    """Extra keywords that close two gaps in llguidance.

    It admits 29 February in any year, and it admits an integer exclusive bound of a range narrower than 1.
    """
    added: Schema = {}
    if part.get("format") in ("date", "date-time") and "pattern" not in part:
        added["pattern"] = f"^{FORMATS['date']}"
    low = part.get("exclusiveMinimum", part.get("minimum"))
    high = part.get("exclusiveMaximum", part.get("maximum"))
    if not isinstance(low, int | float) or not isinstance(high, int | float):
        return added
    if -1 / _NUDGE < low < high < 1 / _NUDGE and high - low < 1:
        for key, bound, nudge in (("exclusiveMinimum", low, _NUDGE), ("exclusiveMaximum", high, -_NUDGE)):
            if key in part and bound % 1 == 0:
                added[key] = bound + nudge
    return added
