"""Calls in JSON, whose arguments go out as the model wrote them, bar slips."""

import re

from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.parser import VALUE, CallParser, Schemas
from weir_formats.spans import Kind
from weir_formats.values.json_text import INVALID, compact_json, parsed
from weir_formats.values.near_json import PYTHON_WORDS, STRING, StringMender, near_json, with_escapes

# Outside strings: a trailing comma or a Python word, and an end of the text that may become one.
_SLIP = re.compile(r",(?=\s{0,64}[\]}])|True|False|None")
_SLIP_SO_FAR = re.compile(r"(?:,\s{0,64}|T(?:ru?)?|F(?:a(?:ls?)?)?|N(?:on?)?)\Z")
_STRING_OR_SLIP = re.compile(f"{STRING}|{_SLIP.pattern}", re.DOTALL)


def _mended(token: re.Match[str]) -> str:
    if token[0][0] not in "\"'":
        return PYTHON_WORDS.get(token[0], "")
    if isinstance(value := near_json(token[0]), str):
        return compact_json(value)
    return with_escapes(token[0]) if token[0][0] == '"' else token[0]


class JsonCallParser(CallParser):
    def __init__(self, syntax: JsonObject, schemas: Schemas) -> None:
        super().__init__(schemas)
        self._name_keys = (syntax.name_key, "name")
        self._arguments_keys = (syntax.arguments_key, "arguments", "parameters")
        self._other_keys = ("id", "type", *syntax.leading, *syntax.trailing)
        # The keys of the members that could hold the arguments.
        self.arguments_keys: set[object] = set()
        # The key or the value under way, unless it is being streamed.
        self._parts: list[str] = []
        self._key: object = ""
        self._in_value = self._streaming = False
        # The end of the streamed arguments, while it may be the start of a slip.
        self._unsure = ""
        self._has_arguments = False
        self._string = StringMender(self.mends)

    def read(self, kind: Kind, text: str, code: bool) -> None:
        string = self._string
        if kind is VALUE and code:
            if string.held or "\\" in text or not text.isprintable():
                text = string.read(text)
            self._value(text, code)
            return
        if string.held or string.has_lone:
            self._end_string()
        if kind is VALUE:
            self._value(text, code)
        else:
            self._markup(kind, text)

    def take(self, last: bool = False) -> str:
        if last:
            self._end_string()
        return super().take(last)

    def _end_string(self) -> None:
        if rest := self._string.end():
            self._value(rest, code=True)

    def _markup(self, kind: Kind, text: str) -> None:
        if kind is Kind.KEY:
            self._parts.append(text)
        elif kind is Kind.KEY_START:
            self._parts.clear()
        elif kind is Kind.VALUE_START:
            self._key, self._in_value = parsed(f'"{self._joined()}"'), True
        elif kind is Kind.VALUE_END:
            self._end_value(self._joined())
        elif kind is Kind.CALL_END:
            if not text:
                self.mends["brace"] = None
            if not self._has_arguments:
                self._json.append("{}")
            self._ended = True

    def whole_without_closer(self) -> bool:
        """Only the call's own last brace is missing."""
        return bool(self.name) and self._has_arguments and not self._in_value

    @property
    def in_argument(self) -> bool:
        in_string = self._in_value and bool(self._parts) and self._parts[0].startswith('"')
        return self._streaming or (in_string and self._key in self._arguments_keys)

    def can_be_run(self) -> bool:
        return isinstance(parsed(self.arguments), dict)

    def _joined(self) -> str:
        text = "".join(self._parts)
        self._parts.clear()
        return text

    def _value(self, text: str, code: bool) -> None:
        if code and self._streaming and not self._parts:
            self._json.append(text)
            return
        if not (self._streaming or self._parts):
            text = text.lstrip()
            if text.startswith("{") and self._key in self._arguments_keys and not self._has_arguments:
                self._streaming = self._has_arguments = True
        if self._streaming and not self._parts:
            # The tracker knows no single-quoted strings, so from the first one on the text waits.
            text, quote, rest = (text, "", "") if code else text.partition("'")
            self._json.append(text if code else self._without_slips(text))
            if quote:
                self._parts += [self._unsure, quote, rest]
        elif text:
            self._parts.append(text)

    def _without_slips(self, more: str) -> str:
        text = self._unsure + more
        end = match.start() if (match := _SLIP_SO_FAR.search(text)) else len(text)
        mended = _SLIP.sub(_mended, text[:end])
        if mended != text[:end]:
            self.mends["near_json"] = None
        self._unsure = text[end:]
        return mended

    def _end_value(self, text: str) -> None:
        if self._streaming and text:
            self._json.append(_STRING_OR_SLIP.sub(_mended, text))
            self.mends["near_json"] = None
        self._in_value = self._streaming = False
        if self._key in self._arguments_keys:
            self.arguments_keys.add(self._key)
        if self._key in self._name_keys and not self.name:
            name = parsed(text)
            self.name = name.strip() if isinstance(name, str) else ""
        elif self._key in self._arguments_keys and not self._has_arguments:
            value = parsed(with_escapes(text) if text.startswith('"') else text)
            # A string holds the arguments' JSON. Null and empty values mean that there are none.
            arguments = self._inner_json(value.strip()) if isinstance(value, str) else text if value else ""
            self._has_arguments = bool(arguments)
            self._json.append(arguments)
        elif self._key not in self._name_keys + self._arguments_keys + self._other_keys:
            self.left_out_members = True

    def _inner_json(self, text: str) -> str:
        if not text or parsed(text) is not INVALID:
            return text
        mended = _STRING_OR_SLIP.sub(_mended, text)
        if parsed(mended) is INVALID:
            return text
        self.mends["near_json"] = None
        return mended


class JsonArgumentsParser(JsonCallParser):
    """The name stands in a head, and the one value after it is the arguments."""

    def __init__(self, syntax: JsonArguments, schemas: Schemas) -> None:
        super().__init__(JsonObject(), schemas)
        self._syntax = syntax
        self._named = False

    def _markup(self, kind: Kind, text: str) -> None:
        if kind is Kind.NAME:
            self._parts.append(text)
        elif kind is Kind.NAME_END and not self._named:
            self.head, self._named = self._joined(), True
            self.name = self._syntax.name_in(self.head, self._schemas)
        elif kind is Kind.VALUE_START:
            self._key, self._in_value = "arguments", True
        elif kind is Kind.CALL_END:
            self._end_value(self._joined())
            if not self._has_arguments:
                self._json.append("{}")
            self._ended = True

    def whole_without_closer(self) -> bool:
        """A head alone is a call with no arguments, if its tool is declared."""
        return not self._named and self._syntax.name_in("".join(self._parts), self._schemas) in self._schemas
