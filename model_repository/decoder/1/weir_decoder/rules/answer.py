"""A turn that would end with thinking and nothing for the client gets one chance to answer."""

from typing import Any

from weir_decoder.rules.rule import UNLIMITED, GoOn, Retry, Rule, RuleSetup
from weir_decoder.rules.thinking import ThinkBudget
from weir_engine.mask import Mask
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.markers import is_distinct
from weir_formats.parser_config import ParserConfig
from weir_formats.recovery import CallProbe
from weir_formats.spans import Kind, Span

# Of the places in thinking where a call may start, this many of the last are tried.
_CANDIDATES = 8


def _answers(span: Span) -> bool:
    return span.kind is Kind.BLOCK_OPEN or (span.kind is Kind.CONTENT and bool(span.data.strip()))


class AnswerAfterThinking(Rule):
    """Refuses the EOS or the made-up tool result that would end such a turn.

    It closes thinking if that is still open, and suppresses both until the answer or a call has begun.
    """

    reason = "no_answer"

    def __init__(self, setup: RuleSetup, parser_config: ParserConfig, thinking: ThinkBudget) -> None:
        super().__init__(setup)
        self._parser_config = parser_config
        self._thinking = thinking
        self._form = form = parser_config.chat_format
        tags = form.calls.syntax
        self._argument_tags = (
            (tags.key_open.encode(), tags.value_open.encode()) if isinstance(tags, Tags) else ()
        )
        self._only_answer: Mask | None = None
        # The client has an answer or a call already, or the one chance is spent.
        self._done = False
        self.owed = False
        # Thinking has closed, and only white space has followed.
        self._blank = False
        self._retrying = False
        # Offsets: where calls may start in the last thought, and where that thought ends.
        self._call_starts: tuple[int, ...] = ()
        self._thought_end: int | None = None

    def awake(self) -> bool:
        return self.owed or self._blank

    def may_mask(self) -> bool:
        return self.owed

    def suppresses_eos(self) -> bool:
        return self.owed

    def mask(self) -> Mask | None:
        return self._only_answer if self.owed else None

    def quiet_for(self) -> int:
        return 0 if self.awake() else UNLIMITED

    def see(self) -> Retry | None:
        output = self.output
        self.forced_tokens = self.forced_tokens[1:]
        for span in output.spans:
            if span.kind is Kind.LEAK and span.data not in self._argument_tags:
                self._call_starts = (*self._call_starts[1 - _CANDIDATES :], span.start)
            elif span.kind is Kind.THINK_CLOSE:
                self._blank, self._thought_end = not self._done, span.start
                if self.owed:
                    self._force_blank_line()
            elif span.kind is Kind.THINK_OPEN:
                # Before the first thought this rule sleeps, so it has not seen that text.
                if self._thought_end is None and output.has_text_before(span.start):
                    self._done = True
                self.owed = self._blank = False
                self._call_starts = ()
            elif span.kind is Kind.TOOL_RESPONSE:
                return self._retry()
            elif _answers(span):
                self._done = self._done or self._blank
                self.owed = self._blank = False
        if self._done or not self._blank or self.setup.options.replay:
            self.withhold_from = None
        elif not self.tracker.pending:
            self.withhold_from = len(output.tokens)
        return None

    def see_eos(self) -> GoOn | Retry | None:
        tracker = self.tracker
        if self._done or not (tracker.thinking or self._blank) or self._ends_in_calls():
            return None
        if any(map(_answers, last := tracker.spans_if_ended())):
            return None
        if tracker.thinking:
            if not self._thinking.close_now("no_answer"):
                return None
        elif self.setup.options.replay:
            return None
        elif any(span.kind is Kind.TOOL_RESPONSE for span in last):
            return self._retry()
        else:
            self.output.report("eos_refused", "no_answer")
        self._owe_answer()
        return GoOn(self.reason)

    def _retry(self) -> Retry | None:
        """From the start of a made-up tool result."""
        if self.withhold_from is None or self._ends_in_calls():
            return None
        self._retrying = True
        return Retry(self.withhold_from, self.reason)

    def restore(self, state: dict[str, Any]) -> None:
        retrying = self._retrying
        super().restore(state)
        if retrying:
            self._owe_answer()
            self.output.report("rollback", "no_answer")

    def _owe_answer(self) -> None:
        self._done = self.owed = True
        self.withhold_from = None
        form = self._form
        markers = [form.think_open, *form.tool_response, *form.calls.closers]
        if not self.tracker.thinking:
            # A model that closed its thinking and made no call wants none, but would now repeat its last.
            markers += form.calls.openers
            self._force_blank_line()
        self._only_answer = Mask(
            banned=self.setup.singles(*filter(is_distinct, markers)) | self.setup.vocabulary.silent
        )

    def _force_blank_line(self) -> None:
        """An answer with no header starts after one. Without it, a model denied its EOS writes junk."""
        if not (
            self._parser_config.json_answer or self.setup.options.call_required or self._form.after_thinking
        ):
            missing = "\n" * (2 - self.output.text[-2:].count(b"\n"))
            self.forced_tokens = tuple(self.setup.vocabulary.encode(missing))

    def _ends_in_calls(self) -> bool:
        """Whether the last thought ends in calls, which postprocess delivers."""
        end = None if self.tracker.thinking else self._thought_end
        for start in self._call_starts:
            probe = CallProbe(self._parser_config, self.output.tools)
            probe.feed(bytes(self.output.text[start:end]))
            probe.finish()
            if not probe.has_prose and probe.calls():
                return True
        return False
