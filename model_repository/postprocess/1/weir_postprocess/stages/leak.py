"""A model that starts a call while it thinks has lost its way."""

from weir_postprocess.stage import CONTENT, REASONING, Context, Stage
from weir_postprocess.stages.decode import Decode
from weir_protocol.dialects import DIALECTS
from weir_protocol.frames import Framing
from weir_protocol.markup.spans import Kind, Span
from weir_protocol.markup.tracker import Tracker

_THOUGHT = frozenset({REASONING, Kind.LEAK, Kind.MARKUP})


class LeakInThinking(Stage):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._limit = context.settings.think_leak_openers
        self._openers = 0
        # With no limit: the thinking from its first opener on, while no answer has followed it.
        self._leaked: list[str] = []

    def wanted(self) -> bool:
        dialect = DIALECTS[self.context.framing.dialect]
        return bool(self.context.options.callable_tools) and not dialect.call_closes_thinking

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is Kind.LEAK:
            self._openers += 1
            if self._openers == self._limit:
                raise self.cut("in_think_tool_leak")
            if not self._limit:
                self._leaked.append(text)
        elif self._leaked:
            if kind in _THOUGHT:
                self._leaked.append(text)
            elif kind is not Kind.THINK_CLOSE and not (kind is CONTENT and text.isspace()):
                self._leaked.clear()
        self.next.push(kind, text, code)

    def close(self, natural: bool) -> None:
        if natural and self._leaked:
            tracker = Tracker(Framing(self.context.framing.dialect))
            decode = Decode(self.next)
            for span in _final_calls(tracker.feed("".join(self._leaked).encode())):
                decode.push(span.kind, span.data, span.code)
        self.next.close(natural)


def _final_calls(spans: list[Span]) -> list[Span]:
    """The blocks of whole calls that nothing but white space follows."""
    final: list[Span] = []
    in_block = whole = False
    for span in spans:
        if span.kind is Kind.BLOCK_OPEN:
            if not whole:
                final.clear()
            in_block, whole = True, False
        elif span.kind in (Kind.CALL_START, Kind.CALL_END):
            whole = span.kind is Kind.CALL_END
        if in_block:
            final.append(span)
            in_block = span.kind is not Kind.BLOCK_CLOSE
        elif span.data.strip():
            whole = False
    return final if whole else []
