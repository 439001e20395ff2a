"""Other ways in which people and older drafts write a schema's keywords. Each function reads one part."""

from weir_formats.schema.lookups import TYPE_NAMES, Schema
from weir_formats.schema.string_formats import FORMATS

_ANNOTATIONS = frozenset({"$schema", "$comment", "title", "description", "default", "examples", "deprecated"})
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


def in_current_draft(part: Schema) -> Schema:
    """Without annotations, such as the format `int32`."""
    part = {key: value for key, value in part.items() if key not in _ANNOTATIONS}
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


def with_habits_read(part: Schema) -> Schema:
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
