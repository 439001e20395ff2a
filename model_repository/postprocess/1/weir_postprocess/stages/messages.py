"""A turn may have several messages of one channel, such as a preamble and an answer. One field holds them."""

from weir_formats.spans import Kind
from weir_postprocess.stage import CONTENT, REASONING, Stage, StageContext

_BETWEEN_MESSAGES = frozenset({Kind.LAYOUT, Kind.THINK_OPEN, Kind.THINK_CLOSE})


class SeparateMessages(Stage):
    """Puts a newline between two messages, unless white space keeps them apart already."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        # The channels whose text so far ends in something other than white space.
        self._touching: set[Kind] = set()
        # Those of them whose message has ended.
        self._ended: set[Kind] = set()

    def wanted(self) -> bool:
        form = self.context.parser_config.chat_format
        return bool(form.channels or form.answer[0])

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return kind not in self._ended and self.next.passes(kind, text, code)

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is CONTENT or kind is REASONING:
            if kind in self._ended and not text[0].isspace():
                self.next.push(kind, "\n")
            self._ended.discard(kind)
            (self._touching.discard if text[-1].isspace() else self._touching.add)(kind)
        elif kind in _BETWEEN_MESSAGES:
            self._ended |= self._touching
        self.next.push(kind, text, code)
