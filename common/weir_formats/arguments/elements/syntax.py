"""Calls whose arguments are nested elements."""

from weir_formats.arguments.syntax import NamedCall, ToolCall, as_json
from weir_formats.markers import NeededMarker
from weir_formats.spans import Kind
from weir_formats.tracking.blocks import Block, in_call
from weir_formats.tracking.modes import Move, Table


class Elements(NamedCall, frozen=True, kw_only=True, tag="elements"):
    """`§<invoke name="f">§<n>3§</n>§</invoke>`. Text holds no `key_open`, so nothing is escaped."""

    # A key stands between either of the first two and the third.
    key_open: NeededMarker
    end_open: NeededMarker
    key_close: NeededMarker = ">"
    # The key of a list's members.
    item: NeededMarker = "item"

    def __post_init__(self) -> None:
        if not (self.name_start and self.name_end and self.call_close):
            raise ValueError("name_open, name_close and call_close must be markers")

    @property
    def margins(self) -> tuple[str, str]:
        return "\n", "\n"

    @property
    def inner_pairs(self) -> list[tuple[str, str]]:
        return [(self.name_open, self.call_close)]

    def write(self, call: ToolCall) -> str:
        return f"{self.head(call)}{self._content(call.arguments)}{self.call_close}"

    def _content(self, value: object) -> str:
        if not isinstance(value, dict | list):
            return value if isinstance(value, str) else as_json(value)
        members = value.items() if isinstance(value, dict) else [(self.item, item) for item in value]
        return "".join(
            f"{self.key_open}{key}{self.key_close}{self._content(item)}{self.end_open}{key}{self.key_close}"
            for key, item in members
        )

    def modes(self, block: Block) -> Table:
        broken = block.ends()
        call = {
            self.key_open: Move(Kind.KEY_START, "key"),
            self.end_open: Move(Kind.LAYOUT, "end tag"),
            self.call_close: Move(Kind.CALL_END, "after call"),
            self.name_start: Move(None, "block", (Kind.CALL_END,)),
        }
        value = {
            self.key_open: Move(Kind.VALUE, "value", nesting=1),
            self.end_open: Move(Kind.VALUE, "value", nesting=-1, outermost=Move(Kind.VALUE_END, "end tag")),
        }
        return block.between_calls(self.name_start, "name") | {
            "name": in_call(Kind.NAME, broken | {self.name_end: Move(Kind.NAME_END, "call")}),
            "call": in_call(Kind.FILLER, block.ends(Kind.CALL_END) | call),
            "key": in_call(Kind.KEY, broken | {self.key_close: Move(Kind.VALUE_START, "value", nesting=1)}),
            "value": in_call(Kind.VALUE, value),
            "end tag": in_call(Kind.LAYOUT, broken | {self.key_close: Move(Kind.LAYOUT, "call")}),
        }
