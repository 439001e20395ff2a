"""Holds an answer to the form that the request asks for: a call, JSON or other constrained text."""

from collections.abc import Sequence
from functools import partial

from weir_decoder.grammar.interface import CallGrammar, Grammar, Grammars
from weir_decoder.rules.grammar import FollowGrammar
from weir_decoder.rules.output import end_of
from weir_decoder.rules.rule import UNLIMITED, Rewrite, Rule, RuleSetup, Stop, Verdict, Wait
from weir_formats.arguments.parsers import read_calls
from weir_formats.parser_config import ParserConfig
from weir_formats.recovery import CallProbe, is_bare_call
from weir_formats.spans import Kind, Span
from weir_protocol.deltas import CALL_REQUIRED, CALL_SCHEMA
from weir_protocol.frames import Cause

_TEXT = frozenset({Kind.CONTENT, Kind.MARKUP, Kind.ORPHAN, Kind.STRAY_THINK_CLOSE, Kind.TOOL_RESPONSE})
# After this many tokens of white space and headers, the answer counts as begun.
_LONGEST_START = 32


class AnswerForm(FollowGrammar):
    """The model starts freely, and the tracker tells whether that is thinking, a call or an answer.

    An answer goes on under its grammar. A start that the request does not allow is written again.
    """

    def __init__(self, setup: RuleSetup, config: ParserConfig | None, grammars: Grammars) -> None:
        super().__init__(setup)
        self._config, self._grammars = config or ParserConfig(), grammars
        self._answer = grammars.for_answer()
        self._replay = setup.options.replay is not None
        self._required = setup.options.call_required and bool(self.output.tools.callable)
        self.reason = CALL_REQUIRED if self._required else "answer_format" if self._answer else CALL_SCHEMA
        # Otherwise any answer will do, and only a call with no opener is of interest.
        self._constrained = self._required or self._answer is not None
        self._thinking = self.tracker.thinking
        # Offsets: where the answer starts, and a call with no opener that may be all of it.
        self._start = 0
        self._bare_call: int | None = None
        self._next_look = 0
        self._called = self._done = False
        # The answer's start has been written again.
        self.insisted = False
        if config is None and self._answer:
            self.follow(self._answer, 0)
        self._withhold()

    def awake(self) -> bool:
        return not self._done

    def quiet_for(self) -> int:
        idle = self._done or self._thinking or self.tracker.in_block
        return UNLIMITED if idle and not self.grammar else 0

    def see(self) -> Verdict | None:
        if self.grammar and not (self.output.tools.callable and self.output.marker(Kind.BLOCK_OPEN)):
            self.feed()
            self._done = not self.grammar
            return None
        self.grammar = None
        if self._done or (self.tracker.in_block and not self.output.markers):
            return None
        if not (verdict := self._read(self.output.spans, ended=False)):
            self._withhold()
        return verdict

    def see_eos(self) -> Verdict | None:
        if self.grammar or self._done or self._called:
            return None
        return self._read(self.tracker.spans_if_ended(), ended=True)

    def _read(self, spans: Sequence[Span], ended: bool) -> Verdict | None:
        for span in spans:
            kind = span.kind
            if self._bare_call is not None and kind is not Kind.BLOCK_OPEN:
                continue
            if kind is Kind.THINK_CLOSE:
                self._thinking, self._start = False, end_of(span)
                # The closer stays withheld only if some of the answer has come with it.
                if self._start == len(self.output.text) and not ended:
                    self.withhold_from = None
            elif kind is Kind.THINK_OPEN and not ended and self._may_think():
                self._thinking, self.withhold_from = True, None
            elif self._thinking:
                continue
            elif kind is Kind.BLOCK_OPEN and self.output.tools.callable:
                self._called, self._done, self._bare_call = True, not self._constrained, None
            elif self._called:
                if kind in _TEXT and kind is not Kind.TOOL_RESPONSE and span.data.strip():
                    return self._after_calls(span)
            elif kind is Kind.POSSIBLE_CALL and not span.code:
                self._bare_call = span.start
            elif kind in (Kind.THINK_OPEN, Kind.BLOCK_OPEN) or (kind in _TEXT and span.data.strip()):
                return self._begin(end_of(span) - len(span.data.lstrip()), ended)
        if self._bare_call is not None:
            return self._look_at_bare_call(self._bare_call, ended)
        held = len(self.output.tokens) - (self.withhold_from or 0)
        stuck = self.withhold_from is not None and held > _LONGEST_START and not self.tracker.pending
        if (ended or stuck) and not (self._thinking or self._called):
            return self._begin(self._start, ended)
        return None

    def _withhold(self) -> None:
        waits = self._constrained and self.tracker.pending if self._thinking else True
        if self._replay or self._done or self._called or self.grammar or not waits:
            self.withhold_from = None
        elif self.withhold_from is None:
            self.withhold_from = len(self.output.tokens)

    def _may_think(self) -> bool:
        """Not where thinking is off, or where it could not be closed in time for an answer."""
        if self._replay or self._called or not self._constrained:
            return True
        return (
            self._config.thinking
            and len(self.output.tokens) + len(self._think_end()) <= self.setup.max_tokens
        )

    def _think_end(self) -> list[int]:
        form = self._config.chat_format
        return self.setup.vocabulary.encode(form.think_close + form.after_thinking)

    def _after_calls(self, span: Span) -> Stop | None:
        options, output = self.setup.options, self.output
        if self._replay or options.ignore_eos or len(output.tokens) < options.min_tokens:
            self._done = True
            return None
        output.report("overruled", "text_after_call", at=output.token_at(span.start - 1) + 1)
        return Stop("complete", span.start, drop=True)

    def _look_at_bare_call(self, start: int, ended: bool) -> Verdict | None:
        """Postprocess delivers it if it fits. It is read again each time that its length doubles."""
        output, tools = self.output, self.output.tools
        if not (ended or output.markers or len(output.text) >= self._next_look):
            return None
        self._next_look = 2 * len(output.text) - start
        probe = CallProbe(self._config, tools, opener=True)
        probe.feed(bytes(output.text[start:]))
        if ended:
            probe.finish()
        closed = any(span.kind is Kind.BLOCK_CLOSE and span.data for span in probe.spans)
        if not (ended or closed or probe.has_prose):
            return None
        self._bare_call = None
        syntax = self._config.chat_format.calls.syntax
        calls = read_calls(probe.spans, syntax, tools.schemas)
        if not calls or not (
            closed or (not probe.has_prose and all(is_bare_call(call, syntax) for call in calls))
        ):
            return self._begin(start, ended)
        if all(tools.accepts(call.name, call.arguments) for call in calls):
            self._called, self._done = True, not self._constrained
            return None
        return self._ask_for_call()

    def _begin(self, first: int, ended: bool) -> Verdict | None:
        """The answer has begun, at the offset `first`, and it is no call."""
        if not (grammar := self._answer):
            self._done = True
            return self._ask_for_call() if self._required else None
        text, opener = self.output.text, self._config.chat_format.answer[0].encode()
        # The client sees neither the header, however it is spelled, nor the blank lines after thinking.
        hidden = first > self._start and (bool(opener) or (self._start > 0 and text[first - 1] == ord("\n")))
        for start, lead in [
            (self._start, b""),
            *[(first, b"" if self._config.starts_in_answer else opener)] * hidden,
        ]:
            grammar.restart()
            if grammar.advance(lead + text[start:]) and (grammar.can_stop or not ended):
                self.follow(grammar, len(text))
                return None
        self._done = True
        return self._rewrite(grammar)

    def _ask_for_call(self) -> Verdict | None:
        if self.withhold_from is None:
            self._done = True
            return None
        return Wait(self._grammars.for_turn(), self._rewrite_as_call)

    def _rewrite_as_call(self, compiled: CallGrammar) -> Verdict | None:
        return self._rewrite(compiled.grammar)

    def _rewrite(self, grammar: Grammar) -> Rewrite | None:
        """None in a replay, or where the answer's start has been sent."""
        if (index := self.withhold_from) is None:
            return None
        marker = bytes(self.output.text[self.output.offsets[index] : self._start])
        return Rewrite(index, partial(self._insist, grammar, self._start, marker))

    def _insist(self, grammar: Grammar, start: int, marker: bytes) -> None:
        grammar.restart()
        if self.tracker.thinking and self.tracker.in_code and not self.tracker.in_fence:
            # After a stray backtick, another in the answer would make a mention of the closer of thinking.
            start, marker = start + 1, marker + b"\n"
        self._thinking, self._start, self.insisted = False, start, True
        self.follow(grammar, start, marker)
        self._done, self.withhold_from = not self.grammar, None

    @property
    def shapes_answer(self) -> bool:
        return self._answer is not None

    @property
    def in_answer(self) -> bool:
        return self.active and self.grammar is self._answer

    def cut(self, cause: Cause, even_in_thinking: bool = False) -> Verdict:
        """Ends the turn, after the tokens that complete a JSON answer."""
        if not (grammar := self._answer) or self._called or self._done or self._bare_call is not None:
            return Stop(cause)
        before: list[int] = []
        if self._thinking:
            if not even_in_thinking:
                return Stop(cause)
            before = self.setup.vocabulary.encode(self._config.chat_format.think_close)
            grammar.restart()
        elif not self.grammar:
            if verdict := self._begin(self._start, ended=False):
                return verdict
            if not self.grammar:
                return Stop(cause)
        before += self.tokens_of(self._script_left()[: max(self._fed - len(self.output.text), 0)])

        def stop(ending: bytes | None) -> Stop:
            return Stop(cause, closing=(*before, *self.tokens_of(ending)) if ending else ())

        return Wait(grammar.closing(), stop)


class FinishedAnswer(Rule):
    def __init__(self, setup: RuleSetup, form: AnswerForm) -> None:
        super().__init__(setup)
        self._form = form

    def awake(self) -> bool:
        return True

    def quiet_for(self) -> int:
        return 0 if self._form.active else UNLIMITED

    def see(self) -> Stop | None:
        grammar = self._form.grammar
        return Stop("complete") if grammar and grammar.finished else None
