"""What the parsers of all syntaxes have in common. Each turns a call's spans into a name and JSON."""

from collections.abc import Mapping
from typing import Any, Protocol

from weir_protocol.formats.arguments.syntax import NamedCall
from weir_protocol.formats.spans import Kind
from weir_protocol.formats.values.json_text import quoted
from weir_protocol.formats.values.schema import Schema, member_schemas

# The declared tools' parameters, by name.
Schemas = Mapping[str, Schema | None]
# A global is quicker to reach than an enum's member.
VALUE = Kind.VALUE


class CallParser:
    """One call, read part by part."""

    def __init__(self) -> None:
        # Empty until it is known.
        self.name = ""
        # The text in which the name stands, where that is no JSON.
        self.head = ""
        # What had to be mended to read it, each kind once.
        self.mends: dict[str, None] = {}
        # It has members beside its name and its arguments, which the client does not get.
        self.left_out_members = False
        self._json: list[str] = []

    def read(self, kind: Kind, text: str, code: bool) -> None:
        raise NotImplementedError

    def whole_without_closer(self) -> bool:
        """Whether the body is whole although the tracker has not seen it end."""
        return False

    def can_be_run(self) -> bool:
        """Whether the arguments of a call that has ended are a JSON object."""
        return True

    def take(self) -> str:
        """The JSON of the arguments that has not been taken yet."""
        fragment = "".join(self._json)
        self._json.clear()
        return fragment


class Value(Protocol):
    """One argument's value. Both methods return more of its JSON."""

    def read(self, text: str) -> str: ...

    def end(self, closed: bool) -> str: ...


class KeyedCallParser(CallParser):
    """A head, then keys and values that are no JSON."""

    def __init__(self, syntax: NamedCall, schemas: Schemas) -> None:
        super().__init__()
        self._syntax = syntax
        self._schemas = schemas
        # The head or the key under way.
        self._parts: list[str] = []
        self._value: Value | None = None
        self._in_argument = False
        self._started = False

    def read(self, kind: Kind, text: str, code: bool) -> None:
        if kind is VALUE and self._value:
            self._json.append(self._value.read(text))
        elif kind is Kind.NAME or kind is Kind.KEY:
            self._parts.append(text)
        elif kind is Kind.NAME_END and not self.name:
            self.head = "".join(self._parts)
            self.name = self._syntax.name_in(self.head, self._schemas)
        elif kind is Kind.KEY_START:
            self._parts.clear()
            self._in_argument = True
        elif kind is Kind.VALUE_START:
            key, self._value = self._argument("".join(self._parts).strip())
            self._json.append(f"{', ' if self._started else '{'}{quoted(key)}: ")
            self._started = True
        elif kind is Kind.VALUE_END and self._value:
            self._json.append(self._value.end(closed=bool(text)))
            self._in_argument = False
        elif kind is Kind.CALL_END:
            self._json.append("}" if self._started else "{}")

    def _argument(self, text: str) -> tuple[str, Value]:
        """The key that this text spells, and the parser for its value."""
        raise NotImplementedError

    def _schemas_of(self, key: str) -> tuple[list[Any] | None, Schema]:
        """The argument's schemas, or None if the tool does not have it, and the tool's own."""
        root = self._schemas.get(self.name)
        return (None, {}) if root is None else (member_schemas([root], key, root), root)
