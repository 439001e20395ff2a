"""What every way of writing a call provides to the tracker and the prompt."""

import json
import re
from collections.abc import Container, Sequence
from typing import Any

from msgspec import Struct

from weir_formats.markers import ID, TAG, Marker, filled, id_pattern, is_distinct, tags_in
from weir_formats.tool_names import ToolNames, tagged_name
from weir_formats.tracking.blocks import Block
from weir_formats.tracking.lookahead import Lookahead
from weir_formats.tracking.modes import Table

QUOTES = (b'"', b"'")
NAME_BYTES = re.compile(rb"[\w.:/@$-]*")
_WORDS_AT_END = re.compile(r"""[\w.:\s"']*\Z""")
_LONGEST_HEAD = 1024


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: dict[str, Any]


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class CallSyntax(
    Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="style"
):
    @property
    def first_characters(self) -> str:
        """Those with which a call may start. None if it starts with its name."""
        raise NotImplementedError

    @property
    def margins(self) -> tuple[str, str]:
        """The white space that Weir writes after a block's opener and before its closer."""
        return "", ""

    @property
    def inner_pairs(self) -> list[tuple[str, str]]:
        """The markers inside a call that show, outside one, that its opener was left out."""
        return []

    @property
    def strays(self) -> list[str]:
        """Other markers that mean nothing outside a call."""
        return []

    def write(self, call: ToolCall) -> str:
        raise NotImplementedError

    def modes(self, block: Block) -> Table:
        """The tracker's modes from `block`, which follows an opener, to `after call`."""
        raise NotImplementedError

    def any_call_follows(self, ahead: Lookahead) -> bool:
        """Whether a call, to whatever tool, starts here."""
        raise NotImplementedError

    def call_follows(self, ahead: Lookahead, names: ToolNames, closers: Sequence[bytes], sure: bool) -> bool:
        """Whether a call to one of these tools starts here. With `sure`, what comes later cannot undo it."""
        raise NotImplementedError


class NamedCall(CallSyntax, frozen=True, kw_only=True):
    """A call that starts with a head, in which its name and perhaps its `{id}` stand between markers."""

    name_open: Marker = ""
    name_close: Marker = ""
    call_close: Marker = ""

    @property
    def name_start(self) -> str:
        """The marker that starts a call. Models vary the words and quotes between it and the name."""
        return _WORDS_AT_END.sub("", self.name_open.partition(ID)[0]).strip()

    @property
    def name_end(self) -> str:
        """The marker that ends the head."""
        text = self.name_close.strip()
        return tags[-1] if (tags := TAG.findall(text)) and text.endswith(tags[-1]) else text[-1:]

    @property
    def first_characters(self) -> str:
        return self.name_start[:1]

    @property
    def inner_pairs(self) -> list[tuple[str, str]]:
        closers = tags_in(self.call_close)
        return [(self.name_start, closers[-1])] if closers and is_distinct(self.name_start) else []

    @property
    def not_in_names(self) -> str:
        """The characters that would end a name, besides angle brackets and double quotes."""
        return ""

    @property
    def _before_name(self) -> str:
        return self.name_open.strip().removeprefix(self.name_start).strip(" \t\r\n\"'")

    def head(self, call: ToolCall) -> str:
        return filled(f"{self.name_open}{{name}}{self.name_close}", call.name, call.id)

    def name_in(self, head: str, declared: Container[str]) -> str:
        """The name in the text between `name_start` and `name_end`, or none if that is no head."""
        after = self.name_close.strip().removesuffix(self.name_end).strip().lstrip("\"'")
        pattern = f"(?:{id_pattern(self._before_name)})?(.*?)(?:{id_pattern(after)})?"
        found = len(head := head.strip()) <= _LONGEST_HEAD and re.fullmatch(pattern, head, re.DOTALL)
        name = found[1] if found else head
        # The model may write only the last mark of what comes before the name, as in `:f` for `call:f`.
        if name not in declared and (rest := name.removeprefix(self._before_name[-1:])) in declared:
            return rest
        # With no marker of its own before the name, the block's opener has taken the first quote.
        return tagged_name(name if self.name_start else name.rstrip('"'), declared)

    def any_call_follows(self, ahead: Lookahead) -> bool:
        if self.name_start:
            return bool(ahead.take(self.name_start.encode()))
        return bool(ahead.run(NAME_BYTES)) and self._head_ends(ahead)

    def call_follows(self, ahead: Lookahead, names: ToolNames, closers: Sequence[bytes], sure: bool) -> bool:
        if self.name_start and not ahead.take(self.name_start.encode()):
            return False
        _take_pattern(ahead, self._before_name)
        quoted = self.name_start and ahead.take(*QUOTES)
        if not names.take(ahead):
            return False
        if quoted:
            ahead.take(*QUOTES)
        return self._head_ends(ahead) and self._arguments_follow(ahead, closers)

    def _head_ends(self, ahead: Lookahead) -> bool:
        """Whether the rest of the head comes next, after a name."""
        close = self.name_close.strip()
        if self.name_close[:1].isspace():
            ahead.run()
        return _take_pattern(ahead, close.lstrip("\"'") if self.name_start else close)

    def _arguments_follow(self, ahead: Lookahead, closers: Sequence[bytes]) -> bool:
        return True


def _take_pattern(ahead: Lookahead, pattern: str) -> bool:
    for at, part in enumerate(pattern.split(ID)):
        if at:
            ahead.run(NAME_BYTES)
        if part and not ahead.take(part.encode()):
            return False
    return True
