"""Reasoning loses what the model echoed from its template, and all markup."""

import re

from weir_formats.spans import Kind
from weir_postprocess.stage import CONTENT, REASONING, VALUE, Stage, StageContext
from weir_postprocess.stages.removal import ROLE_LINE, ROLE_LINE_SO_FAR, ROLES, Removal, prefixes

_DOUBLED = rf"(?<!\w)(?:{'|'.join(f'(?:{role}){{2,16}}' for role in ROLES)})(?=[\WA-Z])"
_DOUBLED_SO_FAR = rf"(?<!\w)(?:{'|'.join(f'(?:{role}){{0,15}}{prefixes(role)}' for role in ROLES)})\Z"
# The lookahead spares most places the rest of the pattern.
_ECHOES = re.compile(
    rf"(?=[uat \t\r])(?:{ROLE_LINE}|{_DOUBLED}|(?P<open>{ROLE_LINE_SO_FAR}|{_DOUBLED_SO_FAR}))"
)
_NOTHING = re.compile("(?!)")
_MARKUP = frozenset({Kind.LEAK, Kind.MARKUP})


class HideReasoning(Stage):
    """With thinking off, a model that thinks anyway is not shown. Nor is one whose client asks so."""

    _hiding = False

    def wanted(self) -> bool:
        return not (self.context.parser_config.thinking and self.context.options.include_reasoning)

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return kind is not REASONING and self.next.passes(kind, text, code)

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is not REASONING:
            self._hiding = self._hiding and kind is not Kind.THINK_CLOSE
            self.next.push(kind, text, code)
        elif not (self._hiding or text.isspace()) and self.context.options.include_reasoning:
            self._hiding = True
            self.context.report("text_hidden", "reasoning")


class CleanReasoning(Removal):
    channel = REASONING

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.pattern = _ECHOES if context.settings.clean_reasoning else _NOTHING
        self._thinking = context.parser_config.starts_in_thinking
        self._last_sent = " "
        self._gap = False
        self._in_markup = False

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is CONTENT or kind is VALUE:
            self.next.push(kind, text, code)
            return
        if kind is REASONING and not code:
            self._in_markup = False
            self._scan(text)
            return
        if self._thinking and kind in _MARKUP:
            self.settle(" ")
            if not self._in_markup:
                self.context.report("text_hidden", "markup")
            self._gap = self._in_markup = True
            return
        self._in_markup = False
        if kind is Kind.THINK_OPEN or kind is Kind.THINK_CLOSE:
            self._thinking = kind is Kind.THINK_OPEN
            # Two thoughts are joined in one field.
            self._gap = self._gap or self._thinking
        Removal.push(self, kind, text, code)

    def send(self, text: str, code: bool = False) -> None:
        if self._gap:
            self._gap = False
            if text[0].isalnum() and not self._last_sent.isspace():
                self.next.push(REASONING, " ")
        self._last_sent = text[-1]
        self.next.push(REASONING, text, code)

    def removed(self) -> None:
        super().removed()
        self._gap = True
