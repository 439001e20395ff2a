"""Role words that the model echoed from its template into the answer."""

import re

from weir_formats.spans import Kind
from weir_postprocess.stage import CONTENT, PHASE_MARKERS, Stage, StageContext
from weir_postprocess.stages.removal import ROLE_LINE, ROLE_LINE_SO_FAR, Removal, prefixes

_HEADER = re.compile(r"assistant[ \t\r]{0,8}\n")
_HEADER_SO_FAR = re.compile(rf"assistant[ \t\r]{{0,8}}|{prefixes('assistant')}")


class EchoedHeader(Stage):
    """Drops `assistant` and its newline from the start of an answer that goes on after them."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._at_start = True
        self._word = ""
        # A whole header and the white space after it. If nothing follows, it was the answer.
        self._header: list[str] = []

    def wanted(self) -> bool:
        return self.context.settings.drop_echoed_header and not self.context.options.continue_final_message

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if self._at_start and kind is CONTENT:
            self._read(text, code)
            return
        if self._at_start and kind in PHASE_MARKERS:
            if self._header:
                self.context.report("text_hidden", "role_word")
            self._header.clear()
            self._at_start = not self._word and kind is not Kind.BLOCK_OPEN
            self._release()
        self.next.push(kind, text, code)

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return not (self._at_start and kind is CONTENT) and self.next.passes(kind, text, code)

    def close(self, natural: bool) -> None:
        self._release()
        self.next.close(natural)

    def _read(self, text: str, code: bool) -> None:
        if self._header:
            self._after_header(text, code)
            return
        if not self._word:
            space = text[: len(text) - len(text.lstrip())]
            if space:
                self.next.push(CONTENT, space, code)
            text = text[len(space) :]
        line = self._word + text
        if match := _HEADER.match(line):
            self._word, self._header = "", [match[0]]
            self._after_header(line[match.end() :], code)
        elif _HEADER_SO_FAR.fullmatch(line):
            self._word = line
        else:
            self._at_start = False
            self._release()
            self.next.push(CONTENT, text, code)

    def _after_header(self, text: str, code: bool) -> None:
        if not text.strip():
            self._header.append(text)
            return
        self._at_start = False
        header, self._header = self._header, []
        self.context.report("text_hidden", "role_word")
        self.next.push(Kind.MARKUP, header[0])
        if space := "".join(header[1:]):
            self.next.push(CONTENT, space)
        self.next.push(CONTENT, text, code)

    def _release(self) -> None:
        text = self._word + "".join(self._header)
        self._word, self._header = "", []
        if text:
            self.next.push(CONTENT, text)


class RoleLines(Removal):
    channel = CONTENT
    pattern = re.compile(f"{ROLE_LINE}|(?P<open>{ROLE_LINE_SO_FAR})")

    def wanted(self) -> bool:
        return self.context.settings.drop_role_lines
