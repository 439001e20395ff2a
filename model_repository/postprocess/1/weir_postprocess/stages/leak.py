"""A model that starts a call while it thinks has lost its way."""

from weir_postprocess.stage import CONTENT, REASONING, Stage, StageContext
from weir_postprocess.stages.decode import Decode
from weir_protocol.formats.spans import Kind, Span
from weir_protocol.formats.tracker import Tracker
from weir_protocol.frames import ParserConfig

_THOUGHT = frozenset({REASONING, Kind.LEAK, Kind.MARKUP})
# All that may stand around calls, and between their parts.
_PADDING = {CONTENT: b" \t\r\n", Kind.FILLER: b' \t\r\n[],"', Kind.ORPHAN: b""}


class LeakInThinking(Stage):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._limit = context.settings.think_leak_openers
        self._openers = 0
        # With no limit, thinking waits from an opener on, while it may be the calls that end the turn.
        self._held: list[tuple[Kind, str, bool]] = []
        self._as_answer = Tracker(ParserConfig(context.parser_config.dialect))
        self._spans: list[Span] = []

    def wanted(self) -> bool:
        dialect = self.context.parser_config.syntax
        return bool(self.context.options.callable_tools) and not dialect.call_closes_thinking

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is Kind.LEAK:
            self._openers += 1
            if self._openers == self._limit:
                raise self.cut("in_think_tool_leak")
        if self._held or (kind is Kind.LEAK and not self._limit):
            self._held.append((kind, text, code))
            if self._is_more_than_calls(kind, text):
                self._release()
        else:
            self.next.push(kind, text, code)

    def close(self, natural: bool) -> None:
        kinds = [span.kind for span in self._spans]
        if natural and 0 < kinds.count(Kind.CALL_START) == kinds.count(Kind.CALL_END):
            decode = Decode(self.next)
            for span in self._spans:
                decode.push(span.kind, span.data, span.code)
        else:
            self._release()
        self.next.close(natural)

    def _is_more_than_calls(self, kind: Kind, text: str) -> bool:
        if kind not in _THOUGHT:
            return kind is not Kind.THINK_CLOSE and not (kind is CONTENT and text.isspace())
        spans = self._as_answer.feed(text.encode())
        self._spans += spans
        return any(span.data.strip(_PADDING[span.kind]) for span in spans if span.kind in _PADDING)

    def _release(self) -> None:
        held, self._held, self._spans = self._held, [], []
        self._as_answer = Tracker(ParserConfig(self.context.parser_config.dialect))
        for part in held:
            self.next.push(*part)
