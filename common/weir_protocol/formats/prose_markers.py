"""Decides whether a marker in prose is real, or only mentioned."""

import re

from weir_protocol.formats.call_starts import CallStarts
from weir_protocol.formats.lookahead import Lookahead
from weir_protocol.formats.mentions import Place, ends_word, sentence_goes_on

# The most bytes after a marker in prose that may decide it.
LOOKAHEAD = 256

_REST_OF_TAG = re.compile(rb"[^<>\n]*")
# A name or a key, and in one dialect whether the value is a string. Ordinary XML has other attributes.
_OWN_TAG = re.compile(rb"""["']?[^"'=]*["']?(?: string=["']?\w+["']?)? *""")
_REST_OF_LINE = re.compile(rb"[^\n]*")
_CLOSING_MARK = re.compile('["`]|”|“|»|«|」'.encode())
_NO_TICK = re.compile(rb"[^`\n]*")
_TICKS = re.compile(rb"`*")


def opener_is_real(place: Place, ahead: Lookahead) -> bool:
    return place is Place.GLUED or (place in (Place.START, Place.PUNCTUATION) and not sentence_goes_on(ahead))


def block_opener_is_real(place: Place, ahead: Lookahead, starts: CallStarts) -> bool:
    if place is Place.QUOTED:
        return False
    if place is Place.OPEN_QUOTE:
        return starts.body_follows(ahead) and _quote_never_closes(ahead.rewind())
    return opener_is_real(place, ahead) or starts.body_follows(ahead.rewind())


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
        return not ends_word(ahead)
    if place is Place.START:
        return not sentence_goes_on(ahead, unspaced=False)
    return place in (Place.GLUED, Place.PUNCTUATION)


def _quote_never_closes(ahead: Lookahead) -> bool:
    """A quotation does not go on past its line, so such a mark was a stray one."""
    rest = ahead.run(_REST_OF_LINE)
    return not _CLOSING_MARK.search(rest) and (bool(ahead.peek()) or ahead.reaches_eos)


def ticks_close_on_this_line(ahead: Lookahead, width: int) -> bool:
    while True:
        ahead.run(_NO_TICK)
        if ahead.peek() != b"`":
            return False
        if len(ahead.run(_TICKS)) == width:
            return True
