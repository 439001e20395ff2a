"""One raw value as JSON. A string streams; a value of another type waits for its end."""

from weir_postprocess.calls.parser import INVALID, parsed, quoted
from weir_postprocess.calls.schema import STRING, type_name

_WORDS = {"true": "boolean", "false": "boolean", "null": "null"}
_FIRST = {"{": {"object"}, "[": {"array"}} | {char: {"integer", "number"} for char in "-0123456789"}
# Some templates print earlier calls' values with Python's `str`, and the model imitates them.
_SPELLINGS = {"true": "true", "false": "false", "null": "null", "none": "null"}


class ValueParser:
    """One framing newline a side is dropped: always if `framed`, else if the value starts with one."""

    def __init__(self, types: frozenset[str], framed: bool) -> None:
        self._types = types
        self._framed = framed
        self._at_start = True
        # A newline at the end waits, since it may be the framing one.
        self._newline = ""
        self._parts: list[str] = []
        self._streaming = False

    def read(self, text: str) -> str:
        text = self._unframed(text)
        if self._streaming or not text:
            return quoted(text)[1:-1]
        self._parts.append(text)
        if "string" not in self._types or self._may_be_other():
            return ""
        self._streaming = True
        return quoted("".join(self._parts))[:-1]

    def end(self) -> str:
        if self._streaming:
            return '"'
        text = "".join(self._parts)
        return self._converted(text.strip()) or quoted(text)

    def _unframed(self, text: str) -> str:
        if self._at_start and text.startswith("\n"):
            self._framed, text = True, text[1:]
        self._at_start = False
        if not self._framed or not text:
            return text
        whole = self._newline + text
        self._newline = "\n" if text.endswith("\n") else ""
        return whole.removesuffix("\n")

    def _may_be_other(self) -> bool:
        if first := _FIRST.get(self._parts[0][0]):
            return not self._types.isdisjoint(first)
        text = "".join(self._parts)
        return any(word.startswith(text) and kind in self._types for word, kind in _WORDS.items())

    def _converted(self, text: str) -> str | None:
        if "string" not in self._types:
            text = _SPELLINGS.get(text.lower(), text)
        value = parsed(text)
        if value is INVALID:
            return None
        if isinstance(value, float) and value.is_integer() and "number" not in self._types:
            value, text = int(value), str(int(value))
        kind = type_name(value)
        fits = kind in self._types - STRING or (kind == "integer" and "number" in self._types)
        # Where no string is allowed, null or a quoted string cannot be meant as raw text.
        return text if fits or (kind in ("null", "string") and "string" not in self._types) else None
