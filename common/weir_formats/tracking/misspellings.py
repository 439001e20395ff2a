"""Tags that a model writes in place of a block's own, such as `<toolcall>` for `<tool_call>`."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from weir_formats.arguments.syntax import NamedCall
from weir_formats.chat_format import Calls
from weir_formats.tracking.lookahead import Lookahead

_NAMESPACE = re.compile(r"(</?)(?:\W?\w+[｜:|])?")
_REST_OF_TAG = re.compile(rb"[\w: -]{0,32}")
# With no namespace, a tag waits for its check only if it starts with this many of the right letters.
_LETTERS = 4
_ALIKE = 0.6


def stems_of(tags: Iterable[str]) -> list[str]:
    """A model may also leave a tag's namespace out."""
    return [_stem_of(form) for tag in tags for form in (tag, _NAMESPACE.sub(r"\1", tag))]


def _stem_of(tag: str) -> str:
    """The start that its misspellings share with it. None for a marker that is no XML tag."""
    if not (re.fullmatch(r"</?[^<>|][^<>]*>", tag) and (found := _NAMESPACE.match(tag))):
        return ""
    return found[0] if found[0].strip("</") else tag[: found.end() + _LETTERS]


def misspelt_length(stem: bytes, ahead: Lookahead, calls: Calls) -> int:
    """Of the tag that starts with this stem, if it stands in for a block's. `ahead` starts after the stem."""
    written = (stem + ahead.run(_REST_OF_TAG)).decode()
    if not ahead.take(b">"):
        return 0
    inner = calls.syntax.name_start if isinstance(calls.syntax, NamedCall) else ""
    # Where a call's own tags share the namespace, no other text uses it.
    shared = inner.startswith(stem.decode().replace("/", "", 1))
    own = [tag.strip("</>") for tag in (*calls.openers, *calls.closers)]
    alike = any(SequenceMatcher(None, written.strip("</"), tag).ratio() >= _ALIKE for tag in own)
    return len(stem) + ahead.position if shared or alike else 0
