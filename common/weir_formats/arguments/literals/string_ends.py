"""Decides which quote ends a string, where a template does not escape those inside it."""

import re
from collections.abc import Callable, Sequence

from weir_formats.arguments.literals.syntax import Literals
from weir_formats.tracking.lookahead import Lookahead

KEY = r"""[^\s=:,(){}\[\]'"<>]"""
_KEY = re.compile(f"{KEY}*".encode())


class StringEnds:
    def __init__(
        self, syntax: Literals, closers: Sequence[str], call_follows: Callable[[Lookahead], bool]
    ) -> None:
        self._assign, self._bracket = syntax.assign.encode(), syntax.brackets[1].encode()
        self._closers = [closer.encode() for closer in (syntax.call_close, *closers) if closer]
        self._call_follows = call_follows

    def quote_ends(self, ahead: Lookahead, is_next_key: Callable[[bytes], bool], escaped: bool) -> bool:
        """It does only before the next key or the call's end. `ahead` starts after it.

        One that is `escaped` may too, since the string may be a path that ends in a backslash.
        """
        comma = ahead.take(b",")
        ahead.run()
        if ahead.take(self._bracket):
            return self._calls_go_on_or_end(ahead, escaped)
        key = ahead.run(_KEY) if comma else b""
        ahead.run()
        if not ahead.peek():
            return True
        return bool(key and ahead.take(self._assign)) and is_next_key(key)

    def _calls_go_on_or_end(self, ahead: Lookahead, escaped: bool) -> bool:
        ahead.run()
        if ahead.take(b","):
            ahead.run()
        if ahead.take(b"]"):
            # With no closer, prose may follow the list. Code would go on at once.
            if not (self._closers or escaped) and (ahead.peek().isspace() or ahead.peek().isalpha()):
                return True
            ahead.run()
        return not ahead.peek() or bool(ahead.take(*self._closers)) or self._call_follows(ahead)
