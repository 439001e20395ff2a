"""A call written as a JSON object, whose arguments go out as the model wrote them."""

from weir_postprocess.calls.parser import CallParser, parsed, quoted
from weir_protocol.formats.spans import Kind

_ARGUMENTS = ("arguments", "parameters")
# Models write real newlines and tabs in strings, which no JSON reader accepts.
_ESCAPES = {code: quoted(chr(code))[1:-1] for code in range(0x20)}


class JsonCallParser(CallParser):
    def __init__(self) -> None:
        super().__init__()
        # The key or the value under way, unless it is being streamed.
        self._parts: list[str] = []
        self._key: object = ""
        self._streaming = False
        self._has_arguments = False
        self._taken: list[str] = []

    def read(self, kind: Kind, text: str, code: bool) -> None:
        if kind is Kind.VALUE:
            self._value(text.translate(_ESCAPES) if code else text)
        elif kind is Kind.KEY:
            self._parts.append(text)
        elif kind is Kind.KEY_START:
            self._parts.clear()
        elif kind is Kind.VALUE_START:
            self._key = parsed(f'"{self._joined()}"')
        elif kind is Kind.VALUE_END:
            self._end_value(self._joined())
        elif kind is Kind.CALL_END and not self._has_arguments:
            self._json.append("{}")

    def take(self) -> str:
        self._taken.append(super().take())
        return self._taken[-1]

    def can_be_run(self) -> bool:
        return isinstance(parsed("".join(self._taken + self._json)), dict)

    def _joined(self) -> str:
        text = "".join(self._parts)
        self._parts.clear()
        return text

    def _value(self, text: str) -> None:
        if not self._streaming and not self._parts:
            text = text.lstrip()
            if text.startswith("{") and self._key in _ARGUMENTS and not self._has_arguments:
                self._streaming = self._has_arguments = True
        if text:
            (self._json if self._streaming else self._parts).append(text)

    def _end_value(self, text: str) -> None:
        self._streaming = False
        if self._key == "name" and not self.name:
            name = parsed(text)
            self.name = name.strip() if isinstance(name, str) else ""
        elif self._key in _ARGUMENTS and not self._has_arguments:
            value = parsed(text.translate(_ESCAPES) if text.startswith('"') else text)
            # A string holds the arguments' JSON. Null and empty values mean that there are none.
            arguments = value.strip() if isinstance(value, str) else text if value else ""
            self._has_arguments = bool(arguments)
            self._json.append(arguments)
