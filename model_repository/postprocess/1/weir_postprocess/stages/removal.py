"""Removes role words from a stream of text, holding only what may still become one."""

import re

from weir_formats.spans import Kind
from weir_postprocess.stage import PHASE_MARKERS, Stage, StageContext

ROLES = ("user", "assistant", "tool")


def prefixes(word: str) -> str:
    """A pattern for any start of `word`, the empty one too."""
    return f"(?:{word[0]}{prefixes(word[1:])})?" if word else ""


# Bounded, so that what is held stays short and rereading it costs nothing.
_PAD = r"[ \t\r]{0,8}"
_ROLE = f"(?:{'|'.join(ROLES)})"
ROLE_LINE = rf"(?<=\n){_PAD}{_ROLE}{_PAD}\n"
ROLE_LINE_SO_FAR = rf"(?<=\n){_PAD}(?:{_ROLE}{_PAD}|{'|'.join(map(prefixes, ROLES))})\Z"


class Removal(Stage):
    """Takes what `pattern` matches out of the text of `channel`, outside code.

    The pattern's group `open` matches instead at an end of the text that more could complete.
    """

    channel: Kind
    pattern: re.Pattern[str]

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._held = ""
        # The character before the held text, for the pattern to look back at.
        self._before = "." if context.options.continue_final_message else "\n"

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is not self.channel:
            if kind in PHASE_MARKERS:
                self.settle("\n")
                self._before = "\n"
            self.next.push(kind, text, code)
        elif code:
            self.settle(" ")
            self._before = text[-1]
            self.send(text, code)
        else:
            self._scan(text)

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        if kind is self.channel:
            match = self.pattern.search(self._before + self._held + text, 1)
            if (code and self._held) or (match and match.lastgroup != "open"):
                return False
            text = self._held + text
        return self.next.passes(kind, text, code)

    def close(self, natural: bool) -> None:
        # A word that was cut off may have been the start of any other.
        self.settle("\n" if natural else "x")
        self.next.close(natural)

    def send(self, text: str, code: bool = False) -> None:
        self.next.push(self.channel, text, code)

    def removed(self) -> None:
        """Text was taken out at this point."""
        self.context.report("text_hidden", "role_word")

    def settle(self, follower: str) -> None:
        """Decides on the held text as if `follower` came next."""
        held, self._held = self._held, ""
        if not held:
            return
        match = self.pattern.search(self._before + held + follower, 1)
        size = match.start() - 1 if match and match.lastgroup != "open" else len(held)
        self._before = held[-1]
        if size:
            self.send(held[:size])
        if size < len(held):
            self.removed()

    def _scan(self, more: str) -> None:
        text = self._before + self._held + more
        start, end = 1, len(text)
        while match := self.pattern.search(text, start):
            if match.lastgroup == "open":
                end = match.start()
                break
            if match.start() > start:
                self.send(text[start : match.start()])
            self.removed()
            start = match.end()
        self._before, self._held = text[end - 1], text[end:]
        if end > start:
            self.send(text[start:end])
