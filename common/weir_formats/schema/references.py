"""Follows a schema's references once, so that nothing later has to."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

import msgspec

from weir_formats.errors import SchemaError
from weir_formats.schema.keywords import DEFINITIONS, KEYWORDS, Schema, children, with_children

_REFERENCES = ("$ref", "$dynamicRef")
_PREFIX = "#/$defs/"
# Each id and reference below an id is joined to it.
_LONGEST_ID = 512


class Flat(NamedTuple):
    """A schema whose references all name an entry of its own `$defs`. Equal parts are one object."""

    schema: Schema
    # The references that lead to no part of it. They are left out.
    broken: list[str]

    def check_references(self) -> None:
        if self.broken:
            raise SchemaError(f"the $ref {self.broken[0][:200]!r} leads to no part of the schema")


def flattened(schema: Schema, read: Callable[[Schema], Schema] = lambda part: part) -> Flat:
    """With `read` applied to each part, and without unknown keywords and unused definitions."""
    links = _Links(schema)
    known: dict[bytes, Schema] = {}

    def shared(part: Schema) -> Schema:
        return known.setdefault(msgspec.json.encode(with_children(part, id)), part)

    def place(part: Schema) -> Schema:
        return (
            shared({"$ref": reference_to(links.names[id(part)])}) if id(part) in links.names else copy(part)
        )

    def copy(part: Schema) -> Schema:
        kept = {key: value for key, value in part.items() if key in KEYWORDS and key not in _REFERENCES}
        return shared(read(with_children(kept, place)) | links.references.get(id(part), {}))

    definitions = {
        name: copy(part) if isinstance(part, dict) else part for name, part in links.targets.items()
    }
    return Flat(place(schema) | ({"$defs": definitions} if definitions else {}), links.broken)


def reference_to(name: str) -> str:
    return _PREFIX + name


def target_of(reference: str, root: Schema) -> Any:
    """Within a flat schema."""
    return root["$defs"][reference.removeprefix(_PREFIX)]


def references_in(part: object) -> Iterator[tuple[str, int]]:
    """The names that a part of a flat schema refers to, each with the levels of JSON down to it."""
    stack = [(part, 3)] if isinstance(part, dict) else []
    while stack:
        each, level = stack.pop()
        if "$ref" in each:
            yield each["$ref"].removeprefix(_PREFIX), level
        stack += [(child, level + 2) for child in children(each)]


def resolve(reference: object, root: Schema) -> Any:
    """What a path such as `#/$defs/a` leads to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(node) else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


class _Links:
    """Where the references lead that can be reached from the root. Parts are known by their identity."""

    def __init__(self, root: Schema) -> None:
        self.targets: dict[str, Schema | bool] = {}
        self.names: dict[int, str] = {}
        # A part's references, as the flat schema has them.
        self.references: dict[int, Schema] = {}
        self.broken: list[str] = []
        # The id that holds at each part, and the parts that have an id or an anchor.
        self._bases: dict[int, str] = {}
        self._named: dict[tuple[str, str], Schema] = {("", ""): root}
        self._dynamic: dict[str, set[str]] = {}
        self._index(root, "")
        stack, seen = [root], {id(root)}
        while stack:
            part = stack.pop()
            targets = [self._follow(part, keyword) for keyword in _REFERENCES if keyword in part]
            for each in *targets, *children(part):
                if isinstance(each, dict) and id(each) not in seen:
                    seen.add(id(each))
                    stack.append(each)

    def _index(self, top: Schema, base: str) -> None:
        stack = [(top, base)]
        while stack:
            part, base = stack.pop()
            if id(part) in self._bases:
                continue
            if isinstance(own := part.get("$id"), str):
                base = _document(base, own)
                self._named.setdefault((base, own.partition("#")[2]), part)
            for anchor in part.get("$anchor"), part.get("$dynamicAnchor"):
                if isinstance(anchor, str):
                    self._named.setdefault((base, anchor), part)
            if isinstance(anchor, str):
                self._dynamic.setdefault(anchor, set()).add(base)
            self._bases[id(part)] = base
            groups = [part[key].values() for key in DEFINITIONS if isinstance(part.get(key), dict)]
            stack += [
                (each, base)
                for group in (children(part), *groups)
                for each in group
                if isinstance(each, dict)
            ]

    def _follow(self, part: Schema, keyword: str) -> object:
        reference = str(part[keyword])
        document, fragment = _document(self._bases[id(part)], reference), reference.partition("#")[2]
        if fragment.startswith("/"):
            target = resolve(f"#{fragment}", self._named.get((document, ""), {}))
        else:
            target = self._named.get((document, fragment))
        # With several such anchors, the way that led here would have to choose.
        ambiguous = keyword == "$dynamicRef" and len(self._dynamic.get(fragment, ())) > 1
        if ambiguous or not isinstance(target, dict | bool):
            self.broken.append(reference)
            return None
        if isinstance(target, dict):
            self._index(target, document)
        name = self.names.setdefault(id(target), str(len(self.names)))
        self.targets[name] = target
        self.references.setdefault(id(part), {})[keyword] = reference_to(name)
        return target


def _document(base: str, reference: str) -> str:
    address = reference.partition("#")[0]
    try:
        return urljoin(base, address)[-_LONGEST_ID:] if address else base
    except ValueError:
        return address[-_LONGEST_ID:]
