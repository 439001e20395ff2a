"""The rules of thinking: its markers, its budget and its loops."""

import re

from weir_decoder.rules.repeats import Pattern, Tail, is_prose
from weir_decoder.rules.rule import UNLIMITED, Rule, RuleSetup, Stop
from weir_engine.mask import Mask
from weir_formats.chat_format import ChatFormat
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind

# What may be half a number: `3`, `3.`, `1,`, `-.` or the `5!` of a factorial.
_OPEN_NUMBER = re.compile(r"(?:\d[.,!]?|[\s(=+-]\.)\Z")


class UnwantedThinking(Rule):
    """Ends the turn at a think marker. It is in the list only where thinking is off."""

    def see(self) -> Stop | None:
        for span in self.output.markers:
            if span.kind in (Kind.THINK_OPEN, Kind.STRAY_THINK_CLOSE):
                return Stop("complete", span.start)
        return None


class StrayCloses(Rule):
    """Ends a run of `</think>` outside thinking. White space between them does not break the run."""

    _run = 0

    def awake(self) -> bool:
        return self._run > 0

    def quiet_for(self) -> int:
        return 0 if self._run else UNLIMITED

    def see(self) -> Stop | None:
        for span in self.output.spans:
            if span.kind is Kind.STRAY_THINK_CLOSE:
                self._run += 1
                if self._run >= self.settings.think_skip_limit:
                    return Stop("think_skip", span.start)
            elif span.data.strip():
                self._run = 0
        return None


class ThinkBudget(Rule):
    """Forces `</think>` once the budget is spent, at a sentence's end if one comes soon."""

    reason = "thinking_closed"

    def __init__(self, setup: RuleSetup, parser_config: ParserConfig) -> None:
        super().__init__(setup)
        self._parser_config = parser_config
        form, encode = parser_config.chat_format, setup.vocabulary.encode
        self._closer, self._closer_text = tuple(encode(form.think_close)), form.think_close.encode()
        # The last thought was ended by a rule, and not by the model.
        self.closed_by_force = False
        # The rest are indexes of tokens. A close that starts later than this leaves no answer.
        self._last_chance = setup.max_tokens - len(self._closer) - len(encode(form.after_thinking)) - 1
        self._spent_at = 0
        self.deadline: int | None = None
        self.opened_at: int | None = None
        self._loops = 0
        self._reason = "budget"
        if parser_config.starts_in_thinking:
            self._open(asked_for=parser_config.thinking)

    def awake(self) -> bool:
        return self.tracker.thinking

    def quiet_for(self) -> int:
        return UNLIMITED if self.opened_at is None else self._spent_at - len(self.output.tokens) - 1

    def see(self) -> None:
        output = self.output
        if output.markers:
            if output.marker(Kind.THINK_CLOSE):
                self.opened_at, self.deadline, self.forced_tokens = None, None, ()
            if (opener := output.marker(Kind.THINK_OPEN)) and self.tracker.thinking:
                self._open(asked_for=self._parser_config.thinking and self._opens_turn(opener.start))
                return
        if self.forced_tokens:
            self.forced_tokens = self.forced_tokens[1:]
        elif self.opened_at is not None and len(output.tokens) >= self._spent_at:
            self._close_when_due(output.boundary)

    def looped(self) -> None:
        """Thinking goes in circles, so what is left of its budget is forfeit."""
        self._loops += 1
        self._reason = "think_loop"
        self._spent_at = len(self.output.tokens)
        self._close_when_due(self.output.boundary)

    def close_now(self, reason: str) -> bool:
        """Force the closer, unless that would leave no room for an answer."""
        if len(self.output.tokens) > self._last_chance:
            return False
        self._force_closer(reason)
        return True

    def _force_closer(self, reason: str) -> None:
        tracker, closer = self.tracker, self._closer
        # In inline code the closer might be read as a mention, and a newline ends that code.
        if tracker.in_code and not tracker.in_fence:
            newline = tuple(self.setup.vocabulary.encode("\n"))
            if tracker.pending.startswith(self._closer_text):
                self.forced_tokens = newline
                return
            if len(self.output.tokens) + len(newline) <= self._last_chance:
                closer = newline + closer
        self.forced_tokens, self.closed_by_force = closer, True
        self.output.report("thinking_closed", reason)

    def _opens_turn(self, offset: int) -> bool:
        return not (self._parser_config.starts_in_thinking or self.output.has_text_before(offset))

    def _open(self, asked_for: bool) -> None:
        now = self.opened_at = len(self.output.tokens)
        self.closed_by_force = False
        self._reason = "budget"
        budget = self._requested() if asked_for or not self._parser_config.steering else self._spontaneous()
        self._spent_at = min(int(self.settings.think_share * self.setup.max_tokens), self._last_chance)
        if budget is not None:
            self._spent_at = min(self._spent_at, now + budget)
        if now >= self._spent_at:
            self._close_when_due(boundary=True)

    def _requested(self) -> int | None:
        options, settings = self.setup.options, self.settings
        if options.thinking_token_budget is not None:
            return options.thinking_token_budget
        return {
            "minimal": settings.effort_minimal,
            "low": settings.effort_low,
            "medium": settings.effort_medium,
            "high": settings.effort_high,
        }.get(options.reasoning_effort or "")

    def _spontaneous(self) -> int:
        settings = self.settings
        halved = settings.spontaneous_budget >> min(self._loops, settings.spontaneous_halvings)
        return max(halved, min(settings.spontaneous_floor, settings.spontaneous_budget))

    def _close_when_due(self, boundary: bool) -> None:
        now, settings = len(self.output.tokens), self.settings
        left = self.setup.max_tokens - now
        if self.deadline is None:
            wait = min(settings.close_wait, int(left * settings.close_wait_share))
            self.deadline = min(now + wait if self._parser_config.steering else now, self._last_chance)
        in_number = bool(_OPEN_NUMBER.search(self.output.text[-8:].decode(errors="ignore")))
        due = now >= self.deadline or (boundary and not (in_number or self.tracker.in_fence))
        # A close must not split a character, a number or a marker, if a few more tokens will finish it.
        may_wait = now < min(self.deadline + len(self._closer_text), self._last_chance)
        splits = may_wait and (in_number or bool(self.tracker.pending) or self.output.in_letter())
        if due and not splits and not self.forced_tokens and len(self._closer) <= left:
            self._force_closer(self._reason)


class NoReopening(Rule):
    """Bans `<think>` right after a forced close, which it would undo. Anywhere else it may be right."""

    reason = "no_more_thinking"

    def __init__(self, setup: RuleSetup, form: ChatFormat, budget: ThinkBudget) -> None:
        super().__init__(setup)
        self._budget = budget
        self._ban = Mask(banned=setup.singles(form.think_open))
        self._just_closed = False

    def awake(self) -> bool:
        return self._just_closed

    def quiet_for(self) -> int:
        return 0 if self._just_closed else UNLIMITED

    def may_mask(self) -> bool:
        return self._just_closed

    def mask(self) -> Mask | None:
        return self._ban if self._just_closed else None

    def see(self) -> None:
        for span in self.output.spans:
            if span.kind is Kind.THINK_CLOSE:
                self._just_closed = self._budget.closed_by_force and bool(self._ban.banned)
            elif span.kind is not Kind.STRAY_THINK_CLOSE and span.data.strip():
                self._just_closed = False


class NoMoreThinking(Rule):
    """With channels: bans the reasoning's header where thinking is off, or has just been closed by force."""

    reason = "no_more_thinking"

    def __init__(self, setup: RuleSetup, parser_config: ParserConfig, budget: ThinkBudget) -> None:
        super().__init__(setup)
        form, vocabulary = parser_config.chat_format, setup.vocabulary
        assert form.channels
        self._budget, self._off = budget, not parser_config.thinking
        # The last token of the header's own word, and all that comes before it.
        *before, last = vocabulary.encode(form.reasoning[0].removesuffix(form.channels.header_end))
        self._before = b"".join(vocabulary.texts[token] for token in before).strip()
        self._ban = Mask(banned=frozenset({last}))

    def may_mask(self) -> bool:
        return self._off or self._budget.closed_by_force

    def mask(self) -> Mask | None:
        tracker = self.tracker
        return self._ban if tracker.in_header and tracker.pending == self._before else None


class ThinkLoop(Rule):
    """Closes thinking that repeats itself, or that has long stopped considering anything."""

    def __init__(self, setup: RuleSetup, budget: ThinkBudget) -> None:
        super().__init__(setup)
        settings = self.settings
        self._budget = budget
        self._pattern = Pattern(
            settings.think_loop_min_period, settings.think_loop_max_period, settings.think_loop_copies
        ).as_requested(setup.options)
        self._keep = max(self._pattern.longest * self._pattern.copies, settings.loop_data_span)
        self._tail = Tail(0)
        self._sure_run = 0

    def awake(self) -> bool:
        return self.tracker.thinking

    def see(self) -> None:
        opened_at = self._budget.opened_at
        if opened_at is None or self._budget.deadline is not None:
            return
        thought = len(self.output.tokens) - opened_at
        if self._too_sure(thought) or self._repeats(opened_at, thought):
            self._budget.looped()

    def _too_sure(self, thought: int) -> bool:
        settings = self.settings
        if not settings.confident_run:
            return False
        sure = (
            thought > settings.confident_after and self.output.probability >= settings.confident_probability
        )
        self._sure_run = self._sure_run + 1 if sure else 0
        return self._sure_run >= settings.confident_run

    def _repeats(self, opened_at: int, thought: int) -> bool:
        settings, output, pattern = self.settings, self.output, self._pattern
        if thought < settings.think_loop_after or thought % settings.think_loop_stride:
            return False
        tail = self._tail if self._tail.end > opened_at else Tail(opened_at)
        self._tail = tail = tail.extended(output, self._keep)
        for period, span in pattern.find(tail.exact, pattern.shortest * pattern.copies):
            if span >= period * pattern.copies and (
                span >= settings.loop_data_span
                or is_prose(output.since(tail.end - period), self.tracker.in_fence, settings.loop_data_share)
            ):
                return True
        return False
