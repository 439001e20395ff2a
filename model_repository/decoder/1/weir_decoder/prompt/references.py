"""Writes a schema's definitions out where they are used, for a template that does not show them."""

from contextlib import suppress
from typing import Any

from weir_protocol.formats.arguments.syntax import as_json
from weir_protocol.formats.errors import SchemaError
from weir_protocol.formats.grammar.schemas import Schema, resolve, rewritten

# Definitions that each use the next one twice would double at every step.
_MOST_COPIES = 64


def inlined(root: Schema) -> Schema:
    """A reference within its own definition stays, and then the definitions do too."""
    copies = 0

    def expanded(schema: Any, within: tuple[str, ...]) -> Any:
        def change(part: Schema) -> Schema:
            nonlocal copies
            target = part.get("$ref")
            if isinstance(target, str) and target not in within and copies < _MOST_COPIES:
                with suppress(SchemaError, LookupError, TypeError, ValueError):
                    definition = dict(resolve(target, root))
                    copies += 1
                    rest = {key: value for key, value in part.items() if key != "$ref"}
                    return dict(expanded(definition, (*within, target))) | rest
            return part

        return rewritten(schema, change)

    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    written = dict(expanded({key: root[key] for key in root if key not in definitions}, ("#",)))
    return written | definitions if '"$ref"' in as_json(written) else written
