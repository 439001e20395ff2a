"""Calls in tags."""

from collections.abc import Sequence

from weir_formats.arguments.syntax import NamedCall, ToolCall, as_json
from weir_formats.markers import ID, SPACE, TAG, Marker, NeededMarker, filled
from weir_formats.spans import Kind
from weir_formats.tool_names import unquoted
from weir_formats.tracking.blocks import Block, in_call
from weir_formats.tracking.lookahead import Lookahead
from weir_formats.tracking.modes import Check, Mode, Move, Table

CDATA = ("<![CDATA[", "]]>")


class Tags(NamedCall, frozen=True, kw_only=True, tag="tagged"):
    """`<function=f><parameter=n>3</parameter></function>`"""

    key_open: NeededMarker
    key_close: NeededMarker
    value_open: Marker = ""
    value_close: NeededMarker
    # Where the model itself says that a value is raw text, this stands in for `value_open`.
    string_open: Marker = ""
    # The template puts a newline on each side of a value.
    framed: bool = False
    # A value's own first and last newline are part of it. A dialect's models add them out of habit.
    verbatim: bool = False
    # A value may stand in XML's `<![CDATA[` and `]]>`.
    cdata: bool = False

    def __post_init__(self) -> None:
        if not (self.key_start and self.key_close.strip() and self.value_close.strip()):
            raise ValueError("key_open, key_close and value_close must be markers")

    @property
    def key_start(self) -> str:
        """Models vary the quotes around keys, so a reader takes the quotes as part of them."""
        return self.key_open.rstrip('"').strip()

    @property
    def value_has_tag(self) -> bool:
        """The value's opener is a tag of its own, and not the rest of the key's."""
        return bool(TAG.fullmatch(self.value_open)) and not self.string_open

    @property
    def key_end(self) -> str:
        """The marker that ends a key, and whatever its tag says of the value."""
        if self.value_has_tag:
            return self.key_close
        text = self.key_close + self.value_open
        return tags[-1] if (tags := TAG.findall(text)) and text.endswith(tags[-1]) else text.strip()[-1]

    @property
    def value_stem(self) -> str:
        """The start of any tag that the value's closer would close, such as `<parameter`."""
        return self.value_close.replace("/", "").rstrip(">")

    @property
    def unmarked(self) -> bool:
        """The name stands bare after the block's opener."""
        return not (self.name_start or self.name_end)

    @property
    def margins(self) -> tuple[str, str]:
        return "\n" if self.name_start else "", "\n"

    @property
    def inner_pairs(self) -> list[tuple[str, str]]:
        call = (
            [(self.name_open.partition(ID)[0], self.call_close)]
            if self.name_start and self.call_close
            else []
        )
        if self.value_has_tag:
            return [*call, (self.key_open, self.key_close), (self.value_open, self.value_close)]
        return [*call, (self.key_open, self.value_close)]

    def write(self, call: ToolCall) -> str:
        lines = [self.head(call)]
        for key, value in call.arguments.items():
            raw = isinstance(value, str)
            text = value if raw else as_json(value)
            if self.framed or (text.startswith("\n") and not self.verbatim):
                text = f"\n{text}\n"
            opener = (raw and self.string_open) or filled(self.value_open, call_id="json")
            lines.append(f"{self.key_open}{key}{self.key_close}{opener}{text}{self.value_close}")
        return "\n".join(filter(None, [*lines, self.call_close]))

    def key_in(self, text: str) -> tuple[str, bool | None]:
        """The key in an argument's tag, and whether the tag says that its value is a string."""
        said = self.string_open.removesuffix(self.key_end).strip()
        if said and TAG.fullmatch(self.key_close):
            key, _, claim = text.partition(self.key_close)
            # The name of any other type, such as `string|null`, says less than the schema does.
            return unquoted(key), claim.strip() == said or (None if ID in self.value_open else False)
        key, found, claim = text.strip().rpartition(f" {said.partition('=')[0]}=")
        if not (said and found):
            return unquoted(text), None
        return unquoted(key), unquoted(claim) == unquoted(said.partition("=")[2])

    def modes(self, block: Block) -> Table:
        broken, whole = block.ends(), block.ends(Kind.CALL_END)
        key = {self.key_start: Move(Kind.KEY_START, "key")}
        value = Move(Kind.VALUE_START, "value")
        after_key = Move(Kind.FILLER, "after key") if self.value_has_tag else value
        table = {
            "key": in_call(Kind.KEY, broken | {self.key_end: after_key}),
            "after key": in_call(Kind.FILLER, broken | {self.value_open: value}),
            "value": in_call(Kind.VALUE, self._value_ends(block)),
        }
        ends = [self.key_start, self.call_close or next(iter(block.closers), "")]
        name = broken | dict.fromkeys(ends, Move(None, "call", (Kind.NAME_END,)))
        if self.name_end:
            name = broken | {self.name_end: Move(Kind.NAME_END, "call")}
        if self.call_close:
            call_ends = {
                self.call_close: Move(Kind.CALL_END, "after call"),
                self.name_start: Move(None, "block", (Kind.CALL_END,)),
            }
            call = in_call(Kind.FILLER, whole | key | call_ends)
        else:
            # The body has no closer of its own, so prose after a value ends it.
            prose = (SPACE + ",", Move(None, "answer", (Kind.CALL_END, Kind.BLOCK_CLOSE)))
            doubled = {self.value_close: Move(Kind.FILLER, "call")}
            call = Mode(Kind.FILLER, whole | key | doubled, in_call=True, only=prose)
        return (
            table
            | block.between_calls(self.name_start, "name")
            | {"name": in_call(Kind.NAME, name), "call": call}
        )

    def _value_ends(self, block: Block) -> dict[str, Move]:
        """All that may end a raw value, and the tags that bear on whether its closer does."""
        unclosed = Move(None, "call", (Kind.VALUE_END,))
        moves = {"</": Move(Kind.VALUE_END, "call", check=Check.OTHER_CLOSER)}
        for check, markers in (
            (Check.NESTED_TAG, [self.value_stem, self.key_open if self.value_has_tag else ""]),
            (Check.NESTED_CALL, [self.name_start] if self.name_start else block.openers[:1]),
            (Check.CALL_CLOSER, [self.call_close, *block.closers]),
        ):
            moves |= dict.fromkeys(markers, unclosed._replace(check=check))
        return moves | {self.value_close: Move(Kind.VALUE_END, "call", check=Check.VALUE_CLOSER)}

    def any_call_follows(self, ahead: Lookahead) -> bool:
        if not super().any_call_follows(ahead):
            return False
        return not self.unmarked or self._arguments_follow(ahead, ())

    def _arguments_follow(self, ahead: Lookahead, closers: Sequence[bytes]) -> bool:
        ahead.run()
        return bool(ahead.take(self.key_start.encode(), self.call_close.encode(), *closers))
