"""The rules of tool calls."""

from weir_decoder.rules.output import end_of
from weir_decoder.rules.rule import Loop, Rule, RuleSetup, Stop
from weir_formats.parser_config import ParserConfig
from weir_formats.recovery import has_name
from weir_formats.spans import Kind, Span


class ToolResponse(Rule):
    """A result is the tool's to write. A model that starts one is making it up."""

    def see(self) -> Stop | None:
        if span := self.output.marker(Kind.TOOL_RESPONSE):
            return Stop("tool_response", span.start)
        return None

    def see_eos(self) -> Stop | None:
        for span in self.tracker.spans_if_ended():
            if span.kind is Kind.TOOL_RESPONSE:
                return Stop("tool_response", span.start)
        return None


class RepeatedCalls(Rule):
    """Withholds a call while it repeats an earlier one, and drops the copies if there are too many."""

    # Where each distinct call's body lies in the output.
    _distinct: tuple[tuple[int, int], ...] = ()
    # Those that the open call has matched so far, from `_start` up to `_compared`.
    _alike: tuple[tuple[int, int], ...] = ()
    _start = 0
    _compared = 0
    _reopened = 0
    # The first withheld byte, and whether a whole copy lies after it.
    _withheld: int | None = None
    _has_copy = False
    _idle = 0

    def awake(self) -> bool:
        return bool(self._distinct)

    def see(self) -> Stop | None:
        output = self.output
        for span in output.markers:
            if stop := self._meet(span):
                return stop
        if self._alike:
            self._compare(len(output.text) - len(self.tracker.pending))
        self._idle = 0 if self.tracker.in_block else self._idle + 1
        if self._idle > self.settings.repeated_call_wait:
            self._release()
        self.withhold_from = self._first_withheld()
        return None

    def _meet(self, span: Span) -> Stop | None:
        if span.kind in (Kind.BLOCK_OPEN, Kind.CALL_START) and self._distinct and self._withheld is None:
            self._withheld = span.start
        if span.kind is Kind.CALL_START:
            self._alike, self._start, self._compared = self._distinct, span.start, span.start
            self._reopened += bool(self._distinct)
            if self._reopened >= self.settings.tool_reopen_cap:
                return Stop("tool_reopen_cap", self._withheld, drop=True)
        elif span.kind is Kind.CALL_END:
            self._end_call(end_of(span))
        elif span.kind is Kind.BLOCK_CLOSE and not self._has_copy:
            self._release()
        return None

    def _end_call(self, end: int) -> None:
        self._compare(end)
        if any(stop - start == end - self._start for start, stop in self._alike):
            self._has_copy = True
        else:
            self._distinct += ((self._start, end),)
            self._reopened = 0
            self._release()
        self._alike = ()

    def _compare(self, upto: int) -> None:
        text, done = self.output.text, self._compared - self._start
        news = text[self._compared : upto]
        self._compared += len(news)
        self._alike = tuple(call for call in self._alike if text.startswith(news, call[0] + done, call[1]))
        if not self._alike:
            self._release()

    def _release(self) -> None:
        self._withheld, self._has_copy = None, False

    def _first_withheld(self) -> int | None:
        output, tracker = self.output, self.tracker
        if self._withheld is not None:
            return output.token_at(self._withheld)
        # What may become the next opener would be shown as text if the turn were cut behind it.
        if self._distinct and tracker.pending and not (tracker.in_call or tracker.thinking):
            return output.token_at(len(output.text) - len(tracker.pending))
        return None


class LastCall(Rule):
    """Ends the turn with its first call, where a second is not wanted or none can be run."""

    _start = 0

    def __init__(self, setup: RuleSetup, parser_config: ParserConfig) -> None:
        super().__init__(setup)
        self._parser_config = parser_config

    def see(self) -> Stop | None:
        for span in self.output.markers:
            if span.kind is Kind.CALL_START:
                self._start = span.start
            elif span.kind is Kind.CALL_END:
                call = bytes(self.output.text[self._start : end_of(span)])
                if has_name(call, self._parser_config, self.output.tools):
                    return Stop("complete", end_of(span))
        return None


class ProseAfterCall(Rule):
    """A model that talks on and on after a call is not waiting for its result."""

    _prose: int | None = None

    def awake(self) -> bool:
        return self._prose is not None

    def see(self) -> Loop | None:
        if self.output.marker(Kind.CALL_END):
            self._prose = 0
        elif self._prose is None or self.tracker.thinking:
            return None
        elif self.tracker.in_block or self.output.marker(Kind.BLOCK_CLOSE):
            self._prose = 0
        else:
            self._prose += 1
        return Loop("inter_tool_prose") if self._prose >= self.settings.inter_tool_prose else None
