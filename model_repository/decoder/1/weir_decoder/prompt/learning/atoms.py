"""Compares texts piece by piece, so that no cut falls inside a marker or a word. White space is ignored."""

import re
from collections.abc import Iterable

from weir_formats.markers import ID, NAME, TAG, any_of


class Atoms:
    def __init__(self, tokens: Iterable[str], sample: str) -> None:
        """`tokens` are the tokenizer's added ones, which are markers whatever they look like."""
        marker = f"{any_of(filter(str.strip, tokens))}|{TAG.pattern}"
        # Some formats build their tags from tokens, as in `<|open|>think<|sep|>` … `<|close|>think<|sep|>`.
        pairs = re.findall(rf"(?=({marker})(\w+)({marker})[^<]*probe[^<]*(?!\1)({marker})\2\3)", sample)
        built = [rf"(?:{any_of([opener, closer])})\w+{re.escape(end)}" for opener, _, end, closer in pairs]
        marker = "|".join([*built, marker])
        self._marker = re.compile(marker)
        self._atom = re.compile(rf"{marker}|{any_of([ID, NAME])}|\w+|\S")

    def markers(self, text: str) -> list[re.Match[str]]:
        return list(self._marker.finditer(text))

    def of(self, text: str) -> list[str]:
        return self._atom.findall(text)

    def split_start(self, text: str, *others: str) -> tuple[str, str]:
        """The start that it shares with all the others, and its rest."""
        at = 0
        for atom, *same in zip(self._atom.finditer(text), *map(self.of, others), strict=False):
            if any(other != atom[0] for other in same):
                break
            at = atom.end()
        return text[:at], text[at:]

    def split_end(self, text: str, other: str) -> tuple[str, str]:
        """Its rest, and the end that it shares with the other."""
        at = len(text)
        for atom, same in zip([*self._atom.finditer(text)][::-1], self.of(other)[::-1], strict=False):
            if same != atom[0]:
                break
            at = atom.start()
        return text[:at], text[at:]

    def after_first_marker(self, text: str) -> tuple[str, str]:
        """Cut in two there. With no marker, all of it comes first."""
        at = found[0].end() if (found := self.markers(text)) else len(text)
        return text[:at], text[at:]

    def before_last_marker(self, text: str) -> tuple[str, str]:
        """Cut in two there. With no marker, all of it comes last."""
        at = found[-1].start() if (found := self.markers(text)) else 0
        return text[:at], text[at:]
