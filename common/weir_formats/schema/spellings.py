"""Other ways in which people and older drafts write a schema's keywords."""

from weir_formats.schema.keywords import TYPE_NAMES, Schema
from weir_formats.schema.references import Flat, flattened
from weir_formats.schema.string_formats import FORMATS

_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


def as_meant(parameters: Schema | None, strict: bool) -> Flat:
    """A tool's schema in the current draft's words. Unless it is strict, it may have Python's types."""
    if strict:
        # With no parameters, it takes no arguments.
        return flattened(parameters or {"additionalProperties": False}, in_current_draft)
    return flattened(parameters or {}, lambda part: in_current_draft(_with_habits_read(part)))


def in_current_draft(part: Schema) -> Schema:
    """Without a format that is only an annotation, such as `int32`."""
    if isinstance(name := part.get("format"), str) and name not in FORMATS:
        del part["format"]
    if part.get("properties") == []:
        del part["properties"]
    if isinstance(part.get("items"), list):
        part["prefixItems"], part["items"] = part["items"], part.pop("additionalItems", True)
    for exclusive, bound in _BOUNDS.items():
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    if part.get("nullable") is True and isinstance(kind := part.get("type"), str) and kind != "null":
        part["type"] = [kind, "null"]
    return part


def _with_habits_read(part: Schema) -> Schema:
    """With Python's names for types, and without a type or a `required` that means nothing."""
    if "type" in part:
        names = part["type"] if isinstance(part["type"], list) else [part["type"]]
        known = [TYPE_NAMES.get(name.lower()) if isinstance(name, str) else None for name in names]
        if None in known or not known:
            del part["type"]
        else:
            part["type"] = known[0] if len(known) == 1 else list(dict.fromkeys(known))
    if not isinstance(part.get("required", []), list):
        del part["required"]
    return part
