"""Markers as text: where one ends, and the slots that a call's name and id fill."""

import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

# Bounded, since a replay may bring its own format.
Marker = Annotated[str, Meta(max_length=200)]
NeededMarker = Annotated[str, Meta(min_length=1, max_length=200)]

NAME, ID = "{name}", "{id}"
SPACE = " \t\r\n"

# A marker that shows its own two ends, such as `<|end|>` or `[ARGS]`.
TAG = re.compile(
    r'<\|"\|>|<[^<>\s"{][^<>\n"{]{0,62}>|\[/?[A-Z][A-Z_ ]{1,62}\]|[⟦⟨⟪《〈【«‹◁][^\s]{1,62}?[⟧⟩⟫》〉】»›▷]'
)


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these texts. With none, it never matches."""
    return "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True)) or "(?!)"


def tags_in(*texts: str) -> list[str]:
    return [tag for text in texts for tag in TAG.findall(text)]


def pieces_of(text: str) -> list[str]:
    """Its tags and the words between them, so that a reader may allow any white space between."""
    return re.findall(rf"{TAG.pattern}|(?:(?!{TAG.pattern})\S)+", text)


def is_distinct(marker: str) -> bool:
    """Whether ordinary text is unlikely to hold it by chance, as it may `>>>`, `Action:` or a fence."""
    return bool(TAG.search(marker) or re.fullmatch(r"[^\w\s`]+\w\S*[^\w\s]", marker))


def filled(pattern: str, name: str = "", call_id: str = "") -> str:
    return name.join(part.replace(ID, call_id) for part in pattern.split(NAME))


def id_pattern(text: str) -> str:
    """A regular expression for this text, with any id in its slot."""
    return r"[\w-]*".join(map(re.escape, text.split(ID)))
