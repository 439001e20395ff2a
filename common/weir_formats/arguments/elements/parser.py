"""A call whose nested elements become JSON. Only the tool's schema says which are lists."""

import re
from typing import NamedTuple

from weir_formats.arguments.elements.syntax import Elements
from weir_formats.arguments.parser import KeyedCallParser, Schemas, Value
from weir_formats.schema.shapes import NO_SCHEMA, Shape
from weir_formats.values.json_text import compact_json
from weir_formats.values.raw_value import ValueParser

_CONTAINERS = frozenset({"array", "object"})
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}
# Elements below this depth are passed on as text.
_DEEPEST = 64


class _Element(NamedTuple):
    key: str
    text: list[str]
    children: list["_Element"]


class _Tree:
    """A value that may be a list or an object, and so waits for its end."""

    def __init__(self, syntax: Elements, shape: Shape, mends: dict[str, None]) -> None:
        self._syntax, self._shape, self._mends = syntax, shape, mends
        self._parts: list[str] = []

    def read(self, text: str) -> str:
        self._parts.append(text)
        return ""

    def end(self, closed: bool) -> str:
        return self._json(self._parse("".join(self._parts)), self._shape)

    def _parse(self, text: str) -> _Element:
        syntax = self._syntax
        end, start, close = map(re.escape, (syntax.end_open, syntax.key_open, syntax.key_close))
        stack, at = [_Element("", [], [])], 0
        for tag in re.finditer(f"(?:({end})|{start})(.{{0,256}}?){close}", text):
            stack[-1].text.append(text[at : tag.start()])
            at = tag.end()
            if tag[1] and len(stack) > 1:
                stack.pop()
            elif len(stack) > _DEEPEST:
                return _Element("", [text], [])
            elif not tag[1]:
                stack[-1].children.append(child := _Element(tag[2].strip(), [], []))
                stack.append(child)
        stack[-1].text.append(text[at:])
        return stack[0]

    def _json(self, element: _Element, shape: Shape) -> str:
        if not (children := element.children):
            return self._leaf("".join(element.text), shape)
        if "array" in shape.types and all(child.key == self._syntax.item for child in children):
            items = (self._json(item, shape.item(at)) for at, item in enumerate(children))
            return f"[{', '.join(items)}]"
        members = (
            f"{compact_json(child.key)}: {self._json(child, shape.inner(child.key))}" for child in children
        )
        return f"{{{', '.join(members)}}}"

    def _leaf(self, text: str, shape: Shape) -> str:
        types = shape.types
        if not text:
            return next((empty for kind, empty in _EMPTY.items() if kind in types), '""')
        leaf = ValueParser(types - _CONTAINERS if "string" in types else types, shape, False, self._mends)
        return leaf.read(text) + leaf.end(closed=True)


class ElementsParser(KeyedCallParser):
    def __init__(self, syntax: Elements, schemas: Schemas) -> None:
        super().__init__(syntax, schemas)
        self._elements = syntax

    def _argument(self, text: str) -> tuple[str, Value]:
        shape = self._shape_of(text) or NO_SCHEMA
        if shape.types & _CONTAINERS or "string" not in shape.types:
            return text, _Tree(self._elements, shape, self.mends)
        return text, ValueParser(shape.types, shape, False, self.mends)
