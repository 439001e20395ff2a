"""Markup that is no part of a call that the client can run is hidden."""

import re
from collections import Counter

from weir_formats.markers import any_of
from weir_formats.spans import Kind
from weir_postprocess.stage import CONTENT, Stage, StageContext

_MARKUP = Kind.MARKUP
_STRAY = frozenset({Kind.ORPHAN, Kind.MARKUP})
_CALL = frozenset({Kind.CALL_ID, Kind.CALL_START, Kind.VALUE, Kind.CALL_END, Kind.KEY_START, Kind.FILLER})
# These go on as they are, since they bear on white space, and the last stage leaves them out.
_DROPPED = frozenset({Kind.STRAY_THINK_CLOSE, Kind.TOOL_RESPONSE})
_XML_CLOSER = re.compile(r"</([a-z]+)>")


class Sanitize(Stage):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._hidden = _STRAY if context.options.callable_tools else _STRAY | _CALL
        # The number of the token at which the hiding began, or 0.
        self._since = 0
        self._dropping = False
        self._closers_due = Counter[str]()
        # Ordinary XML that shares its closer with a call's tag. The tracker hands such a start over whole.
        pairs = context.parser_config.chat_format.calls.syntax.inner_pairs
        names = [found[1] for _, closer in pairs if (found := _XML_CLOSER.fullmatch(closer))]
        self._element = re.compile(f"<({any_of(names)})[ >]")

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return "<" not in text and self.next.passes(kind, text, code)

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is CONTENT:
            if "<" in text and not code:
                self._closers_due.update(f"</{name}>" for name in self._element.findall(text))
        elif kind is _MARKUP and self._closers_due[text]:
            self._closers_due[text] -= 1
            kind = CONTENT
        elif kind in _DROPPED and not self._dropping:
            self.context.report("text_hidden", "markup")
        self._dropping = kind in _DROPPED
        if kind not in self._hidden:
            self._since = 0
            self.next.push(kind, text, code)
            return
        context = self.context
        if not self._since:
            self._since = context.tokens
            context.report("text_hidden", "call" if kind in _CALL else "markup")
        if context.tokens - self._since >= context.settings.suppress_streak and context.guards.always(
            "suppress_streak"
        ):
            raise self.cut("suppress_streak")
        self.next.push(Kind.MARKUP, text)
