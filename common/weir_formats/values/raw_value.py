"""One raw value as JSON. A string streams; a value of another type waits for its end."""

from weir_formats.schema.keywords import STRING
from weir_formats.schema.shapes import Shape
from weir_formats.values.coercion import coerced, fits
from weir_formats.values.json_text import INVALID, compact_json, parsed
from weir_formats.values.near_json import near_json

_WORDS = {"true": "boolean", "false": "boolean", "null": "null"}
_FIRST = {"{": {"object"}, "[": {"array"}} | {char: {"integer", "number"} for char in "-0123456789"}
# Some templates print earlier calls' values with Python's `str`, and the model imitates them.
_SPELLINGS = {"true": "true", "false": "false", "null": "null", "none": "null"}


class ValueParser:
    """One framing newline a side is dropped: always if `framed`, never if that is False.

    If it is None, they are dropped if the value starts with one.
    """

    def __init__(
        self, types: frozenset[str], shape: Shape, framed: bool | None, mends: dict[str, None]
    ) -> None:
        """What it mends is added to `mends`."""
        self._shape, self._mends = shape, mends
        self._types = types
        self._framed = framed
        self._at_start = True
        # A newline at the end waits, since it may be the framing one.
        self._newline = ""
        self._parts: list[str] = []
        self._streaming = False

    def read(self, text: str) -> str:
        if self._framed is not False:
            text = self._unframed(text)
        if self._streaming or not text:
            return compact_json(text)[1:-1]
        self._parts.append(text)
        if "string" not in self._types or self._may_be_other():
            return ""
        self._streaming = True
        return compact_json("".join(self._parts))[:-1]

    def end(self, closed: bool) -> str:
        """Without its own closer, a last newline belongs to the call's layout."""
        newline = self._newline if closed and not self._framed else ""
        if self._streaming:
            return compact_json(newline)[1:]
        text = "".join(self._parts) + newline
        return self._converted(text.strip()) or compact_json(text)

    def _unframed(self, text: str) -> str:
        if self._at_start and text.startswith("\n"):
            self._framed, text = True, text[1:]
        self._at_start = False
        if not text:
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
        """JSON for the value, unless it can only be a string."""
        may_be_string = "string" in self._types
        spelled = text if may_be_string else _SPELLINGS.get(text.lower(), text)
        value = parsed(spelled)
        if value is INVALID and not may_be_string and text.startswith(("{", "[", "(", "'")):
            value = near_json(text)
            spelled = "" if value is INVALID else compact_json(value)
        if value is INVALID:
            return None
        if isinstance(value, float) and value.is_integer() and "number" not in self._types:
            value, spelled = int(value), str(int(value))
        elif spelled != text:
            self._mends["near_json"] = None
        if isinstance(value, str | list | dict) and not (may_be_string and isinstance(value, str)):
            before = compact_json(value)
            value = coerced(value, self._shape)
            if (after := compact_json(value)) != before:
                spelled, self._mends["quoted_value"] = after, None
        # Where no string is allowed, null or a quoted string cannot be meant as raw text.
        if fits(value, self._types - STRING) or (not may_be_string and isinstance(value, str | None)):
            return spelled
        return None
