"""The loop guards of the level `eager`. They withhold what may be one, so that it can be taken back."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from weir_decoder.rules.grammar import FollowGrammar
from weir_decoder.rules.repeats import Pattern, Tail, is_prose, near_copies, without_list_numbers
from weir_decoder.rules.rule import Loop, Rule, RuleSetup
from weir_formats.spans import Kind
from weir_protocol.guards import Guard

_FOLD_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
# A bullet, or a name that is quoted or has a digit in it: signs of a list, whose items are meant to be alike.
_LIST_ITEM = re.compile(r"""\n[ \t]*(?:[-*•]|\d+[.)])\s|(["'`])[\w.-]+\1|[A-Za-z]\d""")
# The dot of `example.org` or of `3.12` ends no sentence.
_INSIDE_NAME = re.compile(rb"\.[a-z0-9]")
_FENCE = b"```"
_NUMBER = re.compile(r"\d+")


class _AnswerRule(Rule):
    """Watches each stretch of free text: outside thinking, blocks, markers and grammars."""

    def __init__(self, setup: RuleSetup, grammar: FollowGrammar | None) -> None:
        super().__init__(setup)
        self._grammar = grammar
        self.pattern = Pattern(1, self.settings.loop_max_period, self.settings.loop_copies).as_requested(
            setup.options
        )
        # The index of the stretch's first token.
        self.start = 0

    def awake(self) -> bool:
        return not (self.tracker.thinking or self.tracker.in_block)

    def interrupted(self) -> bool:
        tracker, grammar = self.tracker, self._grammar
        markers = self.output.markers
        # A stray `</think>` changes no phase, and may well be part of a loop.
        marked = markers and any(span.kind is not Kind.STRAY_THINK_CLOSE for span in markers)
        if marked or tracker.thinking or tracker.in_block or (grammar and grammar.active):
            self.start, self.withhold_from = len(self.output.tokens), None
            return True
        return False


class RepeatedSentence(_AnswerRule):
    """Withholds from the start of a sentence for as long as it repeats recent prose."""

    # The withheld tokens that follow a boundary.
    _starts: tuple[int, ...] = ()

    def see(self) -> None:
        output = self.output
        if not (self._starts or output.boundary or output.markers):
            return
        if self.interrupted() or self.tracker.in_fence:
            self._starts, self.withhold_from = (), None
            return
        starts = self._starts
        while starts and not self._repeats(starts[0]):
            starts = starts[1:]
        if output.boundary:
            starts += (len(output.tokens),)
        self._starts, self.withhold_from = starts, starts[0] if starts else None

    def _repeats(self, index: int) -> bool:
        output, settings, pattern = self.output, self.settings, self.pattern
        held = len(output.tokens) - index
        reach = min(pattern.longest, settings.loop_sentence_reach)
        if held > max(3 * reach, settings.loop_prose_span) + settings.loop_stride:
            return False
        if _INSIDE_NAME.match(output.text, output.offsets[index] - 1):
            return False
        sentence = output.since(index).lstrip()
        if not sentence:
            return True
        recent = output.since(max(index - reach, self.start)).translate(_FOLD_DIGITS)
        if recent.find(sentence.translate(_FOLD_DIGITS), 0, -1) < 0:
            return False
        return bool(held % settings.loop_stride) or is_prose(sentence, False, settings.loop_data_share)


class BlankRun(_AnswerRule):
    """White space that does not end."""

    _bytes = 0
    _tokens = 0

    def see(self) -> Loop | None:
        output = self.output
        if not output.data.isspace() or self.interrupted():
            if self._tokens:
                self._bytes, self._tokens, self.withhold_from = 0, 0, None
            return None
        self._bytes += len(output.data)
        self._tokens += 1
        # Two tokens make a blank line and an indent.
        if self._tokens == 2:
            self.withhold_from = len(output.tokens)
        if self._bytes < self.settings.loop_blank_bytes:
            return None
        if self._is_padding():
            self.withhold_from = None
            return None
        return Loop("content_loop")

    def _is_padding(self) -> bool:
        """The run is inside one line of code or of a table, whose columns may be that wide."""
        if self._tokens >= self.settings.loop_data_span:
            return False
        text = self.output.text
        line = text.rfind(b"\n") + 1
        return line <= len(text) - self._bytes and (self.tracker.in_fence or text.find(b"|", line) >= 0)


class _Repeat(NamedTuple):
    guard: Guard
    period: int
    span: int
    # The span at which it is a loop.
    needed: int


class RepeatedText(_AnswerRule):
    """Copies of a period at the tail: exact, renumbered or nearly alike."""

    def __init__(self, setup: RuleSetup, grammar: FollowGrammar | None) -> None:
        super().__init__(setup, grammar)
        settings, pattern = self.settings, self.pattern
        # A request's own count moves the other counts with it.
        self._extra = pattern.copies - settings.loop_copies
        copies = max(settings.loop_copies, settings.loop_numbered_copies, settings.loop_varied_copies)
        longest = max(pattern.longest, settings.fuzzy_max_window)
        self._keep = max(
            longest * (copies + max(self._extra, 0)), settings.loop_data_span, settings.loop_prose_span
        )
        self._windows = range(settings.fuzzy_min_window, settings.fuzzy_max_window + 1)
        self._tail = Tail(0)
        # The index of the last token that was checked inside a fence.
        self._fenced_at = -1

    def see(self) -> Loop | None:
        output, settings = self.output, self.settings
        now = len(output.tokens)
        if self.interrupted():
            return None
        if (now - self.start) % settings.loop_stride:
            return None
        tail = self._tail if self._tail.end > self.start else Tail(self.start)
        self._tail = tail.extended(output, self._keep)
        forming = False
        if self.tracker.in_fence:
            self._fenced_at = now
        for repeat in self._repeats():
            if not self.setup.guards.at_any_level(repeat.guard):
                continue
            if repeat.span >= repeat.needed:
                return Loop(repeat.guard)
            forming |= repeat.needed - repeat.span <= max(repeat.period, settings.loop_lookahead)
        if not forming:
            self.withhold_from = None
        elif self.withhold_from is None:
            self.withhold_from = now
        return None

    def _repeats(self) -> Iterator[_Repeat]:
        tail, pattern, settings = self._tail, self.pattern, self.settings
        least = max(settings.loop_prose_span - settings.loop_lookahead, 2)
        for period, span in pattern.find(tail.exact, least):
            yield _Repeat(
                "content_loop", period, span, max(period * pattern.copies, self._least_span(period))
            )
        if self.tracker.in_fence or self.setup.guards.level != "eager":
            return
        merged = tail.merged()
        for period, span in pattern.find(merged, least) if merged != tail.exact else ():
            if copies := self._renumbered(tail.tokens_in(period), tail.tokens_in(span)):
                yield self._inexact("content_loop", period, span, copies)
        for width, span in near_copies(merged, self._windows, settings.fuzzy_tokens_per_change):
            if copies := self._reworded(tail.tokens_in(width)):
                yield self._inexact("fuzzy_repetition", width, span, copies)

    def _least_span(self, period: int) -> int:
        settings = self.settings
        if self._in_prose(period):
            return settings.loop_prose_span
        # Lines of code repeat honestly. Whole blocks, with a blank line between them, hardly do.
        if period >= settings.loop_block_tokens and "\n\n" in self._last(2 * period):
            return min(
                max(period * settings.loop_block_copies, settings.loop_block_span), settings.loop_data_span
            )
        return settings.loop_data_span

    def _inexact(self, guard: Guard, period: int, span: int, copies: int) -> _Repeat:
        needed = period * max(copies + self._extra, 2)
        return _Repeat(guard, period, span, max(needed, self.settings.loop_prose_span))

    def _renumbered(self, period: int, span: int) -> int | None:
        """The copies that make a loop where numbers change. None where the numbers are the point."""
        if not self._in_prose(period):
            return None
        text = self._last(span)
        whole_lines = text.split("\n")[1:-1]
        items = set(map(without_list_numbers, whole_lines))
        if items != set(whole_lines) and len(items) == len({_NUMBER.sub("", item) for item in items}):
            return self.settings.loop_numbered_copies
        if _LIST_ITEM.search(text) or len(_NUMBER.findall(self._last(period))) > 1:
            return None
        return self.settings.loop_varied_copies

    def _reworded(self, width: int) -> int | None:
        """The copies that make a loop where words change. None for a list whose items each say more."""
        if not self._in_prose(width):
            return None
        exact = self._tail.exact
        earlier = exact[-2 * width - self.pattern.longest : -2 * width + 1]
        if set(pairwise(exact[-2 * width :])) <= set(pairwise(earlier)):
            return self.settings.fuzzy_copies
        return None if _LIST_ITEM.search(self._last(2 * width)) else self.settings.loop_varied_copies

    def _in_prose(self, period: int) -> bool:
        end = self._tail.end
        data = self.output.since(end - period)
        # The code above a closing fence is still code, unless each copy has a fence of its own.
        if end - 2 * period < self._fenced_at < end or _FENCE in data:
            return _FENCE in self.output.since(max(end - 2 * period, 0))[: -len(data)]
        return is_prose(data, self.tracker.in_fence, self.settings.loop_data_share)

    def _last(self, tokens: int) -> str:
        return self.output.since(self._tail.end - tokens).decode(errors="ignore")
