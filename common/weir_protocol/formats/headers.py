"""Reads ahead where a message's header or the answer's end may stand."""

from weir_protocol.formats.chat_format import ChatFormat
from weir_protocol.formats.lookahead import Lookahead
from weir_protocol.formats.markers import is_distinct


class Headers:
    def __init__(self, form: ChatFormat) -> None:
        self._form = form

    def length(self, ahead: Lookahead) -> int:
        """Of the part of a header, such as a tool's name, before the next marker. 0 if this is no header."""
        form = self._form
        assert form.channels
        ends = [form.channels.header_end, form.think_open, form.answer_open]
        # Prose that the model began with no header may hold an opener such as `to=` by chance.
        ends += filter(is_distinct, form.calls.openers) if ahead.peek().isalnum() else form.calls.openers
        found = ahead.first(b"\n", *(end.encode() for end in ends if end))
        if found in (b"", b"\n"):
            return 0
        ahead.skip_past(found)
        return ahead.position - len(found)

    def turn_goes_on(self, ahead: Lookahead) -> bool:
        """Whether another message, a call or the turn's ending starts after the answer's closer."""
        form = self._form
        markers = [form.channels.start.strip()] if form.channels else form.calls.openers
        return bool(ahead.take(*(marker.encode() for marker in (*markers, form.ending))))
