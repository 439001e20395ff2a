"""A call written in tags, whose raw values become JSON."""

from weir_formats.arguments.parser import KeyedCallParser, Schemas, Value
from weir_formats.arguments.tagged.syntax import CDATA, Tags
from weir_formats.schema.keywords import ANY, STRING
from weir_formats.schema.shapes import NO_SCHEMA
from weir_formats.spans import Kind
from weir_formats.values.raw_value import ValueParser

_VALUE_END = Kind.VALUE_END


class _Unwrapped:
    """Takes a value out of its CDATA section, if it has one."""

    def __init__(self, value: Value) -> None:
        self._value = value
        self._held = ""
        self._wrapped: bool | None = None

    def read(self, text: str) -> str:
        (opener, closer), text, self._held = CDATA, self._held + text, ""
        if self._wrapped is None and len(text) < len(opener) and opener.startswith(text):
            text, self._held = "", text
        elif self._wrapped is None:
            self._wrapped, text = text.startswith(opener), text.removeprefix(opener)
        if self._wrapped:
            text, self._held = text[: -len(closer)], text[-len(closer) :]
        return self._value.read(text)

    def end(self, closed: bool) -> str:
        return self._value.read(self._held.removesuffix(CDATA[1])) + self._value.end(closed)


class TaggedCallParser(KeyedCallParser):
    def __init__(self, tags: Tags, schemas: Schemas) -> None:
        super().__init__(tags, schemas)
        self._tags = tags

    def read(self, kind: Kind, text: str, code: bool) -> None:
        KeyedCallParser.read(self, kind, text, code)
        if kind is _VALUE_END and self._value and text != self._tags.value_close:
            self.mends["value_closer"] = None

    def whole_without_closer(self) -> bool:
        if self._tags.call_close or self._in_argument:
            return False
        return bool(self.name) or (not self._started and "".join(self._parts).strip() in self._schemas)

    def _argument(self, text: str) -> tuple[str, Value]:
        key, is_string = self._tags.key_in(text)
        shape = self._shape_of(key)
        # An argument that the tool does not have is a string.
        types = shape.types if shape else STRING
        if is_string is False:
            types = ANY - STRING
        elif is_string and "string" in types:
            types = STRING
        framed = self._tags.framed or (False if self._tags.verbatim else None)
        value = ValueParser(types, shape or NO_SCHEMA, framed, self.mends)
        return key, _Unwrapped(value) if self._tags.cdata else value
