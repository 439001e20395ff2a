"""Finds the calls that only later text shows to be calls: in thinking, left in quotes, or with no opener."""

import re
from enum import Enum, auto
from itertools import takewhile

from weir_formats.recovery import CallProbe, is_bare_call, is_prose
from weir_formats.spans import Kind, Span
from weir_formats.tracking.quotations import may_close_quotation
from weir_postprocess.stage import CONTENT, REASONING, Stage, StageContext
from weir_postprocess.stages.decode import Decode

_FENCE_LINE = re.compile(rb"\n[ \t]{0,16}(?:```|~~~)")
_LONGEST_MARK = 16
_NO_NEWS = frozenset({REASONING, Kind.VALUE})
_THOUGHT = frozenset({REASONING, Kind.LEAK, Kind.MARKUP})


class LeakInThinking(Stage):
    """At the level `eager`, a model that starts a call while it thinks has lost its way."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._left = context.settings.think_leak_openers

    def wanted(self) -> bool:
        context = self.context
        can_leak = (
            context.options.callable_tools and not context.parser_config.chat_format.calls.closes_thinking
        )
        return bool(can_leak and self._left) and context.guards.when_eager("in_think_tool_leak")

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return self.next.passes(kind, text, code)

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is Kind.LEAK:
            self._left -= 1
            if not self._left:
                raise self.cut("in_think_tool_leak")
        self.next.push(kind, text, code)


class _Where(Enum):
    in_thinking = auto()
    in_open_fence = auto()
    in_open_quote = auto()
    no_opener = auto()


class RecoverCalls(Stage):
    """Holds text from where a call may start, and passes it on as it was unless it turns out to be one."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._probe: CallProbe | None = None
        self._where = _Where.in_thinking
        self._held: list[tuple[Kind, str, bool]] = []
        self._has_content = False
        # The last characters outside the held calls' values, since a fence may be split between tokens.
        self._outside = b""
        # Of the text that is held in a quotation: it began in thinking, and a call in it has not ended.
        self._in_thought = self._in_call = False

    def wanted(self) -> bool:
        return bool(self.context.tools.callable)

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if not self._probe:
            if kind in _NO_NEWS or (kind is CONTENT and self._has_content):
                self.next.push(kind, text, code)
                return
            if kind is Kind.LEAK:
                self._start(_Where.in_thinking)
            elif kind is Kind.POSSIBLE_CALL:
                self._start(_Where.in_open_fence if code else _Where.no_opener)
            elif kind is Kind.QUOTED_CALL:
                self._start(_Where.in_open_quote)
            else:
                self._pass_on(kind, text, code)
                return
        assert self._probe
        self._held.append((kind, text, code))
        if self._where is _Where.in_thinking:
            self._read_thought(self._probe, kind, text)
        elif kind is Kind.BLOCK_OPEN:
            self._release()
        elif self._where is _Where.in_open_fence:
            self._read_fence(self._probe.feed(text.encode()))
        elif self._where is _Where.in_open_quote:
            self._read_quote(self._probe, kind, text)
        else:
            self._read_body(self._probe, kind, text, code)

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return not self._probe and self.next.passes(kind, text, code)

    def close(self, natural: bool) -> None:
        if (probe := self._probe) and natural:
            last = probe.finish()
            if self._where is _Where.in_open_fence:
                self._read_fence(last)
            elif self._where is _Where.in_open_quote:
                self._read_after_quoted([*last, Span(CONTENT, b" ", 0)])
            # A result that the model made up after its call is no part of the reply.
            spans = list(takewhile(lambda span: span.kind is not Kind.TOOL_RESPONSE, probe.spans))
            if self._probe and self._ends_turn_as_calls(probe, spans):
                self._deliver(spans)
                if len(spans) < len(probe.spans):
                    self.context.report("text_hidden", "markup")
        self._release()
        self.next.close(natural)

    def _ends_turn_as_calls(self, probe: CallProbe, spans: list[Span]) -> bool:
        # A later call that never ends may have swallowed the fence's closer.
        if not (probe.calls() and (calls := probe.calls(spans))):
            return False
        if self._where is _Where.no_opener:
            syntax = self.context.parser_config.chat_format.calls.syntax
            return not (self._has_content or probe.has_prose) and all(
                is_bare_call(call, syntax) for call in calls
            )
        if self._where is _Where.in_thinking:
            return not probe.has_prose
        if self._where is _Where.in_open_quote:
            return not (self._in_thought and probe.has_prose)
        # A fence in a value that pairs with no other there is the closer of the one around the call.
        values = b"".join(span.data if span.kind is Kind.VALUE else b"\n" for span in probe.spans)
        return len(_FENCE_LINE.findall(values)) % 2 == 0

    def _start(self, where: _Where) -> None:
        context = self.context
        self._probe = CallProbe(context.parser_config, context.tools, opener=where is _Where.no_opener)
        self._where, self._outside = where, b""
        self._in_thought = self._in_call = False

    def _read_thought(self, probe: CallProbe, kind: Kind, text: str) -> None:
        if kind in _THOUGHT:
            probe.feed(text.encode())
        elif kind is not Kind.THINK_CLOSE and not (kind is CONTENT and text.isspace()):
            self._release()
        if probe.has_prose:
            self._release()

    def _read_fence(self, spans: list[Span]) -> None:
        """A call in a fence that closes is a quotation."""
        for span in spans:
            self._outside = self._outside[-2:] + span.data if span.kind is not Kind.VALUE else b""
            if b"```" in self._outside or b"~~~" in self._outside:
                self._release()
                return

    def _read_quote(self, probe: CallProbe, kind: Kind, text: str) -> None:
        self._in_thought |= kind is REASONING
        if self._in_thought:
            self._read_thought(probe, kind, text)
        elif kind is Kind.THINK_OPEN:
            self._release()
        else:
            self._read_after_quoted(probe.feed(text.encode()))

    def _read_after_quoted(self, spans: list[Span]) -> None:
        """Any mark outside the calls may close the quotation, which is then no stray one."""
        for span in spans:
            if span.kind in (Kind.CALL_START, Kind.CALL_END, Kind.BLOCK_CLOSE):
                self._in_call, self._outside = span.kind is Kind.CALL_START, b""
            elif span.kind in (CONTENT, Kind.FILLER) and not self._in_call:
                self._outside += span.data
                if may_close_quotation(
                    self._outside, max(len(self._outside) - len(span.data) - _LONGEST_MARK, 0)
                ):
                    self._release()
                    return
                self._outside = self._outside[-2 * _LONGEST_MARK :]

    def _read_body(self, probe: CallProbe, kind: Kind, text: str, code: bool) -> None:
        """With its closer, a body is a call at once. Without one, it must be the whole answer."""
        spans = probe.feed(text.encode())
        for at, span in enumerate(spans):
            if span.kind is Kind.BLOCK_CLOSE and span.data:
                block = probe.spans[: len(probe.spans) - len(spans) + at + 1]
                if not probe.calls(block):
                    break
                held = "".join(part for _, part, _ in self._held).encode()
                self._deliver(block)
                if rest := held[sum(len(each.data) for each in block[1:]) :]:
                    self._pass_on(kind, rest.decode(), code)
                return
            if span.kind is Kind.BLOCK_CLOSE or is_prose(span):
                break
        else:
            return
        self._release()

    def _deliver(self, spans: list[Span]) -> None:
        self._probe, self._held = None, []
        self.context.report("call_mended", self._where.name)
        decode = Decode(self.next)
        for span in spans:
            decode.push(span.kind, span.data, span.code)

    def _release(self) -> None:
        held, self._held, self._probe = self._held, [], None
        for part in held:
            self._pass_on(*part)

    def _pass_on(self, kind: Kind, text: str, code: bool) -> None:
        if kind is CONTENT and not self._has_content:
            self._has_content = not text.isspace()
        self.next.push(kind, text, code)
