"""Bytes become text here, once."""

from codecs import utf_8_decode

from weir_formats.spans import Kind
from weir_postprocess.stage import CONTENT, Stage


class Decode:
    """A character that the end of the output cuts off is never sent."""

    def __init__(self, first: Stage) -> None:
        self._next = first
        # The start of a character, and the sort of span that it began in.
        self._partial = b""
        self._partial_in: tuple[Kind, bool] = (CONTENT, False)

    def passes(self, kind: Kind, data: bytes, code: bool) -> bool:
        text, _ = utf_8_decode(data, "replace", False)
        return bool(text) and not self._partial and self._next.passes(kind, text, code)

    def push(self, kind: Kind, data: bytes, code: bool = False) -> None:
        if self._partial:
            if self._partial_in == (kind, code):
                data = self._partial + data
            else:
                broken = self._partial.decode(errors="replace")
                self._next.push(self._partial_in[0], broken, self._partial_in[1])
            self._partial = b""
        text, used = utf_8_decode(data, "replace", False)
        if used < len(data):
            self._partial, self._partial_in = data[used:], (kind, code)
        if text or not data:
            self._next.push(kind, text, code)
