"""Calls that are one JSON object, and calls whose arguments are one."""

import re
from collections.abc import Container, Sequence
from typing import Annotated

from msgspec import Meta

from weir_formats.arguments.syntax import QUOTES, CallSyntax, NamedCall, ToolCall, as_json
from weir_formats.markers import SPACE, Marker, NeededMarker, pieces_of, tags_in
from weir_formats.spans import Kind
from weir_formats.tool_names import ToolNames
from weir_formats.tracking.blocks import Block, in_call, string_moves
from weir_formats.tracking.lookahead import Lookahead
from weir_formats.tracking.modes import Mode, Move, Table

_DEEPER = dict.fromkeys("{[", Move(Kind.VALUE, "nested", nesting=1))
_PLAIN_VALUE = re.compile(rb'[\w" -]*')
_FIRST_WORD = re.compile(r"[^\s<\[]*(?=(?: \w+)? ?[<\[])")


def _nested(block: Block, last: Move) -> Table:
    """Inside brackets. `last` is the move of the one that closes them all."""
    moves = dict.fromkeys("}]", Move(Kind.VALUE, "nested", nesting=-1, outermost=last))
    moves['"'] = Move(Kind.VALUE, "nested string")
    string = string_moves(Kind.VALUE, "nested string", Move(Kind.VALUE, "nested"))
    return {
        "nested": in_call(Kind.VALUE, block.ends() | moves | _DEEPER),
        "nested string": in_call(Kind.VALUE, string, quoted=True),
    }


class JsonObject(CallSyntax, frozen=True, kw_only=True, tag="json_object"):
    """`{"name": "f", "arguments": {"n": 3}}`"""

    name_key: NeededMarker = "name"
    arguments_key: NeededMarker = "arguments"
    # Other members, such as an id, that the template writes before the name and after the arguments.
    leading: Annotated[tuple[Marker, ...], Meta(max_length=8)] = ()
    trailing: Annotated[tuple[Marker, ...], Meta(max_length=8)] = ()
    # Around each call, where a block holds several.
    call_open: Marker = ""
    call_close: Marker = ""

    @property
    def first_characters(self) -> str:
        return "{["

    @property
    def strays(self) -> list[str]:
        return tags_in(self.call_open, self.call_close)

    @property
    def margins(self) -> tuple[str, str]:
        return "\n", "\n"

    def write(self, call: ToolCall) -> str:
        members: dict[str, object] = {self.name_key: call.name, self.arguments_key: call.arguments}
        members = self._others(self.leading, call) | members | self._others(self.trailing, call)
        return f"{self.call_open}{as_json(members)}{self.call_close}"

    def _others(self, keys: Sequence[str], call: ToolCall) -> dict[str, object]:
        return {key: "function" if key == "type" else call.id for key in keys}

    def modes(self, block: Block) -> Table:
        value_end = Move(Kind.VALUE, "call", then=Kind.VALUE_END)
        members = {
            '"': Move(Kind.KEY_START, "key"),
            ":": Move(Kind.VALUE_START, "value"),
            "}": Move(Kind.CALL_END, "after call"),
        }
        value = dict.fromkeys(",}", Move(None, "call", (Kind.VALUE_END,)))
        value['"'] = Move(Kind.VALUE, "string")
        # With no closer to wait for, a bracket or a backtick more likely starts prose.
        filler = ",[]}`" if block.closers else ",;]}"
        return (
            block.between_calls("{", "call", filler, [self.call_open, self.call_close])
            | _nested(block, value_end)
            | {
                "call": in_call(Kind.FILLER, block.ends(Kind.CALL_END) | members),
                "key": in_call(Kind.KEY, string_moves(Kind.KEY, "key", Move(Kind.FILLER, "call"))),
                "value": in_call(Kind.VALUE, block.ends() | value | _DEEPER),
                "string": in_call(Kind.VALUE, string_moves(Kind.VALUE, "string", value_end)),
            }
        )

    def any_call_follows(self, ahead: Lookahead) -> bool:
        if ahead.take(b"```json"):
            ahead.run()
        return self._opens_object(ahead) and bool(ahead.take(*QUOTES))

    def call_follows(self, ahead: Lookahead, names: ToolNames, closers: Sequence[bytes], sure: bool) -> bool:
        if not self._opens_object(ahead):
            return False
        if not sure and _take_key(ahead, self.arguments_key):
            return True
        while _take_key(ahead, *self.leading, "type"):
            ahead.run(_PLAIN_VALUE)
            ahead.run()
            if not ahead.take(b","):
                return False
        if not (
            _take_key(ahead, self.name_key) and ahead.take(b'"') and names.take(ahead) and ahead.take(b'"')
        ):
            return False
        if not sure:
            return True
        ahead.run()
        return bool(ahead.take(b",")) and _take_key(ahead, self.arguments_key, "arguments", "parameters")

    def _opens_object(self, ahead: Lookahead) -> bool:
        for piece in ("[", *pieces_of(self.call_open)):
            if ahead.take(piece.encode()):
                ahead.run()
        if not ahead.take(b"{"):
            return False
        ahead.run()
        return True


def _take_key(ahead: Lookahead, *keys: str) -> bool:
    """Moves to the value of any of these keys."""
    ahead.run()
    if not ahead.take(*(as_json(key).encode() for key in keys)):
        return False
    ahead.run()
    ahead.take(b":")
    ahead.run()
    return True


class JsonArguments(NamedCall, frozen=True, kw_only=True, tag="json_arguments"):
    """`f[ARGS]{"n": 3}`"""

    # What a model may write in place of `name_close`.
    other_name_closes: Annotated[tuple[Marker, ...], Meta(max_length=16)] = ()

    @property
    def name_end(self) -> str:
        """The head goes on up to the arguments' brace."""
        return ""

    @property
    def not_in_names(self) -> str:
        return "{"

    @property
    def strays(self) -> list[str]:
        return tags_in(self.name_close, self.call_close, *self.other_name_closes)

    def write(self, call: ToolCall) -> str:
        return f"{self.head(call)}{as_json(call.arguments)}{self.call_close}"

    def name_in(self, head: str, declared: Container[str]) -> str:
        if name := super().name_in(head, declared):
            return name
        # Another marker than the template's may follow the name.
        if word := _FIRST_WORD.match(head.strip()):
            return super().name_in(word[0], declared)
        return next((first for first in head.split()[:1] if first in declared), "")

    def modes(self, block: Block) -> Table:
        no_arguments = Move(None, "after call", (Kind.NAME_END, Kind.CALL_END))
        name = block.ends() | dict.fromkeys([*block.closers, *tags_in(self.call_close)], no_arguments)
        # A closer, such as a fence, may be part of the head too.
        name = {marker: move for marker, move in name.items() if marker not in self.name_close}
        name["{"] = Move(Kind.VALUE, "nested", (Kind.NAME_END, Kind.VALUE_START), nesting=1)
        # A header ends with no brace after it in a message to a built-in tool, which takes code or a query.
        name[block.header_end] = Move(Kind.NAME, "arguments", then=Kind.NAME_END)
        text = (SPACE, Move(None, "text", (Kind.VALUE_START,)))
        brace = {"{": Move(Kind.VALUE, "nested", (Kind.VALUE_START,), nesting=1)}
        return (
            block.between_calls(self.name_start, "name", layout=[self.call_close])
            | _nested(block, Move(Kind.VALUE, "after call", then=Kind.CALL_END))
            | {
                "name": in_call(Kind.NAME, name),
                "arguments": Mode(Kind.FILLER, block.ends() | brace, in_call=True, only=text),
                "text": in_call(Kind.VALUE, block.ends()),
            }
        )

    def _head_ends(self, ahead: Lookahead) -> bool:
        start = ahead.position
        if super()._head_ends(ahead):
            ahead.run()
            return ahead.peek() == b"{"
        ahead.position = start
        return bool(ahead.take(*(close.encode() for close in self.other_name_closes)))
