"""A call written in tags, whose raw values become JSON."""

from collections.abc import Mapping

from weir_postprocess.calls.parser import CallParser, quoted
from weir_postprocess.calls.schema import ANY, STRING, Schema, member_schemas, types_of
from weir_postprocess.calls.value import ValueParser
from weir_postprocess.stage import VALUE
from weir_protocol.formats.dialects import Tags
from weir_protocol.formats.spans import Kind
from weir_protocol.formats.tool_names import argument_key, tagged_name, unquoted


class TaggedCallParser(CallParser):
    def __init__(self, tags: Tags, schemas: Mapping[str, Schema | None]) -> None:
        super().__init__()
        self._tags = tags
        self._schemas = schemas
        # The name or the key under way.
        self._parts: list[str] = []
        self._value: ValueParser | None = None
        self._in_argument = False
        self._started = False

    def read(self, kind: Kind, text: str, code: bool) -> None:
        if kind is VALUE and self._value:
            self._json.append(self._value.read(text))
        elif kind is Kind.NAME or kind is Kind.KEY:
            self._parts.append(text)
        elif kind is Kind.NAME_END and not self.name:
            self.name = tagged_name("".join(self._parts), self._schemas)
        elif kind is Kind.KEY_START:
            self._parts.clear()
            self._in_argument = True
        elif kind is Kind.VALUE_START:
            self._start_value("".join(self._parts).strip())
        elif kind is Kind.VALUE_END and self._value:
            self._json.append(self._value.end(closed=bool(text)))
            if text != self._tags.value_close:
                self.mends["value_closer"] = None
            self._in_argument = False
        elif kind is Kind.CALL_END:
            self._json.append("}" if self._started else "{}")

    def whole_without_closer(self) -> bool:
        if self._tags.call_close or self._in_argument:
            return False
        return bool(self.name) or (not self._started and "".join(self._parts).strip() in self._schemas)

    def _start_value(self, tag: str) -> None:
        key, is_string = argument_key(tag) if self._tags.string_open else (unquoted(tag), None)
        root = self._schemas.get(self.name)
        schemas = None if root is None else member_schemas([root], key, root)
        # An argument that the tool does not have is a string.
        types = STRING if schemas is None else types_of(schemas, root or {})
        if is_string is False:
            types = ANY - STRING
        elif is_string and "string" in types:
            types = STRING
        self._value = ValueParser(types, schemas or [], root or {}, self._tags.framed, self.mends)
        self._json.append(f"{', ' if self._started else '{'}{quoted(key)}: ")
        self._started = True
