"""Writes a schema's definitions out where they are used, for a template that does not show them."""

from contextlib import suppress
from typing import Any

from weir_protocol.errors import WeirError
from weir_protocol.formats.grammar.schemas import Schema, resolve, rewritten

# Definitions that each use the next one twice would double at every step.
_MOST_COPIES = 64


def inlined(root: Schema) -> Schema:
    """A reference within its own definition stays."""
    copies = 0

    def expanded(schema: Any, within: tuple[str, ...]) -> Any:
        def change(part: Schema) -> Schema:
            nonlocal copies
            target = part.get("$ref")
            if isinstance(target, str) and target not in within and copies < _MOST_COPIES:
                with suppress(WeirError, LookupError, TypeError, ValueError):
                    definition = dict(resolve(target, root))
                    copies += 1
                    rest = {key: value for key, value in part.items() if key != "$ref"}
                    return dict(expanded(definition, (*within, target))) | rest
            return part

        return rewritten(schema, change)

    used = {key: value for key, value in root.items() if key not in ("$defs", "definitions")}
    return dict(expanded(used, ("#",)))
