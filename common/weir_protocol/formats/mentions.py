"""Where a marker stands in prose. That, and what follows it, tell a mention from a real marker."""

import re
from enum import Enum, auto
from typing import NamedTuple

from weir_protocol.formats.lookahead import Lookahead


class Place(Enum):
    # Right after a word, a sentence or another marker.
    GLUED = auto()
    # At the start of a line or of a sentence.
    START = auto()
    # Where a word would stand in a sentence, a list item or an indented line.
    WORD = auto()
    # Somewhere after a quotation mark or a backtick that has not closed yet.
    OPEN_QUOTE = auto()
    # Right after an opening quotation mark or emphasis, or in indented code.
    QUOTED = auto()


# Each pattern ends on the mark's last byte, so a scan may stop and resume inside a character.
_QUOTE_MARKS = re.compile(
    rb'(?P<plain>(?<![^\\]\\)")'
    rb"|(?P<opens>(?<=\xe2\x80)\x9c|(?<=\xc2)\xab|(?<=\xe3\x80)\x8c)"
    rb"|(?<=\xe2\x80)\x9d|(?<=\xc2)\xbb|(?<=\xe3\x80)\x8d"
)
_INK = re.compile(rb"\S")
_INDENT = re.compile(rb" {4}| {0,3}\t")
_BLANK_OR_INDENTED = re.compile(rb"[ \t\r]*\n| {4}|\t")
# These read the last characters before a marker.
_OPENING_MARK = re.compile(r"""(?:(?<![A-Za-z0-9.,!?*_])(?:[*_]+|'|\\?")|[“‘«「『])\Z""")
_SENTENCE_END = re.compile(r"""(?:[^\d\s.]{2}[.!?]["')”]* +|[。！？] +)\Z""")
_WORD_GAP = re.compile(r"[\s(\[{/=|>]\Z|[^\x00-\x7f。！？”’»」』]\Z")
_LOOK_BEHIND = 24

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
        """Reads each byte once, and only when a marker or a mask asks."""
        start, scanned, line, after_text, after_gap, in_quote = self
        if (newline := output.rfind(b"\n", scanned)) >= 0:
            after_text = after_text or bool(_INK.search(output, line, newline))
            before = max(output.rfind(b"\n", line, newline) + 1, line)
            after_gap = bool(_BLANK_OR_INDENTED.match(output, before))
            scanned = line = newline + 1
            in_quote = False
        for mark in _QUOTE_MARKS.finditer(output, scanned):
            if mark.lastgroup == "plain":
                # After a digit or a letter it means inches, or closes a quotation from an earlier line.
                in_quote = not in_quote and not output[max(mark.start() - 1, 0) : mark.start()].isalnum()
            else:
                in_quote = mark.lastgroup == "opens"
        return Prose(start, len(output), line, after_text, after_gap, in_quote)

    def place(self, output: bytearray) -> Place:
        """Of a marker that would come next. The summary must have caught up."""
        if self.after_text and self.after_gap and _INDENT.match(output, self.line):
            return Place.QUOTED
        before = output[max(self.line, len(output) - _LOOK_BEHIND) :].decode(errors="ignore")
        if not before.strip(" \t\r"):
            if len(output) == self.start > 0:
                return Place.GLUED
            return Place.WORD if self.after_text and len(before) > 1 else Place.START
        if _OPENING_MARK.search(before) and (before[-1] != '"' or self.in_quote or before[-2:-1] in " ([{"):
            return Place.QUOTED
        if self.in_quote:
            return Place.OPEN_QUOTE
        if _SENTENCE_END.search(before):
            return Place.START
        return Place.WORD if _WORD_GAP.search(before) else Place.GLUED


def sentence_goes_on(ahead: Lookahead) -> bool:
    """Whether the marker before these bytes is the first word of a sentence."""
    if (first := ahead.peek()) != b" ":
        return bool(first) and first in b",.:;!?)"
    ahead.run(_SPACES)
    following = ahead.peek()
    return bool(following) and not following.isupper() and following not in b"\r\n<{["


def ends_word(ahead: Lookahead) -> bool:
    """Whether no letter or digit is glued to the marker before these bytes."""
    return not ahead.peek().isalnum()


def stands_alone(ahead: Lookahead) -> bool:
    """Whether a mentioned opener is a word by itself, and not the start of an example with a closer."""
    punctuation = ahead.run(_PUNCTUATION)
    following = ahead.peek()
    return not following or following == b" " or (bool(punctuation) and following.isspace())
