"""Follows quotations across lines, and over the calls in them, whose own marks count for nothing."""

import re
from itertools import chain
from typing import NamedTuple

from weir_formats.markers import any_of
from weir_formats.tracking.markdown import CodeState
from weir_formats.tracking.mentions import INK, is_inch_mark
from weir_formats.tracking.modes import Table
from weir_formats.tracking.quoted_calls import QuotedCall

# The marks that open a quotation, with those that close it.
_PAIRS = {
    **{pair[0]: tuple(pair[1:]) for pair in ("“”", "„“”", "””", "‘’", "‚‘’", "«»", "»«", "‹›", "´´")},
    **{pair[0]: tuple(pair[1:]) for pair in ("「」", "『』", "＂＂")},
    **{f"<{tag}>": (f"</{tag}>",) for tag in ("code", "pre", "blockquote")},
    "<!--": ("-->",),
    "~~": ("~~",),
    '\\"': ('\\"',),
}
# Any other mark is its own closer.
_CLOSERS = {opener.encode(): tuple(map(str.encode, closers)) for opener, closers in _PAIRS.items()}
# Before a space, these point to the next step of a path, or close a quotation whose start was missed.
_TWO_WAY = ("»".encode(), "”".encode())
_LINE_END = b"\n"
_MARK = re.compile(
    # The weak ones stand inside words too, where they mean nothing.
    rb"(?P<weak>'(?!'')|\*+|_+|\xe2\x80\x99|\xc2\xb4)|"
    rb"""(?P<fence>`{3,}|~{3,})|(?P<escape>\\['\\])|`+|\n|"{3}|'{3}|"|%s"""
    % any_of({*_PAIRS, *chain(*_PAIRS.values())}).encode()
)
_BEFORE_OPENER = re.compile(rb"[\s(\[{=:,|>*_\x80-\xff]?")


class Quotation(NamedTuple):
    """A summary of the text since the last real marker. It never changes, so saving it costs nothing."""

    # How far the output has been read.
    scanned: int = 0
    # The mark that opened the quotation, if one is open. A newline stands for one that ends with its line.
    mark: bytes = b""
    # Offsets: the end of that mark, and of the last call since.
    start: int = 0
    call_end: int = 0
    call: QuotedCall | None = None
    # The mark is often something else, so it is trusted only within its line, or once it holds a call.
    weak: bool = False
    # How many quotations with the same mark are open inside it.
    nested: int = 0
    in_fence: bool = False

    def is_certain(self, output: bytearray) -> bool:
        """Whether a call that comes next is quoted even if the quotation never closes."""
        if self.call:
            return self.call.whole
        if self.call_end:
            return self.mark == _LINE_END or not INK.search(output, self.call_end)
        # After a word or a full stop, the mark may be the end of a quotation whose start was missed.
        return (
            bool(self.mark) and self.start == len(output) and _may_open(output, self.start - len(self.mark))
        )

    def caught_up(self, output: bytearray, code: CodeState, table: Table) -> tuple["Quotation", CodeState]:
        """Reads each byte once. Returns Markdown's state too, which differs from `code` after a call."""
        state = self
        if self.call:
            call = self.call.caught_up(output, table)
            if call.mode:
                return self._replace(call=call), code
            end = call.scanned
            while output[end - 1 : end].isspace():
                end -= 1
            state = self._replace(scanned=end, call_end=end, call=None)
            # To Markdown, the call is one word.
            code, _ = call.code.read(b"?" + output[end:])
        for found in _MARK.finditer(output, state.scanned):
            if not _is_text(found):
                state = state._after(found, output)
        return state._replace(scanned=len(output), in_fence=state.in_fence and code.inside), code

    def to_end_of_line(self) -> "Quotation":
        """A marker here is quoted. With no mark before it, its margin quotes it and the rest of its line."""
        return self if self.mark else self._replace(mark=_LINE_END, start=self.scanned)

    def with_call(self, start: int, code: CodeState) -> "Quotation":
        """A call's body starts there."""
        mark = b"`" * code.inline_ticks or self.to_end_of_line().mark
        return self._replace(mark=mark, call=QuotedCall(start, code), weak=False)

    def _after(self, found: re.Match[bytes], output: bytearray) -> "Quotation":
        mark, (at, end) = bytes(found[0]), found.span()
        if mark in _CLOSERS.get(self.mark, (self.mark,)) and (self.mark == _LINE_END or not self.in_fence):
            if mark == b'"' and output[at - 1 : at] == b" " and output[end : end + 1].isalnum():
                return self._replace(nested=self.nested + 1)
            return self._replace(nested=self.nested - 1) if self.nested else Quotation(in_fence=self.in_fence)
        if found["fence"] or self.in_fence:
            # Three backticks in mid-line may have opened the quotation itself.
            ends = mark == self.mark
            return Quotation() if ends else self._replace(in_fence=self.in_fence != bool(found["fence"]))
        if self.mark:
            return Quotation() if self.weak and mark == _LINE_END and at > self.start else self
        if mark[:1] in b"*_":
            opens = _may_open(output, at) and not output[end : end + 1].isspace()
        elif mark in _TWO_WAY:
            opens = not output[end : end + 1].isspace()
        elif mark[:1] == b"'":
            opens = _may_open(output, at)
        else:
            opens = (
                mark in _CLOSERS or mark[:1] == b"`" or (mark[:1] == b'"' and not is_inch_mark(output, at))
            )
        return Quotation(mark=mark, start=end, weak=bool(found["weak"])) if opens else self


def _may_open(output: bytearray, at: int) -> bool:
    return bool(_BEFORE_OPENER.fullmatch(output, max(at - 1, 0), at))


def _is_text(found: re.Match[bytes]) -> bool:
    text, (at, end) = found.string, found.span()
    in_word = text[at - 1 : at].isalnum() and text[end : end + 1].isalnum()
    return bool(found["escape"] or (found["weak"] and in_word))


def may_close_quotation(text: bytes, start: int) -> bool:
    """Whether it has a mark from there on, whatever comes after it."""
    marks = _MARK.finditer(text + b"x", start)
    return any(found[0] != _LINE_END and not _is_text(found) for found in marks)
