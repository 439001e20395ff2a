"""What the parsers of all syntaxes have in common. Each turns a call's spans into a name and JSON."""

from codecs import utf_8_decode
from collections.abc import Mapping
from typing import Protocol

from weir_formats.arguments.elements.syntax import Elements
from weir_formats.arguments.syntax import NamedCall
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.schema.shapes import Shape
from weir_formats.schema.validation import Validator
from weir_formats.spans import Kind, Span
from weir_formats.values.json_text import compact_json, parsed
from weir_formats.values.wrappers import Unwrapper

# The declared tools' parameters, by name.
Schemas = Mapping[str, Validator]
# A global is quicker to reach than an enum's member.
VALUE = Kind.VALUE
_MOST_WEIGHED = 32


class CallParser:
    """One call, read part by part."""

    def __init__(self, schemas: Schemas) -> None:
        self._schemas = schemas
        # Empty until it is known.
        self.name = ""
        # The text in which the name stands, where that is no JSON.
        self.head = ""
        # What had to be mended to read it, each kind once.
        self.mends: dict[str, None] = {}
        # It has members beside its name and its arguments, which the client does not get.
        self.left_out_members = False
        # The arguments' JSON: what has just been read, what has left `_unwrapper`, and how much was taken.
        self._json: list[str] = []
        self._ready: list[str] = []
        self._taken = 0
        self._unwrapper = Unwrapper()
        self._ended = False
        self._partial_letter = b""

    def read_span(self, span: Span) -> None:
        """For a caller that has bytes, which may end inside a character."""
        data = self._partial_letter + span.data
        text, used = utf_8_decode(data, "replace", False)
        self._partial_letter = data[used:]
        if text or not span.data:
            self.read(span.kind, text, span.code)

    def read(self, kind: Kind, text: str, code: bool) -> None:
        raise NotImplementedError

    def whole_without_closer(self) -> bool:
        """Whether the body is whole although the tracker has not seen it end."""
        return False

    @property
    def in_argument(self) -> bool:
        """Whether a value of the arguments is under way, which may be held back until it ends."""
        raise NotImplementedError

    def can_be_run(self) -> bool:
        """Whether the arguments of a call that has ended are a JSON object."""
        return True

    @property
    def arguments(self) -> str:
        """Their JSON, as far as the client may get it."""
        self._catch_up()
        return "".join(self._ready)

    def take(self, last: bool = False) -> str:
        """The JSON of the arguments that has not been taken yet. With `last`, nothing stays held back."""
        self._ended |= last
        self._catch_up()
        start, self._taken = self._taken, len(self._ready)
        return "".join(self._ready[start:])

    def _catch_up(self) -> None:
        if not self.name:
            return
        fragment = "".join(self._json)
        self._json.clear()
        if not self._unwrapper.done:
            fragment = self._unwrapper.read(fragment, self._schemas.get(self.name), self._ended, self.mends)
        if fragment:
            self._ready.append(fragment)


class Value(Protocol):
    """One argument's value. Both methods return more of its JSON."""

    def read(self, text: str) -> str: ...

    def end(self, closed: bool) -> str: ...


class KeyedCallParser(CallParser):
    """A head, then keys and values that are no JSON."""

    def __init__(self, syntax: NamedCall, schemas: Schemas) -> None:
        super().__init__(schemas)
        self._syntax = syntax
        # The head or the key under way.
        self._parts: list[str] = []
        self._value: Value | None = None
        self._key = ""
        self._in_argument = self._in_key = False
        self._started = False
        self._keys_weighed = 0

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
            self._in_argument, self._in_key = True, True
        elif kind is Kind.VALUE_START:
            self._key, self._value = self._argument("".join(self._parts).strip())
            self._json.append(f"{', ' if self._started else '{'}{compact_json(self._key)}: ")
            self._started, self._in_key = True, False
        elif kind is Kind.VALUE_END and self._value:
            self._json.append(self._as_the_schema_has_it(self._value.end(closed=bool(text))))
            self._in_argument = False
        elif kind is Kind.CALL_END:
            self._json.append("}" if self._started else "{}")
            self._ended = True

    @property
    def in_argument(self) -> bool:
        return self._in_argument and not self._in_key

    def _as_the_schema_has_it(self, end: str) -> str:
        """Raw text such as `4` may be a string too, and is one where only that fits."""
        if not isinstance(self._syntax, Tags | Elements) or end.endswith('"'):
            return end
        shape = self._shape_of(self._key)
        if not (shape and shape.has_schema and "string" in shape.types):
            return end
        schema = self._schemas[self.name]
        # An earlier argument may choose the schema's branch. Reading a great many again would take too long.
        self._keys_weighed += 1
        before = self.arguments if self._keys_weighed <= _MOST_WEIGHED else f"{{{compact_json(self._key)}: "
        as_is, as_text = (
            schema.check_arguments(
                parsed(f"{before}{value}}}"), len(self._key) + len(end), unfinished=True
            ).fault
            for value in (end, compact_json(end))
        )
        return compact_json(end) if as_is and not as_text else end

    def _argument(self, text: str) -> tuple[str, Value]:
        """The key that this text spells, and the parser for its value."""
        raise NotImplementedError

    def _shape_of(self, key: str) -> Shape | None:
        """None if the tool does not have this argument."""
        schema = self._schemas.get(self.name)
        return schema.shape.member(key) if schema else None
