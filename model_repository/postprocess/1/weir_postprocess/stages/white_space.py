"""White space beside a marker frames the marker, and is no part of the text.

Where a marker stands between two texts of one channel, one side's white space keeps them apart.
"""

from weir_formats.spans import Kind
from weir_postprocess.stage import CONTENT, PHASE_MARKERS, REASONING, Stage, StageContext

_SPACE = " \t\r\n"
_HIDDEN = frozenset({Kind.MARKUP, Kind.STRAY_THINK_CLOSE})


class SpaceAfterMarker(Stage):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        continuing = context.options.continue_final_message
        opened = context.parser_config.starts_in_thinking
        # Each channel's last character, or none yet.
        self._last = {REASONING: "", CONTENT: ""}
        self._after_marker = opened and not continuing
        # A turn's first white space waits too, since `<think>` may follow it.
        self._waiting = not continuing
        self._held: list[str] = []

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is CONTENT or kind is REASONING:
            if self._waiting:
                words = text.lstrip(_SPACE)
                self._held.append(text[: len(text) - len(words)])
                if not words:
                    return
                if space := self._release(kind):
                    self.next.push(kind, space)
                text = words
            self._last[kind] = text[-1]
        elif kind in PHASE_MARKERS or (self._waiting and kind in _HIDDEN):
            self._held.clear()
            self._waiting = self._after_marker = True
        self.next.push(kind, text, code)

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return not self._waiting and self.next.passes(kind, text, code)

    def close(self, natural: bool) -> None:
        if self._held and not self._after_marker:
            self.next.push(CONTENT, "".join(self._held))
        self.next.close(natural)

    def _release(self, channel: Kind) -> str:
        space = "".join(self._held)
        self._held.clear()
        self._waiting = False
        if not self._after_marker or self._last[channel].strip(_SPACE):
            return space
        # The first line keeps its indentation.
        return space.rpartition("\n")[2] if "\n" in space else ""


class SpaceBeforeMarker(Stage):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._held: dict[Kind, list[str]] = {REASONING: [], CONTENT: []}
        # The channel of the last text, unless a marker has come since.
        self._open: Kind | None = None

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is CONTENT or kind is REASONING:
            self._open = kind
            held = self._held[kind]
            # No marker can follow code in the answer.
            words = text if code and kind is CONTENT else text.rstrip(_SPACE)
            if words:
                self.next.push(kind, "".join(held) + words if held else words, code)
                held.clear()
            if len(words) < len(text):
                held.append(text[len(words) :])
            return
        if kind in PHASE_MARKERS or kind is Kind.TOOL_RESPONSE:
            self._open = None
        self.next.push(kind, text, code)

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return self.next.passes(kind, text, code)

    def close(self, natural: bool) -> None:
        if self._open and (held := self._held[self._open]):
            self.next.push(self._open, "".join(held))
        self.next.close(natural)
