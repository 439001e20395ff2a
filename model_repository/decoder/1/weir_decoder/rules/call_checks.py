"""Lets the model write its calls freely, and has a faulty one written again under a grammar."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from weir_decoder.grammar.interface import CallGrammar, Grammar, Grammars
from weir_decoder.rules.answer_form import AnswerForm
from weir_decoder.rules.grammar import FollowGrammar
from weir_decoder.rules.output import end_of
from weir_decoder.rules.rule import UNLIMITED, Rewrite, RuleSetup, Verdict, Wait
from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.parser import CallParser
from weir_formats.arguments.parsers import parser_for
from weir_formats.arguments.syntax import ToolCall
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind, Span
from weir_formats.values.json_text import INVALID, has_repeated_key, in_open_string
from weir_protocol.deltas import CALL_SCHEMA, CALL_SYNTAX, UNKNOWN_TOOL

# Tokens between looks at an open call. A look reads all of it, so a long call gets one more for each so
# many bytes, for each so many values, and for each so many steps that its check took.
_STRIDE, _BYTES_A_TOKEN, _VALUES_A_TOKEN, _STEPS_A_TOKEN = 8, 2048, 32, 512
# Many calls have ended by then, and so need no look at all.
_FIRST_STRIDE = 16
# A block in which no call has started after this many tokens has none.
_LONGEST_LEAD = 32
# A call that has gone on for this many bytes outside its arguments has lost its way.
_LONGEST_ASIDE = 256
# By the keyword that an open call fails, the bytes withheld before it is given up. More text cannot meet the
# first three, and a listed value is short. With any other keyword, the call's end decides.
_PATIENCE = {"type": 0, "maxLength": 0, "additionalProperties": 0, "enum": 128, "const": 128}
# Where a string's text goes on, in a call as Weir would write it.
_HERE = "\U0010fffd"
# A quote, and then what no JSON has after a string.
_STRAY_QUOTE = re.compile(rb'(?<=[^\\])"(?= *[^\s,:\]}"]\Z)')


class CheckCalls(FollowGrammar):
    """It withholds a call, and releases it up to where it is sure to be completable.

    That is after the name, inside a string and at the end. So a rewrite never touches what was sent.
    """

    reason = CALL_SYNTAX

    def __init__(
        self, setup: RuleSetup, config: ParserConfig, grammars: Grammars, form: AnswerForm | None
    ) -> None:
        super().__init__(setup)
        self._form = form
        self._calls, self._grammars, self._tools = config.chat_format.calls, grammars, self.output.tools
        # How many of the output's `block_spans` have been read, and the index of the open call's first.
        self._read = 0
        self._call_at: int | None = None
        self._parser: CallParser | None = None
        # The offset after the block's opener, until the block has a call.
        self._block_start: int | None = None
        self._named = False
        self._next_look = 0
        # The offset by which the call had last got further, and its arguments' length then.
        self._progress = 0, 0
        # The open call as far as it was released, where that is inside a string.
        self._released: dict[str, Any] | None = None
        # The name, or all of the call, has been written again, which is done once.
        self._renamed = self._rewritten = False
        # Where that call, or its block, starts. A rewrite may go back further, into a call that is settled.
        self._faulty_from = -1

    def awake(self) -> bool:
        return True

    def quiet_for(self) -> int:
        if self.grammar or self.tracker.in_block:
            return self._next_look - len(self.output.tokens) - 1 if self._named and not self.grammar else 0
        return 0 if self.tracker.pending else UNLIMITED

    def see(self) -> Verdict | None:
        output, tracker, now = self.output, self.tracker, len(self.output.tokens)
        self.feed()
        if self._named and now < self._next_look and not output.markers:
            return None
        if verdict := self._check(output.block_spans[self._read :]):
            return verdict
        if (reason := self._distrust) and tracker.in_block and (verdict := self._take_over(reason)):
            return verdict
        if self._parser:
            return self._look(self._parser)
        if not tracker.in_block:
            self.grammar = self.grammar if tracker.pending else None
            may_open = tracker.pending and (self._calls.closes_thinking or not tracker.thinking)
            if not may_open:
                self.withhold_from = None
            elif self.withhold_from is None or output.markers:
                self.withhold_from = now
        elif self.withhold_from is None or (output.markers and self._block_start is None):
            self.withhold_from = now
        elif self._block_start is not None and now - self.withhold_from > _LONGEST_LEAD:
            return self._fault(CALL_SYNTAX)
        return None

    @property
    def _distrust(self) -> str:
        """Why a model that had to be made to start its call gets a grammar for all of it, if it does."""
        return self._form.reason if self._form and self._form.insisted else ""

    def _take_over(self, reason: str) -> Verdict | None:
        """With the grammar of the names, and then with the tool's. What was drawn since is judged again."""
        is_open = self._parser or self._block_start is not None
        can_return = self.withhold_from is not None and self.withhold_from < len(self.output.tokens)
        return self._fault(reason) if is_open and can_return else None

    def see_eos(self) -> Verdict | None:
        last = self.tracker.spans_if_ended() if self.tracker.pending else []
        if not (self.tracker.in_block or any(span.kind is Kind.BLOCK_OPEN for span in last)):
            return None
        # The turn ends here or is rewound, so the log may run ahead of the tracker.
        spans, end = self.output.block_spans, len(self.output.text)
        spans += last
        if verdict := self._check(spans[self._read :]):
            return verdict
        whole = self._parser and self._parser.whole_without_closer()
        kinds = [*[Kind.NAME_END, Kind.CALL_END] * bool(whole), Kind.BLOCK_CLOSE]
        return self._check([Span(kind, b"", end) for kind in kinds])

    def _check(self, spans: Sequence[Span]) -> Verdict | None:
        for span in spans:
            kind, parser = span.kind, self._parser
            if kind is Kind.BLOCK_OPEN:
                self._block_start = end_of(span)
            elif kind is Kind.CALL_START or kind is Kind.BLOCK_CLOSE:
                # A call that never ended, or a block with none.
                broken = parser or (kind is Kind.BLOCK_CLOSE and self._block_start is not None)
                if broken and (verdict := self._fault(CALL_SYNTAX)):
                    return verdict
                if parser or kind is Kind.BLOCK_CLOSE:
                    self._leave_call()
                if kind is Kind.CALL_START:
                    self._call_at, self._progress = self._read, (span.start, 0)
                    self._parser = parser_for(self._calls.syntax, self._tools.schemas)
            elif parser:
                parser.read_span(span)
                if kind is Kind.CALL_END:
                    if (fault := self._fault_of(parser)) and (verdict := self._fault(fault)):
                        return verdict
                    self._leave_call()
            self._read += 1
        return None

    def _leave_call(self) -> None:
        if not self._settled():
            self.grammar, self._renamed, self._rewritten = None, False, False
        self._call_at = self._parser = self._block_start = self._released = None
        self._named = False

    def _settled(self) -> bool:
        """Whether the open call or block, if any, is only read again on the way to a faulty one."""
        return self._open_from() < self._faulty_from

    def _open_from(self) -> int:
        if self._block_start is not None:
            return self._block_start
        return -1 if self._call_at is None else self._call_start()

    def _fault_of(self, call: CallParser) -> str | None:
        """Of a call that has ended."""
        if call.name.encode() not in self._tools.callable:
            return UNKNOWN_TOOL if call.name else CALL_SYNTAX
        if not call.can_be_run():
            return CALL_SYNTAX
        if call.name in self._tools.enforced and (
            call.left_out_members
            or has_repeated_key(call.arguments)
            or self._tools.check(call.name, call.arguments).fault
        ):
            return CALL_SCHEMA
        return None

    def _look(self, call: CallParser) -> Verdict | None:
        """At a call that is still open: whether it has gone wrong already, or can be released so far."""
        now = len(self.output.tokens)
        if self.withhold_from is None:
            self.withhold_from = now
        if not call.name:
            is_cut = now >= self.setup.max_tokens and self.withhold_from < now and not call.in_argument
            return self._fault(CALL_SYNTAX) if is_cut else self._check_progress(call, 0)
        if not self._named:
            if call.name.encode() not in self._tools.callable and (verdict := self._fault(UNKNOWN_TOOL)):
                return verdict
            self._named, self._next_look = True, now + (0 if self._distrust else _FIRST_STRIDE)
            # The grammar that chose the name must not decide how the arguments are written.
            self.grammar = self.grammar if self._rewritten or self._settled() else None
            if self._has_usual_head(call):
                self.withhold_from = now
            return None
        arguments = call.arguments
        self._next_look = now + _STRIDE + len(arguments) // _BYTES_A_TOKEN
        self._next_look += arguments.count('",') // _VALUES_A_TOKEN
        so_far = in_open_string(arguments)
        if (
            verdict := self._fault(CALL_SYNTAX)
            if so_far is INVALID
            else self._check_progress(call, len(arguments))
        ):
            return verdict
        if self._rewritten and not self.grammar and not self._settled():
            self.withhold_from = now
        elif isinstance(so_far, dict) and not self.tracker.pending:
            if not (keyword := self._fault_so_far(call.name, so_far, len(arguments))):
                self.withhold_from, self._released = now, so_far
            elif len(self.output.text) - self.output.offsets[self.withhold_from] > _PATIENCE.get(
                keyword, UNLIMITED
            ):
                return self._fault(CALL_SCHEMA)
        return None

    def _fault_so_far(self, name: str, arguments: dict[str, Any], characters: int) -> str | None:
        if name not in self._tools.enforced:
            return None
        spent = self._tools.allowance.spent
        found = self._tools.schemas[name].check_arguments(arguments, characters, unfinished=True)
        self._next_look += (self._tools.allowance.spent - spent) // _STEPS_A_TOKEN
        return found.fault

    def _check_progress(self, call: CallParser, length: int) -> Verdict | None:
        end = len(self.output.text)
        if length != self._progress[1] or call.in_argument:
            self._progress = end, length
        return self._fault(CALL_SYNTAX) if end - self._progress[0] > _LONGEST_ASIDE else None

    def _has_usual_head(self, call: CallParser) -> bool:
        """Whether the call starts as Weir would write it, so that a grammar is sure to take that start."""
        usual = self._calls.syntax.write(ToolCall("", call.name, {})).encode()
        written = self._lead(listed=False) + self.output.text[self._call_start() :]
        return b"".join(usual.split()).startswith(b"".join(written.split()))

    def _call_start(self) -> int:
        assert self._call_at is not None
        return self.output.block_spans[self._call_at].start

    def _lead(self, listed: bool = True) -> bytes:
        """What the grammar of a block takes before a call's first span."""
        syntax = self._calls.syntax
        opener = syntax.call_open if isinstance(syntax, JsonObject) else ""
        return ("[" * (listed and self._calls.listed) + opener).encode()

    def _fault(self, reason: str) -> Verdict | None:
        """None if the call cannot be written again. Postprocess then reports it."""
        name = self._parser.name if self._parser else ""
        tool = name if name.encode() in self._tools.callable else None
        if self.withhold_from is None or self._settled() or (self._rewritten if tool else self._renamed):
            return None
        return Wait(self._grammars.for_block(tool), partial(self._rewrite, tool, reason))

    def _rewrite(self, tool: str | None, reason: str, compiled: CallGrammar) -> Rewrite:
        index, output, grammar = self.withhold_from, self.output, compiled.grammar
        assert index is not None
        kept, insist = output.offsets[index], partial(self._insist, tool, reason, self._open_from())
        for start, lead in self._starts(tool, kept):
            grammar.restart()
            if grammar.advance(lead + output.text[start:kept]):
                start = max(start, kept)
                script = self._script_for(grammar, start, kept, reason)
                return Rewrite(index, partial(insist, compiled, start, script))
        return Rewrite(index, partial(insist, None, kept, b""))

    def _starts(self, tool: str | None, kept: int) -> Iterator[tuple[int, bytes]]:
        """Places from which the grammar might take the output, each with what it must be given first."""
        if self._block_start is not None and not (self._parser and self._parser.name):
            yield self._block_start, b""
        if self._call_at is not None:
            yield self._call_start(), self._lead()
        if tool and not self._released and self._call_start() < kept:
            # The name was released, with more white space around it than a grammar takes.
            yield (
                kept,
                self._lead() + re.sub(rb"(\s)\s+", rb"\1", self.output.text[self._call_start() : kept]),
            )
        if tool and self._released:
            # What was released has a slip. The grammar gets the same arguments, without it.
            for arguments in self._released, _without_markup(self._released):
                usual = self._calls.syntax.write(ToolCall("0", tool, _going_on(arguments)))
                yield kept, ("[" * self._calls.listed + usual.partition(_HERE)[0]).encode()

    def _script_for(self, grammar: Grammar, start: int, kept: int, reason: str) -> bytes:
        """The output from `kept` that stays as it is, and the backslash that a quote in a string lacks.

        Under the mask alone that quote would end the string, and the call would look right.
        """
        text = bytes(self.output.text[start:])
        if reason == CALL_SYNTAX and isinstance(self._calls.syntax, JsonObject | JsonArguments):
            end = grammar.accepts(text) + 1
            if end <= len(text) and (quote := _STRAY_QUOTE.search(b" " + text[:end])):
                mended = text[: quote.start() - 1] + b'\\"'
                if grammar.accepts(mended) == len(mended):
                    return bytes(self.output.text[kept:start]) + mended
        return bytes(self.output.text[kept:start])

    def _insist(
        self,
        tool: str | None,
        reason: str,
        since: int,
        compiled: CallGrammar | None,
        start: int,
        script: bytes,
    ) -> None:
        self.reason, self._renamed, self._rewritten = reason, True, tool is not None
        self._faulty_from = since
        if compiled:
            self.follow(compiled.grammar, start, script)
            for keyword in compiled.relaxed:
                self.output.report("schema_relaxed", keyword)

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        # A parser changes in place, so it reads the open call again.
        if self._call_at is not None:
            self._parser = parser_for(self._calls.syntax, self._tools.schemas)
            for span in self.output.block_spans[self._call_at + 1 : self._read]:
                self._parser.read_span(span)


def _without_markup(value: Any) -> Any:
    """A grammar would end a raw string at a quote or a tag that the tracker has read as text."""
    if isinstance(value, dict):
        return {key: _without_markup(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_without_markup, value))
    return re.sub("['\"<]", "_", value) if isinstance(value, str) else value


def _going_on(value: Any) -> Any:
    """The arguments so far, with a mark at the end of their last string."""
    if isinstance(value, dict):
        last = next(reversed(value))
        return value | {last: _going_on(value[last])}
    return [*value[:-1], _going_on(value[-1])] if isinstance(value, list) else value + _HERE
