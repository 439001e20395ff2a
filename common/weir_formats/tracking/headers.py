"""Reads ahead where a message's header or the answer's end may stand."""

import re

from weir_formats.arguments.syntax import NAME_BYTES
from weir_formats.chat_format import ChatFormat
from weir_formats.declared import DeclaredTools
from weir_formats.markers import TAG
from weir_formats.tracking.lookahead import Lookahead

_CHANNEL = re.compile(rf"\s*((?:{TAG.pattern})[a-z]+)")
_RECIPIENT = re.compile(r"(.*\W)\w+\.")
# A message to one of these is no call.
_PEOPLE = (b"user", b"assistant", b"all")
# A header has no more words than this between two tags, such as a tool's name and a type of content.
_MOST_WORDS = 2
_SPACES = re.compile(rb"[ \t]*")
_WORD = re.compile(rb"[^\s<]*")
_REST_OF_TAG = re.compile(rb"[^\s<>]*")


def channel_in(header: str, form: ChatFormat) -> list[str]:
    """The ways to spell the start of this header that say which channel it opens, though it may go on."""
    assert form.channels
    if found := _CHANNEL.match(header):
        return [found[1]]
    # With no tag before it, the word may be the start of a tool's name.
    start = header.strip().removesuffix(form.channels.header_end)
    return [f"{start}{space}" for space in " \n" if start != header.strip()]


def bare_recipients(form: ChatFormat) -> list[str]:
    """Each opener that ends in the tools' namespace, without it: `to=` for `to=functions.`."""
    found = map(_RECIPIENT.fullmatch, form.calls.openers[:1] * form.calls.in_header)
    return [match[1] for match in found if match]


class Headers:
    def __init__(self, form: ChatFormat, declared: DeclaredTools) -> None:
        self._form, self._declared = form, declared
        if channels := form.channels:
            ends = [
                channels.header_end,
                form.think_open,
                form.answer_open,
                *channel_in(form.think_open, form),
            ]
            self._ends = [end.encode() for end in (*ends, *form.calls.openers)]
            self._recipients = [opener.encode() for opener in bare_recipients(form)]
            self._message_end = channels.end.encode()

    def length(self, ahead: Lookahead) -> int:
        """Of the part of a header, such as a tool's name, before the next marker. 0 if this is no header."""
        words = 0
        while words <= _MOST_WORDS:
            ahead.run(_SPACES)
            length = ahead.position
            if ahead.take(*self._ends):
                return length
            # Prose that the model began with no header may hold these by chance.
            if ahead.take(*self._recipients):
                return length if ahead.run(NAME_BYTES) in self._declared or self.length(ahead) else 0
            if ahead.take(self._message_end):
                break
            if ahead.take(b"<"):
                words = 0
                ahead.run(_REST_OF_TAG)
                ahead.take(b">")
            elif ahead.run(_WORD):
                words += 1
            else:
                break
        return 0

    def is_call(self, ahead: Lookahead) -> bool:
        """Whether the recipient that comes next is a tool, be it one that the request does not have."""
        name = ahead.run(NAME_BYTES)
        return name in self._declared or (bool(name) and name not in _PEOPLE and bool(self.length(ahead)))

    def turn_goes_on(self, ahead: Lookahead) -> bool:
        """Whether another message, a call or the turn's ending starts after the answer's closer."""
        form = self._form
        markers = [form.channels.start.strip()] if form.channels else form.calls.openers
        return bool(ahead.take(*(marker.encode() for marker in (*markers, form.ending))))
