"""A call written in tags, whose raw values become JSON."""

from weir_protocol.formats.arguments.parser import KeyedCallParser, Schemas, Value
from weir_protocol.formats.arguments.tagged.syntax import Tags
from weir_protocol.formats.spans import Kind
from weir_protocol.formats.values.raw_value import ValueParser
from weir_protocol.formats.values.schema import ANY, STRING, types_of

_VALUE_END = Kind.VALUE_END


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
        schemas, root = self._schemas_of(key)
        # An argument that the tool does not have is a string.
        types = STRING if schemas is None else types_of(schemas, root)
        if is_string is False:
            types = ANY - STRING
        elif is_string and "string" in types:
            types = STRING
        return key, ValueParser(types, schemas or [], root, self._tags.framed or None, self.mends)
