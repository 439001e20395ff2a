"""Writes a schema's definitions out where they are used, for a template that does not show them."""

from typing import Any

from weir_formats.arguments.syntax import as_json
from weir_formats.schema.lookups import resolve
from weir_formats.schema.schemas import Schema, rewritten, without

# Definitions that each use the next one twice would double at every step.
_MOST_COPIES = 64


def inlined(root: Schema) -> Schema:
    """A reference within its own definition stays, and then the definitions do too."""
    copies = 0

    def expanded(schema: Any, within: tuple[object, ...]) -> Any:
        def change(part: Schema) -> Schema:
            nonlocal copies
            target = part.get("$ref")
            definition = resolve(target, root)
            if not isinstance(definition, dict) or target in within or copies >= _MOST_COPIES:
                return part
            copies += 1
            return dict(expanded(definition, (*within, target))) | without(part, "$ref")

        return rewritten(schema, change)

    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    written = dict(expanded(without(root, *definitions), ("#",)))
    return written | definitions if '"$ref"' in as_json(written) else written
