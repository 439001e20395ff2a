"""The guards against long exact cycles, of tokens or of whole calls."""

from weir_decoder.rules.endings import MaxTokens
from weir_decoder.rules.output import end_of
from weir_decoder.rules.repeats import Pattern, cycle_span, is_prose
from weir_decoder.rules.rule import Loop, Rule, RuleSetup, Stop, Verdict
from weir_decoder.rules.thinking import ThinkBudget
from weir_formats.spans import Kind

COPIES = 3
LONGEST_PERIOD = 1024
# So that an honest repeat does not stall the stream.
MOST_WITHHELD = 256
# Tokens between checks. It divides MOST_WITHHELD.
_STRIDE = 32
# A period is judged as prose or data on about this many tokens, if it is shorter.
_SAMPLE = 32
_CHARACTERS_A_TOKEN = 2


class LongCycle(Rule):
    """Ends the turn at an exact cycle of `cycle_span` tokens, as `max_tokens` would.

    Text cannot tell an honest repeat from a loop, so nothing is withheld, rolled back or steered before that.
    """

    def __init__(self, setup: RuleSetup, thinking: ThinkBudget, budget: MaxTokens) -> None:
        super().__init__(setup)
        self._thinking, self._budget = thinking, budget
        # No cycle can be long enough before the output has this many tokens.
        self._next_check = self.settings.cycle_span

    def awake(self) -> bool:
        return True

    def quiet_for(self) -> int:
        return self._next_check - len(self.output.tokens) - 1

    def see(self) -> Verdict | None:
        tokens, limit = self.output.tokens, self.settings.cycle_span
        if len(tokens) < self._next_check:
            return None
        longest = limit // COPIES
        span = cycle_span("".join(map(chr, tokens[-limit:])), longest)
        opened_at = self._thinking.opened_at
        # A cycle inside one thought is for `think_loop`, which leaves room for an answer.
        if span < limit or (opened_at is not None and opened_at <= len(tokens) - limit):
            self._next_check = len(tokens) + (limit - max(span, 2 * longest) or limit)
            return None
        return self._budget.stop("content_loop")


class TokenCycle(Rule):
    """A loop inside one thought closes thinking. At `eager`, any other is rolled back."""

    def __init__(self, setup: RuleSetup, thinking: ThinkBudget) -> None:
        super().__init__(setup)
        self._thinking = thinking
        spans = self.settings.cycle_prose_span, self.settings.cycle_data_span
        self._shortest_loop = min(spans)
        self._keep = max(COPIES * LONGEST_PERIOD, *spans)
        self._pattern = Pattern(1, LONGEST_PERIOD, COPIES)
        # The tokens before the index `_end`, one character each.
        self._tail = ""
        self._end = 0
        self._everywhere = setup.guards.when_eager("content_loop")

    def awake(self) -> bool:
        return self._everywhere or self.tracker.thinking

    def quiet_for(self) -> int:
        return self._end + _STRIDE - len(self.output.tokens) - 1

    def see(self) -> Loop | None:
        output = self.output
        now = len(output.tokens)
        # Whole calls that repeat are counted by `CallCycle`, however long each is.
        if output.markers and (output.marker(Kind.CALL_END) or not self.awake()):
            self._start_afresh()
        if now - self._end < _STRIDE:
            return None
        news = output.tokens[max(self._end, now - self._keep) :]
        self._tail = (self._tail + "".join(map(chr, news)))[-self._keep :]
        self._end = now
        left, span = self._nearest_loop()
        opened_at = self._thinking.opened_at
        if opened_at is not None and opened_at <= now - span + _STRIDE:
            self.withhold_from = None
            if left <= 0 and self.setup.guards.at_any_level("think_loop"):
                self._thinking.looped()
                self._start_afresh()
        elif left > MOST_WITHHELD or not self._everywhere:
            self.withhold_from = None
        elif left <= 0:
            return Loop("content_loop")
        elif self.withhold_from is None or now - self.withhold_from >= MOST_WITHHELD:
            self.withhold_from = now
        return None

    def _start_afresh(self) -> None:
        self._tail, self._end, self.withhold_from = "", len(self.output.tokens), None

    def _nearest_loop(self) -> tuple[int, int]:
        """How many more tokens would make a loop of a cycle at the tail, and how many it spans so far."""
        nearest = MOST_WITHHELD + 1, 0
        least = max(self._shortest_loop - MOST_WITHHELD, 2)
        if len(self._tail) < least:
            return nearest
        for period, span in self._pattern.find(self._tail, least, longest_probe=MOST_WITHHELD):
            needed = max(COPIES * period, self._loop_span(period))
            nearest = min(nearest, (needed - span, span))
        return nearest

    def _loop_span(self, period: int) -> int:
        settings = self.settings
        tokens = period * max(min(_SAMPLE, len(self._tail)) // period, 1)
        sample = self.output.since(self._end - tokens)
        if not is_prose(sample, self.tracker.in_fence, settings.loop_data_share):
            return settings.cycle_data_span
        # Some scripts take a token or more for each character, and may repeat for longer.
        characters = max(len(sample.decode(errors="ignore")), 1)
        scaled = settings.cycle_prose_span * _CHARACTERS_A_TOKEN * tokens // characters
        return max(settings.cycle_prose_span, min(scaled, settings.cycle_data_span))


class CallCycle(Rule):
    """Ends the turn at a run of calls that repeat in an exact cycle. The last one is not delivered."""

    # A hash of each recent call's body.
    _calls: tuple[int, ...] = ()
    # Where the open call starts, and where the one before it ended.
    _start = 0
    _last_end = 0

    def awake(self) -> bool:
        return self.withhold_from is not None

    def see(self) -> Stop | None:
        output = self.output
        for span in output.markers:
            if span.kind is Kind.CALL_START:
                self._start = span.start
            elif span.kind is Kind.CALL_END and (stop := self._end_call(end_of(span))):
                return stop
        if self.withhold_from is not None and len(output.tokens) - self.withhold_from >= MOST_WITHHELD:
            self.withhold_from = None
        return None

    def _end_call(self, end: int) -> Stop | None:
        output, most = self.output, self.settings.cycle_calls
        self._calls = (*self._calls[-COPIES * most :], hash(bytes(output.text[self._start : end])))
        left = self._calls_left()
        if left <= 0:
            if self.withhold_from is None:
                return Stop("tool_reopen_cap", end)
            return Stop("tool_reopen_cap", self._last_end, drop=True)
        self._last_end = end
        self.withhold_from = output.token_at(end) if left == 1 else None
        return None

    def _calls_left(self) -> int:
        """The fewest calls that could make a loop of the recent ones."""
        calls, most = self._calls, self.settings.cycle_calls
        left = most
        for period in range(1, min(len(calls), most + 1)):
            span = period
            while span < len(calls) and calls[-span - 1] == calls[period - span - 1]:
                span += 1
            left = min(left, max(most, COPIES * period) - span)
        return left
