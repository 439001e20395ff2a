"""Turns a schema's references to ids and anchors into paths from its root."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urljoin

from weir_formats.schema.schemas import BY_NAME, NESTED, Schema, rewritten


def with_paths(schema: Schema) -> Schema:
    """A copy with no ids or anchors. A reference that leads nowhere in it stays as it is."""
    copy: Schema = rewritten(schema, lambda part: part)
    parts = list(_parts(copy, "#", ""))
    paths: dict[str, str] = {}
    for part, path, base in parts:
        paths.setdefault(base, path)
        for anchor in part.pop("$anchor", None), str(part.pop("$id", "")).partition("#")[2]:
            if anchor:
                paths[f"{base}#{anchor}"] = path
    for part, _, base in parts:
        if isinstance(target := part.get("$ref"), str):
            document, fragment = _document(base, target), target.partition("#")[2]
            if fragment and not fragment.startswith("/"):
                part["$ref"] = paths.get(f"{document}#{fragment}", target)
            elif document in paths:
                part["$ref"] = paths[document] + fragment
    return copy


def _parts(node: Any, path: str, base: str) -> Iterator[tuple[Schema, str, str]]:
    """Each subschema, outermost first, with its path and the id that holds there."""
    if isinstance(node, list):
        for at, item in enumerate(node):
            yield from _parts(item, f"{path}/{at}", base)
    elif isinstance(node, dict):
        base = _document(base, own) if isinstance(own := node.get("$id"), str) else base
        yield node, path, base
        for key, value in node.items():
            if key in NESTED:
                yield from _parts(value, f"{path}/{key}", base)
            elif key in BY_NAME and isinstance(value, dict):
                for name, item in value.items():
                    step = quote(name.replace("~", "~0").replace("/", "~1"))
                    yield from _parts(item, f"{path}/{key}/{step}", base)


def _document(base: str, reference: str) -> str:
    try:
        return urljoin(base, reference.partition("#")[0])
    except ValueError:
        return reference
