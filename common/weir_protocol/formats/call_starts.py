"""Recognizes the start of a call's body, with or without the opener before it."""

import re

from weir_protocol.formats.declared import DeclaredTools
from weir_protocol.formats.dialects import Dialect
from weir_protocol.formats.lookahead import Lookahead

_NAME = re.compile(rb"[\w.:/@$-]*")
_QUOTES = (b'"', b"'")


class CallStarts:
    def __init__(self, dialect: Dialect, tools: DeclaredTools) -> None:
        self._tools = tools
        self._tags = tags = dialect.tags
        self._closers = [closer.encode() for _, closer in dialect.blocks]
        self._name_open = tags.name_start.encode() if tags else b""
        self._key_open = tags.key_start.encode() if tags else b""
        self._call_close = tags.call_close.encode() if tags else b""

    def body_follows(self, ahead: Lookahead) -> bool:
        """Whether a call, to any tool, starts after an opener."""
        ahead.run()
        if not self._tags:
            if ahead.take(b"```json"):
                ahead.run()
            return self._opens_object(ahead) and bool(ahead.take(*_QUOTES))
        if self._name_open:
            return bool(ahead.take(self._name_open))
        name = ahead.run(_NAME)
        ahead.run()
        if name and ahead.take(self._key_open):
            return True
        if name in self._tools and ahead.take(*self._closers):
            return True
        # No grammar can check a call that only the end of the turn makes real.
        return name in self._tools.recoverable and ahead.at_eos()

    def recoverable_call(self, ahead: Lookahead) -> bool:
        """Whether a call to a recoverable tool starts right here."""
        if not self._tags:
            return self._json_call(ahead)
        if self._name_open:
            if not ahead.take(self._name_open):
                return False
            ahead.take(*_QUOTES)
            if not self._recoverable_name(ahead):
                return False
            ahead.take(*_QUOTES)
            if not ahead.take(b">"):
                return False
        elif not self._recoverable_name(ahead):
            return False
        ahead.run()
        return bool(ahead.take(self._key_open, self._call_close, *self._closers))

    def _json_call(self, ahead: Lookahead) -> bool:
        if not self._opens_object(ahead):
            return False
        if ahead.take(b'"arguments"'):
            return True
        typed = (b":", b'"function"', b",") if ahead.take(b'"type"') else ()
        for literal in (*typed, b'"name"', b":", b'"'):
            ahead.run()
            if not ahead.take(literal):
                return False
        return self._recoverable_name(ahead) and bool(ahead.take(b'"'))

    def _opens_object(self, ahead: Lookahead) -> bool:
        if ahead.take(b"["):
            ahead.run()
        if not ahead.take(b"{"):
            return False
        ahead.run()
        return True

    def _recoverable_name(self, ahead: Lookahead) -> bool:
        """A byte at a time, so that any other word is let go at its first wrong letter."""
        name = b""
        while (following := ahead.peek()) and self._tools.starts_a_name(name + following):
            name += ahead.take(following)
        return name in self._tools.recoverable
