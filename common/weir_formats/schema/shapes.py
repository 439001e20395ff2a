"""What a prepared schema says of one value, for a parser. No answer takes longer for a larger schema."""

from collections.abc import Callable
from typing import Any

from weir_formats.schema.matching import Unreadable
from weir_formats.schema.outlines import OPEN, UNKNOWN, Outline
from weir_formats.schema.steps import OutOfSteps, Steps


class Shape:
    __slots__ = ("_outline", "_outlines", "_search", "has_schema", "types")

    def __init__(self, outlines: list[Outline], place: int, search: Callable[[str, str], bool]) -> None:
        self._outlines, self._outline, self._search = outlines, outlines[place], search
        self.has_schema = place != OPEN
        # A schema that leaves the type open allows any.
        self.types = self._outline.types

    def member(self, key: str) -> "Shape | None":
        """None if the object has members, and this is not one."""
        outline = self._outline
        if (place := outline.members.get(key)) is None:
            try:
                found = [each for pattern, each in outline.patterns if self._matches(pattern, key)]
            except OutOfSteps:
                found = [UNKNOWN]
            place = outline.any_pattern if found[1:] else found[0] if found else outline.other
        return None if place is None else Shape(self._outlines, place, self._search)

    def _matches(self, pattern: str, key: str) -> bool:
        try:
            return self._search(pattern, key)
        except Unreadable:
            return False

    def item(self, at: int) -> "Shape":
        items = self._outline.items
        return Shape(self._outlines, items[min(at, len(items) - 1)], self._search)

    def inner(self, at: str | int) -> "Shape":
        """Of a member or an item, declared or not."""
        return self.item(at) if isinstance(at, int) else self.member(at) or NO_SCHEMA

    @property
    def closed(self) -> bool:
        """Whether it is an object that lists its keys, and says nothing of others."""
        return self._outline.closed_but_for is not None

    def forbids(self, key: str) -> bool:
        others = self._outline.closed_but_for
        return others is not None and key not in self._outline.members and key not in others

    def has_undeclared_key(self, arguments: dict[str, Any], steps: Steps) -> bool | None:
        """At any depth. None if it has none where the schema was worked out, but has objects elsewhere."""
        found: bool | None = False
        stack: list[tuple[Shape, Any]] = [(self, arguments)]
        while stack:
            shape, value = stack.pop()
            steps.spend(4 + len(value) // 2)
            if isinstance(value, dict):
                if any(map(shape.forbids, value)):
                    return True
                found = found if shape._outline.known else None
            for at, each in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(each, dict | list) and (inner := shape.inner(at)).has_schema:
                    stack.append((inner, each))
        return found


NO_SCHEMA = Shape([Outline()], OPEN, lambda pattern, key: False)
