"""A turn that would end in thinking, with nothing for the client, gets one chance to answer."""

from weir_decoder.rules.output import end_of
from weir_decoder.rules.rule import Rule, RuleSetup
from weir_decoder.rules.thinking import ThinkBudget
from weir_protocol.formats.recovery import CallProbe
from weir_protocol.formats.spans import Kind
from weir_protocol.frames import ParserConfig

# Of the places in thinking where a call may start, this many of the last are tried.
_CANDIDATES = 8


class AnswerAfterThinking(Rule):
    """Replaces that EOS with `</think>`, and suppresses EOS until the answer or a call has begun."""

    def __init__(self, setup: RuleSetup, parser_config: ParserConfig, thinking: ThinkBudget) -> None:
        super().__init__(setup)
        self._parser_config = parser_config
        self._thinking = thinking
        tags = parser_config.syntax.tags
        self._argument_tags = (tags.key_open.encode(), tags.value_open.encode()) if tags else ()
        # The client has an answer or a call already, or the one chance is spent.
        self._done = False
        self._owed = False
        self._answer_start = 0
        self._call_starts: tuple[int, ...] = ()

    def awake(self) -> bool:
        return self._owed

    def suppresses_eos(self) -> bool:
        return self._owed

    def see(self) -> None:
        for span in self.output.spans:
            if span.kind is Kind.LEAK and span.data not in self._argument_tags:
                self._call_starts = (*self._call_starts[1 - _CANDIDATES :], span.start)
            elif span.kind is Kind.THINK_CLOSE:
                self._answer_start, self._call_starts = end_of(span), ()
            elif span.kind is Kind.THINK_OPEN:
                before = bytes(self.output.text[self._answer_start : span.start]).strip()
                self._done, self._owed = self._done or before not in (b"", b"assistant"), False
            elif span.kind is Kind.BLOCK_OPEN or (span.kind is Kind.CONTENT and span.data.strip()):
                self._owed = False

    def refuses_eos(self) -> bool:
        if self._done or not (self.tracker.thinking and self.tracker.would_end_in_thinking()):
            return False
        if any(map(self._only_calls_from, self._call_starts)) or not self._thinking.close_now("no_answer"):
            return False
        self._done = self._owed = True
        return True

    def _only_calls_from(self, offset: int) -> bool:
        """Postprocess delivers such calls."""
        probe = CallProbe(self._parser_config, self.output.tools)
        probe.feed(bytes(self.output.text[offset:]))
        probe.finish()
        return not probe.has_prose and bool(probe.calls())
