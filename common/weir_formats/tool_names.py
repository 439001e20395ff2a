"""Names as models write them."""

import re
from bisect import bisect_left
from collections.abc import Container
from functools import cached_property

from weir_formats.tracking.lookahead import Lookahead

_NAME = re.compile(r"[\w.:/@$-]+")


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def tagged_name(text: str, declared: Container[str]) -> str:
    """The name in a call's tag. Prose that mentions the opener has none."""
    name = unquoted(text)
    return name if name in declared or _NAME.fullmatch(name) else ""


class ToolNames(frozenset[bytes]):
    def take(self, ahead: Lookahead) -> bool:
        """Whether one of them comes next. Any other word is let go at its first wrong letter."""
        name = b""
        while (following := ahead.peek()) and self._starts_one(name + following):
            name += ahead.take(following)
        return name in self

    def _starts_one(self, start: bytes) -> bool:
        at = bisect_left(self._sorted, start)
        return at < len(self._sorted) and self._sorted[at].startswith(start)

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self)
