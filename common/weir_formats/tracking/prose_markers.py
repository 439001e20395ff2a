"""Decides whether a marker in prose is real, or only mentioned."""

import re

from weir_formats.tracking.lookahead import Lookahead
from weir_formats.tracking.mentions import Place, sentence_goes_on

_REST_OF_TAG = re.compile(rb"[^<>\n]*")
# A name or a key, and in one dialect whether the value is a string. Ordinary XML has other attributes.
_OWN_TAG = re.compile(rb"""["']?[^"'=]*["']?(?: string=["']?\w+["']?)? *""")
_NO_TICK = re.compile(rb"[^`\n]*")
_OPENING_MARK = re.compile(r"""[\s(\[=](["'“‘「]|\*\*)\Z""")
_CLOSING_MARKS = {"“": "”", "‘": "’", "「": "」"}
_LOOK_BEHIND = 4
_TICKS = re.compile(rb"`*")


def opener_is_real(place: Place, ahead: Lookahead) -> bool:
    return place is Place.GLUED or (place in (Place.START, Place.PUNCTUATION) and not sentence_goes_on(ahead))


def inner_tag_is_real(place: Place, ahead: Lookahead, marker: bytes) -> bool:
    """`marker` may be only the start of its tag, as `<parameter=` is."""
    if place is Place.START and not marker.endswith(b">"):
        rest = ahead.run(_REST_OF_TAG)
        if ahead.take(b">"):
            return bool(_OWN_TAG.fullmatch(rest)) and not rest.endswith(b"/") and not sentence_goes_on(ahead)
        return True
    return opener_is_real(place, ahead)


def closer_is_real(place: Place, ahead: Lookahead) -> bool:
    if place is Place.WORD:
        return ahead.peek().isalnum()
    if place is Place.START:
        return not sentence_goes_on(ahead, unspaced=False)
    return place in (Place.GLUED, Place.PUNCTUATION)


def alone_in_quotes(output: bytearray, ahead: Lookahead) -> bool:
    """Whether a mark has just opened a quotation, and closes it right after the marker."""
    found = _OPENING_MARK.search(output[-_LOOK_BEHIND:].decode(errors="ignore"))
    return bool(found and ahead.take(_CLOSING_MARKS.get(found[1], found[1]).encode()))


def ticks_close_on_this_line(ahead: Lookahead, width: int) -> bool:
    while True:
        ahead.run(_NO_TICK)
        if ahead.peek() != b"`":
            return False
        if len(ahead.run(_TICKS)) == width:
            return True
