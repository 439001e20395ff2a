"""Recognizes the start of a call's body, with or without the opener before it."""

from weir_formats.arguments.syntax import NAME_BYTES
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.chat_format import Calls
from weir_formats.declared import DeclaredTools
from weir_formats.tracking.lookahead import Lookahead


class CallStarts:
    def __init__(self, calls: Calls, tools: DeclaredTools) -> None:
        self._tools = tools
        self._syntax, self._listed = calls.syntax, calls.listed
        self._closers = [closer.encode() for closer in calls.closers]

    def body_follows(self, ahead: Lookahead) -> bool:
        """Whether a call, to any tool, starts after an opener."""
        ahead.run()
        start = self._past_bracket(ahead)
        if self._syntax.any_call_follows(ahead):
            return True
        if not (isinstance(self._syntax, Tags) and self._syntax.unmarked):
            return False
        # A bare name with no arguments looks like any word.
        ahead.position = start
        name = ahead.run(NAME_BYTES)
        ahead.run()
        if name in self._tools and ahead.take(*self._closers):
            return True
        # No grammar can check a call that only the end of the turn makes real.
        return name in self._tools.callable and ahead.at_eos()

    def call_follows(self, ahead: Lookahead, sure: bool = False) -> bool:
        """Whether a call that the request allows may start right here, or with `sure` does beyond doubt."""
        self._past_bracket(ahead)
        return self._syntax.call_follows(ahead, self._tools.callable, self._closers, sure)

    def _past_bracket(self, ahead: Lookahead) -> int:
        if self._listed and ahead.take(b"["):
            ahead.run()
        return ahead.position
