"""Decides whether a marker in prose stands in a quotation. A call there is text, however long it is."""

import re

from weir_formats.markers import TAG
from weir_formats.tracking.call_starts import CallStarts
from weir_formats.tracking.lookahead import Lookahead
from weir_formats.tracking.markdown import CodeState
from weir_formats.tracking.mentions import Place
from weir_formats.tracking.modes import CALL_STARTS, Check, Move
from weir_formats.tracking.quotations import Quotation

_TAG = re.compile(TAG.pattern.encode())


def is_quoted(move: Move, place: Place, quotation: Quotation, output: bytearray, code: CodeState) -> bool:
    if code.fenced:
        return True
    if move.check is Check.ANSWER_CLOSER and move.to == "header":
        # A stray mark must not hide the end of a message, so the quotation has to be about markup.
        about_markup = quotation.start == len(output) or bool(_TAG.search(output, quotation.start))
        return bool(quotation.mark) and about_markup
    if place in (Place.QUOTED, Place.OPEN_QUOTE) or quotation.call:
        return True
    # Nor may one on an earlier line hide a thought, a made-up result or a wrapper's end.
    lesser = move.check in (Check.OPENER, Check.ANSWER_CLOSER) and move.to != "header"
    return bool(quotation.mark) and not (lesser and not quotation.call_end)


def body_offset(move: Move, marker: bytes, ahead: Lookahead, starts: CallStarts) -> int | None:
    """How far from a quoted marker's start the body of a call starts, if one does. `ahead` starts with it."""
    if move.check in (Check.INNER_TAG, Check.NO_OPENER, Check.BARE_CALL):
        return 0 if starts.call_follows(ahead) else None
    ahead.take(marker)
    if move.check is Check.MISSPELT_OPENER:
        return None
    # Any other marker may be the end of a message's header.
    follows = starts.body_follows(ahead) if move.check in CALL_STARTS else ahead.peek() == b"{"
    return len(marker) if follows else None
