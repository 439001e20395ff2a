"""Where Markdown code starts and ends, decided without looking ahead."""

import re
from enum import Enum, auto
from typing import NamedTuple

_LEXEME = re.compile(rb"`+|~+|\n|[^`~\n]+")
_LANGUAGE = re.compile(rb"[\w+#\r-]+")
_TICK, _TILDE, _NEWLINE = b"`~\n"
# What may stand before a fence that opens (in a list or a quote), and before one that closes.
_OPENING_MARGIN = b" \t>-*+.)0123456789"
_CLOSING_MARGIN = b" \t>"
_MID_LINE = -1


class _Form(Enum):
    INLINE = auto()
    # Three ticks in mid-line. Models open fences so, if at most a language's name follows on the line.
    UNNAMED = auto()
    NAMED = auto()
    # A fence's first line, on which it may still turn out to be inline code.
    HEAD = auto()
    BODY = auto()


class _Run(NamedTuple):
    """Backticks or tildes in a row."""

    char: int
    width: int
    column: int


class CodeState(NamedTuple):
    """The state after some text. It never changes, so saving it costs nothing."""

    form: _Form | None = None
    opener: _Run = _Run(0, 0, 0)
    # The run at the end of the text, which may still grow.
    run: _Run | None = None
    # The width of the line so far, while it is all margin.
    column: int = 0

    @property
    def inside(self) -> bool:
        return (self.settled() if self.run else self).form is not None

    @property
    def fenced(self) -> bool:
        return self.settled().form in (_Form.HEAD, _Form.BODY)

    @property
    def inline_ticks(self) -> int:
        """How many backticks would close the inline code that is open, or 0."""
        state = self.settled()
        return state.opener.width if state.form in (_Form.INLINE, _Form.UNNAMED, _Form.NAMED) else 0

    @property
    def steady(self) -> bool:
        """Only a backtick, a tilde or a newline can change anything."""
        return self.column == _MID_LINE and not self.run and self.form not in (_Form.UNNAMED, _Form.NAMED)

    def read(self, text: bytes) -> tuple["CodeState", list[tuple[bytes, bool]]]:
        """The state after `text`, and its parts, each with whether it is code."""
        state = self
        parts = []
        for lexeme in _LEXEME.findall(text):
            first = lexeme[0]
            if state.run and state.run.char != first:
                state = state.settled(before_word=lexeme[:1].isalnum())
            if first in (_TICK, _TILDE):
                run = state.run or _Run(first, 0, state.column)
                run = _Run(first, run.width + len(lexeme), run.column)
                state = CodeState(state.form, state.opener, run, _MID_LINE)
            elif first == _NEWLINE:
                stays = state.form not in (None, _Form.INLINE)
                state = CodeState(_Form.BODY, state.opener) if stays else LINE_START
            else:
                state = state._after_words(lexeme)
            parts.append((lexeme, state.form is not None or first == _TICK))
        return state, parts

    def settled(self, before_word: bool = False) -> "CodeState":
        """The state once the run at the end has stopped growing."""
        run, opener, form = self.run, self.opener, self.form
        if run is None:
            return self
        if form is None:
            form, opener = _opened_by(run), run
        elif form is _Form.BODY:
            # A fence that names a language, or is indented deeper, is quoted inside this one.
            at_margin = 0 <= run.column <= max(opener.column, 0) + 3
            if run.char == opener.char and run.width >= opener.width and at_margin and not before_word:
                form = None
        elif run.char == opener.char == _TICK and run.width == opener.width:
            form = None
        return CodeState(form, opener, None, _MID_LINE)

    def _after_words(self, text: bytes) -> "CodeState":
        if self.steady:
            return self
        form = self.form
        if form in (_Form.UNNAMED, _Form.NAMED):
            form = _Form.NAMED if _LANGUAGE.fullmatch(text) else _Form.INLINE
        margin = _CLOSING_MARGIN if form else _OPENING_MARGIN
        in_margin = self.column != _MID_LINE and not text.strip(margin)
        return CodeState(form, self.opener, None, self.column + len(text) if in_margin else _MID_LINE)


def _opened_by(run: _Run) -> _Form | None:
    if run.width >= 3 and run.column != _MID_LINE:
        return _Form.HEAD
    if run.char == _TILDE:
        return None
    return _Form.UNNAMED if run.width >= 3 else _Form.INLINE


LINE_START = CodeState()
