"""Where a marker stands in prose. That, and what follows it, tell a mention from a real marker."""

import re
from enum import Enum, auto
from typing import NamedTuple

from weir_formats.tracking.lookahead import Lookahead


class Place(Enum):
    # Right after a word, a sentence or another marker.
    GLUED = auto()
    # Right after a colon, a hyphen or a full stop that takes no space. Only an opener may be a word there.
    PUNCTUATION = auto()
    # At the start of a line or of a sentence.
    START = auto()
    # Where a word would stand in a sentence, a list item or an indented line.
    WORD = auto()
    # Somewhere after a quotation mark or a backtick that has not closed yet.
    OPEN_QUOTE = auto()
    # Right after an opening quotation mark or emphasis, in indented code, or in a block quote.
    QUOTED = auto()


# Each pattern ends on the mark's last byte, so a scan may stop and resume inside a character.
# German quotes open with the marks that close others, so most marks only toggle.
_QUOTE_MARKS = re.compile(
    rb'(?P<plain>(?<![^\\]\\)")'
    rb"|(?P<closes>(?<=\xe2\x80)\x9d|(?<=\xe3\x80)\x8d)"
    rb"|(?<=\xe2\x80)[\x9c\x9e]|(?<=\xc2)[\xab\xbb]|(?<=\xe3\x80)\x8c"
)
# A quote after this means inches, or closes a quotation from an earlier line. `r"` and `f"` open strings.
_WORD_END = re.compile(rb"(?:[A-Za-z0-9]{3}|[ac-eg-qstv-zA-Z0-9]|[A-Za-z0-9](?<![rbf])[rbfu])\Z")
INK = re.compile(rb"\S")
_INDENTED_CODE = re.compile(rb"(?: {4}| {0,3}\t)(?![ \t]{0,32}(?:[-*+]|\d{1,3}[.)]) )")
_BLOCK_QUOTE = re.compile(rb" {0,3}>")
_BLANK_OR_INDENTED = re.compile(rb"[ \t\r]*\n| {4}|\t")
# These read the last characters before a marker.
_EMPHASIS = re.compile(r"""(?:[*_]+|'|‘|『)\Z""")
_BEFORE_EMPHASIS = re.compile(r"""(?:\A|[\s(\[{=|"])[rbfu]{0,2}\Z""")
_SENTENCE_END = re.compile(r"""(?:[^\d\s.]{2}[.!?]["')”]* +|[。！？] +)\Z""")
_WORD_GAP = re.compile(r"(?:[\s(\[{/=|>]|>[,;])\Z|[^\x00-\x7f。！？”’»」』]\Z")
_LOOK_BEHIND = 96
_TAIL = 8

_PUNCTUATION = re.compile(rb"""[,.:;!?)\]*_"'|/]*""")
_SPACES = re.compile(rb"[ \t]*")


class Prose(NamedTuple):
    """A summary of the text since the last real marker. It never changes, so saving it costs nothing."""

    # Offsets in the output: where that text starts, how far it has been read, and where its last line starts.
    start: int = 0
    scanned: int = 0
    line: int = 0
    # An earlier line has text, and the one just before is blank or indented.
    after_text: bool = False
    after_gap: bool = False
    in_quote: bool = False

    def caught_up(self, output: bytearray) -> "Prose":
        """Reads each byte once, and only when a marker asks."""
        start, scanned, line, after_text, after_gap, in_quote = self
        if (newline := output.rfind(b"\n", scanned)) >= 0:
            after_text = after_text or bool(INK.search(output, line, newline))
            before = max(output.rfind(b"\n", line, newline) + 1, line)
            after_gap = bool(_BLANK_OR_INDENTED.match(output, before))
            scanned = line = newline + 1
            in_quote = False
        for mark in _QUOTE_MARKS.finditer(output, scanned):
            if mark.lastgroup == "plain":
                in_quote = not in_quote and not is_inch_mark(output, mark.start())
            else:
                in_quote = not in_quote and mark.lastgroup != "closes"
        return Prose(start, len(output), line, after_text, after_gap, in_quote)

    def place(self, output: bytearray) -> Place:
        """Of a marker that would come next. The summary must have caught up."""
        before = output[max(self.line, len(output) - _LOOK_BEHIND) :].decode(errors="ignore")
        margin = not before.strip(" \t\r")
        if self.after_text and (self.after_gap or margin) and _INDENTED_CODE.match(output, self.line):
            return Place.QUOTED
        # A call that is glued to the end of a block quote's sentence follows it.
        if _BLOCK_QUOTE.match(output, self.line) and (before[-1:] == " " or " " not in before.strip("> ")):
            return Place.QUOTED
        if margin:
            if len(output) == self.start > 0:
                return Place.GLUED
            return Place.WORD if self.after_text and len(before) > 1 else Place.START
        end = before[-_TAIL:]
        if _opens_emphasis(before) or (self.in_quote and end[-1] in '"“„«»「') or end.endswith((' "', '("')):
            return Place.QUOTED
        if self.in_quote:
            return Place.OPEN_QUOTE
        if _SENTENCE_END.search(end):
            return Place.START
        if _WORD_GAP.search(end):
            return Place.WORD
        return Place.PUNCTUATION if end[-1] in ":-。！？" else Place.GLUED


def is_inch_mark(output: bytearray, at: int) -> bool:
    """Whether the double quote there cannot open a quotation."""
    return bool(_WORD_END.search(output, max(at - 3, 0), at))


def _opens_emphasis(before: str) -> bool:
    """Whether this text ends in a mark that opens emphasis or single quotes, and not in one that closes."""
    if not (mark := _EMPHASIS.search(before[-_TAIL:])):
        return False
    earlier = before[: -len(mark[0])]
    if _BEFORE_EMPHASIS.search(earlier[-_TAIL:]):
        return True
    # Some scripts put no space before it.
    return not earlier[-1].isascii() and earlier.count(mark[0]) % 2 == 0


def sentence_goes_on(ahead: Lookahead, unspaced: bool = True) -> bool:
    """Whether the marker before these bytes is the first word of a sentence.

    With `unspaced`, a letter of a script that puts no space between words shows that too.
    """
    if (first := ahead.peek()) != b" ":
        return bool(first) and (first in b",.:;!?)" or (unspaced and not first.isascii()))
    ahead.run(_SPACES)
    following = ahead.peek()
    return bool(following) and not following.isupper() and following not in b"\r\n<{["


def stands_alone(ahead: Lookahead) -> bool:
    """Whether a mentioned opener is a word by itself, and not the start of an example with a closer."""
    punctuation = ahead.run(_PUNCTUATION)
    following = ahead.peek()
    return not following or following == b" " or (bool(punctuation) and following.isspace())
