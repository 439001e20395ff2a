"""Turns a block's parts into calls.

After this stage a call is CALL_START with its name, VALUEs with its JSON, and CALL_END if it is whole.
A KEY_START after that says that it was not whole after all.
"""

import re

from weir_formats.arguments.json.syntax import JsonObject
from weir_formats.arguments.parser import CallParser
from weir_formats.arguments.parsers import parser_for
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.schema.validation import SYNTAX, Finding
from weir_formats.spans import Kind
from weir_formats.values.json_text import call_digest, parsed
from weir_postprocess.stage import CONTENT, REASONING, VALUE, Stage, StageContext

_LAYOUT = re.compile(r"</\w+>|```json")


class ToolCalls(Stage):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._form = context.parser_config.chat_format.calls
        self._syntax = self._form.syntax
        self._in_block = False
        # The block's text, until it yields a name.
        self._unnamed: list[str] = []
        self._call: CallParser | None = None
        self._announced = self._had_nameless = False
        self._count = 0
        # What stood in the block outside names, keys and values.
        self._filler: list[str] = []
        self._left_out_members = False
        # The last call ended at prose and not at a closer, so more of its arguments may follow.
        self._ended_by_prose = False

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return not self._in_block and self.next.passes(kind, text, code)

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        # Nearly all tokens take one of these two ways.
        if kind is VALUE and self._announced and (call := self._call):
            call.read(kind, text, code)
            fragment = call.take()
            self.next.push(VALUE if fragment else Kind.FILLER, fragment)
            return
        if not self._in_block:
            if kind is REASONING or kind is CONTENT:
                self.next.push(kind, text, code)
            else:
                self._outside(kind, text, code)
            return
        if self._unnamed:
            self._unnamed.append(text)
        if kind is Kind.FILLER:
            self._fill(text)
        if kind is Kind.BLOCK_CLOSE:
            no_closer = isinstance(self._syntax, Tags) and not (self._syntax.call_close or text)
            self._ended_by_prose = no_closer and not self._unnamed
            self._end_block()
        elif kind is Kind.CALL_START:
            self._report_unnamed()
            self._leave_unended(broken=True)
            self._call = parser_for(self._syntax, self.context.tools.schemas)
            self._announced = self._left_out_members = False
        elif self._call:
            self._read(self._call, kind, text, code)

    def close(self, natural: bool) -> None:
        if natural and self._call and self._call.whole_without_closer():
            self._read(self._call, Kind.NAME_END, "")
            self._read(self._call, Kind.CALL_END, "")
        if natural and self._in_block:
            self._end_block()
        elif self._unnamed:
            self.context.report("text_hidden", "call")
            self.next.push(Kind.BLOCK_OPEN, "")
        self._leave_unended(broken=False)
        self.next.close(natural)

    def _fill(self, text: str) -> None:
        self._filler.append(text)
        if "}" in text and not (self._call or self._unnamed) and isinstance(self._syntax, JsonObject):
            if not self._left_out_members:
                self.context.report("call_mended", "brace")
                return
            # The brace too many closed the arguments early, and the members after it were arguments.
            self._left_out_members = False
            self._not_whole_after_all()

    def _report_unnamed(self) -> None:
        """A call with no name is passed on as text only if its whole block has none."""
        self._had_nameless |= bool(self._call) and not self._announced
        if self._had_nameless and not self._unnamed:
            self._had_nameless = False
            self.context.report("text_hidden", "call")

    def _report_filler(self) -> None:
        filler, self._filler = "".join(self._filler), []
        if any(map(str.isalnum, _LAYOUT.sub("", filler))):
            self.context.report("text_hidden", "markup")

    def _outside(self, kind: Kind, text: str, code: bool) -> None:
        if kind is Kind.BLOCK_OPEN:
            self._in_block, self._unnamed = True, [text]
            if not (text or self._form.bare):
                self.context.report("call_mended", "no_opener")
            return
        if kind is Kind.ORPHAN and self._ended_by_prose:
            self._ended_by_prose = False
            self._not_whole_after_all()
        self.next.push(kind, text, code)

    def _read(self, call: CallParser, kind: Kind, text: str, code: bool = False) -> None:
        call.read(kind, text, code)
        if not call.name:
            return
        if not self._announced:
            self._announce(call)
        # Even a part that adds no JSON goes on, for the count of hidden tokens.
        fragment = call.take()
        self.next.push(Kind.VALUE if fragment else Kind.FILLER, fragment)
        if kind is Kind.CALL_END:
            self._call = None
            self._report_filler()
            if call.left_out_members:
                self.context.report("text_hidden", "markup")
            if call.can_be_run():
                self._left_out_members = call.left_out_members
                for mend in call.mends:
                    self.context.report("call_mended", mend)
                self.next.push(Kind.CALL_END, "")
            self._check(call)

    def _check(self, call: CallParser) -> None:
        context, arguments = self.context, call.arguments
        if not (tools := context.tools).callable:
            return
        fault, unchecked, _ = tools.check(call.name, arguments) if call.can_be_run() else Finding(SYNTAX)
        if fault:
            context.report("call_invalid", fault)
        elif unchecked:
            context.report("schema_relaxed", tools.field_of(call.name))
        if context.repeated_calls and call_digest(call.name, parsed(arguments)) in context.repeated_calls:
            context.report("call_repeated", "")
        context.end_call(valid=not fault)

    def _leave_unended(self, broken: bool) -> None:
        """A call that was cut off is not `broken`, and its reply's finish reason says enough."""
        call, self._call = self._call, None
        if not (call and self._announced and self.context.tools.callable):
            return
        if rest := call.take(last=True):
            self.next.push(VALUE, rest)
        if broken:
            self.context.report("call_invalid", SYNTAX)
        self.context.end_call(valid=False)

    def _not_whole_after_all(self) -> None:
        self.next.push(Kind.KEY_START, "")
        if calls := self.context.calls:
            self.context.report("call_invalid", SYNTAX)
            calls[-1] = calls[-1]._replace(outcome="invalid")

    def _announce(self, call: CallParser) -> None:
        # Only now is the opener known to be a marker.
        if self._unnamed:
            self.next.push(Kind.BLOCK_OPEN, "")
        self._announced, self._unnamed = True, []
        self._report_unnamed()
        self._count += 1
        # The decoder ends the turn after one call itself, unless it could not see that call.
        if self._count > 1 and not self.context.options.parallel_tool_calls:
            self.context.report("text_hidden", "call")
            raise self.cut("complete")
        if self._count > self.context.settings.tool_call_cap and self.context.guards.always("tool_call_cap"):
            raise self.cut("tool_call_cap")
        if self._form.id_form:
            self.next.push(Kind.CALL_ID, self._form.id_in(call.head, call.name))
        self.next.push(Kind.CALL_START, call.name)

    def _end_block(self) -> None:
        text = "".join(self._unnamed)
        if text:
            self._filler.clear()
        self._report_filler()
        self._report_unnamed()
        self._leave_unended(broken=True)
        self._in_block, self._unnamed, self._had_nameless = False, [], False
        self.next.push(CONTENT if text else Kind.BLOCK_CLOSE, text)
