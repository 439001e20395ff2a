"""Decides where a raw value ends, when its closer is missing, misspelt or part of the value."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.chat_format import Calls
from weir_formats.declared import DeclaredTools
from weir_formats.tracking.call_starts import CallStarts
from weir_formats.tracking.lookahead import Lookahead

# The most bytes after a tag in a value that may decide it.
LOOKAHEAD = 1024

_KEY = re.compile(rb"""[^"'<>\n]*""")
_TAG_NAME = re.compile(rb"[^<>\n]{0,64}")
_SEPARATORS = re.compile(rb"[ \t\r\n,]*")
# After a space or an opening quote, a tag is more likely written about than used.
_MENTIONING = re.compile(rb"""(?:[ \t`]|[\s(\[=>]["'])\Z""")
_MISSPELLING = 0.6


class OpenCall(NamedTuple):
    """The call under way. It never changes, so saving it costs nothing."""

    name: bytes = b""
    # Only those that the tool declares, so their number is bounded.
    keys: frozenset[bytes] = frozenset()
    key: bytes = b""
    # The offset in the output of the name, key or value that is being read.
    start: int = 0
    # The tags in the value's own text that wait for a closer, and whether it spells out a call.
    nested: int = 0
    quotes_call: bool = False
    # The quotes in a literal's string, and how far into the output they have been counted.
    quotes: int = 0
    counted: int = 0


def _mentioned(output: bytearray) -> bool:
    return bool(_MENTIONING.search(output[-2:]))


class ValueEnds:
    """Each method is asked about a tag in a value, with the output before it and the bytes after it."""

    def __init__(self, calls: Calls, tags: Tags, tools: DeclaredTools, starts: CallStarts) -> None:
        self._tools, self._starts, self._framed = tools, starts, tags.framed
        self._openers = [opener.encode() for opener in calls.openers]
        self._closers = [closer.encode() for closer in calls.closers]
        self._key_open = tags.key_start.encode()
        self._name_open = tags.name_start.encode()
        self._value_close = tags.value_close.encode()
        self._call_close = tags.call_close.encode()

    def closer_ends(self, call: OpenCall, output: bytearray, ahead: Lookahead) -> bool:
        """The value's own closer."""
        doubt = bool(call.nested) or self._off_its_line(call, output) or _mentioned(output)
        ahead.run(_SEPARATORS)
        if ahead.take(self._key_open):
            return not call.nested or self._is_new(call, self._key(ahead))
        if ahead.take(self._call_close, self._name_open, *self._closers, *self._openers):
            return not (call.nested and call.quotes_call) or self._no_closer_until_eos(ahead)
        if not ahead.peek() or (not call.nested and ahead.take(self._value_close)):
            return ahead.position < LOOKAHEAD
        # Text follows. It is part of the value if the value closes again.
        following = ahead.first(self._value_close, self._key_open)
        if following == self._value_close:
            return False
        if following:
            return not doubt
        # With no closer for the call, prose is how a call ends.
        return ahead.reaches_eos or not (doubt or self._call_close)

    def next_key_ends(self, call: OpenCall, output: bytearray, ahead: Lookahead) -> bool:
        """A tag that may start the next argument. `ahead` starts with it."""
        if call.nested or call.quotes_call or _mentioned(output):
            return False
        if self._off_its_line(call, output) or not ahead.take(self._key_open):
            return False
        if not self._is_new(call, key := self._key(ahead)):
            return False
        # If text or the same argument follows that argument's closer, the tag is part of this value.
        if not ahead.skip_past(self._value_close):
            return True
        ahead.run(_SEPARATORS)
        if ahead.take(self._key_open):
            return self._key(ahead) != key
        return bool(ahead.take(self._call_close, *self._closers)) or not ahead.peek()

    def call_end_ends(self, call: OpenCall, output: bytearray, ahead: Lookahead) -> bool:
        """The closer of the call or of its block. `ahead` starts with it."""
        return not call.quotes_call and self._call_ends(ahead, mentioned=_mentioned(output))

    def misspelt_closer(self, call: OpenCall, output: bytearray, ahead: Lookahead) -> int:
        """The length of a closing tag that stands in for the value's, or 0. `ahead` starts with its `</`."""
        name = self.wait_for_tag(ahead)
        ahead.take(b">")
        length, own = ahead.position, self._value_close[2:-1]
        if call.nested or call.quotes_call:
            return 0
        if name != call.key and SequenceMatcher(None, name.lower(), own.lower()).ratio() < _MISSPELLING:
            return 0
        ahead.run()
        ends = (
            self._is_new(call, self._key(ahead))
            if ahead.take(self._key_open)
            else self._call_ends(ahead, False)
        )
        # In `<text>Hi</text>`, it closes an element of the value.
        return length if ends and output.find(b"<" + name, call.start) < 0 else 0

    def example_starts(self, ahead: Lookahead) -> bool:
        """Whether the value spells out a call from here. `ahead` starts with an opener or a name's tag."""
        if not self._name_open:
            return bool(ahead.take(*self._openers)) and self._starts.body_follows(ahead)
        if not (ahead.take(self._name_open) and ahead.run(_TAG_NAME) and ahead.take(b">")):
            return False
        ahead.run()
        return bool(ahead.take(self._key_open, self._call_close))

    def wait_for_tag(self, ahead: Lookahead) -> bytes:
        """The name after a `</`. Until it is whole, it may still become one of the format's closers."""
        ahead.take(b"</")
        return ahead.run(_TAG_NAME)

    def _off_its_line(self, call: OpenCall, output: bytearray) -> bool:
        """Whether a tag here would be in mid-line, in a call whose tags have lines of their own."""
        return self._framed and output[call.start : call.start + 1] == b"\n" and output[-1:] != b"\n"

    def _key(self, ahead: Lookahead) -> bytes:
        ahead.take(b'"', b"'")
        return ahead.run(_KEY).strip()

    def _is_new(self, call: OpenCall, key: bytes) -> bool:
        return key not in call.keys and self._tools.has_argument(call.name, key)

    def _call_ends(self, ahead: Lookahead, mentioned: bool) -> bool:
        """Whether the call's closers come next, and then another call or the end of the turn."""
        if ahead.take(self._call_close):
            ahead.run()
            if self._name_open and ahead.peek() == b"<" and not ahead.take(*self._closers):
                return self._starts.call_follows(ahead)
        elif not ahead.take(*self._closers):
            return False
        closed_at = ahead.position
        gap = ahead.run()
        if ahead.at_eos():
            return True
        if ahead.take(*self._openers):
            ahead.run()
            return not mentioned and self._starts.call_follows(ahead)
        ahead.position = closed_at
        return not mentioned and b"\n" in gap and self._no_closer_until_eos(ahead)

    def _no_closer_until_eos(self, ahead: Lookahead) -> bool:
        return not ahead.first(self._value_close) and ahead.reaches_eos
