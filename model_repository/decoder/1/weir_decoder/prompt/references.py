"""Writes a schema's definitions out where they are used, for a template that does not show them."""

from weir_formats.arguments.syntax import as_json
from weir_formats.schema.keywords import DEFINITIONS, Schema, rewritten, without
from weir_formats.schema.references import resolve
from weir_protocol.limits import depth_of

# Definitions that each use the next one twice would double at every step.
_MOST_COPIES = 64
# The copies may have this many bytes more than twice the schema's, and add this many levels of JSON.
_FREE_BYTES, _MOST_LEVELS = 64 << 10, 100


def inlined(root: Schema) -> Schema:
    """A reference within its own definition, or past the limits, stays. Then the definitions do too."""
    copies, room = 0, _FREE_BYTES + 2 * len(as_json(root))

    def expanded(schema: Schema, within: tuple[object, ...], levels: int) -> Schema:
        def change(part: Schema) -> Schema:
            nonlocal copies, room
            definition = resolve(target := part.get("$ref"), root)
            if not isinstance(definition, dict) or target in within or copies >= _MOST_COPIES:
                return part
            copies += 1
            room -= len(as_json(definition)) if room >= 0 else 0
            if room < 0 or (deeper := levels + depth_of(definition)) > _MOST_LEVELS:
                return part
            return expanded(definition, (*within, target), deeper) | without(part, "$ref")

        return dict(rewritten(schema, change))

    definitions = {key: root[key] for key in DEFINITIONS if key in root}
    written = expanded(without(root, *definitions), ("#",), 0)
    return written | definitions if '"$ref"' in as_json(written) else written
