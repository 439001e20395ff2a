"""A call whose literals become JSON. A string streams, and any other value waits for its end."""

import codecs
import re

from weir_formats.arguments.literals.string_ends import KEY
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.arguments.parser import KeyedCallParser, Schemas, Value
from weir_formats.arguments.syntax import as_json
from weir_formats.schema.keywords import ANY, STRING
from weir_formats.schema.shapes import NO_SCHEMA, Shape
from weir_formats.spans import Kind
from weir_formats.tool_names import unquoted
from weir_formats.values.json_text import INVALID, compact_json
from weir_formats.values.near_json import STRING as QUOTED
from weir_formats.values.near_json import near_json
from weir_formats.values.raw_value import ValueParser

_HEX = "[0-9a-fA-F]"
_HIGH = rf"\\u[dD][89abAB]{_HEX}{{2}}"
# Python's and JSON's. Any other backslash is text, as it is in Python.
_ESCAPE = re.compile(
    rf"""{_HIGH}\\u[dD][c-fC-F]{_HEX}{{2}}|\\(?:[\\'"/abfnrtv\n]|x{_HEX}{{2}}|u{_HEX}{{4}}|U00(?:0{_HEX}|10){_HEX}{{4}})"""
)
_LONGEST_ESCAPE = 12
# A string that may have no escapes waits this many characters for a line break, which shows that.
_WAIT = 256
_DRIVE = re.compile(r"[A-Z]:\\[^\\]")
_BARE_KEY = r"""(?<=[{,])\s*+(?P<key>[^{}\[\]():,"'<]++):"""
_KEY = re.compile(f"(?:{KEY}| )+")
_LAYOUT = Kind.LAYOUT


def _character(escape: re.Match[str]) -> str:
    text = codecs.decode(escape[0].replace("\\/", "/"), "unicode_escape")
    # This joins a surrogate pair, and replaces half of one.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Literal:
    def __init__(self, syntax: Literals, shape: Shape, mends: dict[str, None]) -> None:
        self._syntax, self._shape, self._mends = syntax, shape, mends
        self._string: ValueParser | None = None
        # Whether a backslash is text. None while that is open.
        self._raw: bool | None = False
        self._quote = self._start = ""
        # A whole value that is no string, or the end of a string that may be the start of an escape.
        self._held: list[str] = []

    def open_string(self, quote: str) -> None:
        types = self._shape.types
        # Some templates quote every value, and their models do too.
        self._string = self._parser(STRING if "string" in types else types)
        # Where the template writes Python's quotes with no escapes, its model may use them all the same.
        self._raw = self._syntax.is_raw(quote) and (quote == self._syntax.delimiter or None)
        self._quote = quote

    def read(self, text: str) -> str:
        if not self._string:
            self._held.append(text)
            return ""
        if self._raw is None:
            return self._string.read(self._undecided(text))
        if self._raw or not (self._held or "\\" in text):
            return self._string.read(text)
        return self._string.read(self._unescaped("".join(self._held) + text))

    def end(self, closed: bool) -> str:
        text = "".join(self._held)
        if self._string:
            return self._string.read(_ESCAPE.sub(_character, text)) + self._string.end(closed)
        value = near_json(self._with_json_strings(text))
        if value is INVALID:
            self._mends["near_json"] = None
            return compact_json(text.strip())
        parser = self._parser(ANY - STRING)
        return parser.read(as_json(value)) + parser.end(closed)

    def _undecided(self, more: str) -> str:
        """The text that can go out. From its first backslash it waits for a sign, but not for long."""
        text, self._held = "".join(self._held) + more, []
        plain, slash, rest = text.partition("\\")
        # Enough to tell a drive's letter from the end of a longer text.
        self._start, waiting = (self._start + plain)[:3], slash + rest
        sign = re.search(rf"\n|\\\\|\\{self._quote}", waiting[:_WAIT])
        if "\n" in plain or (sign and sign[0] == "\n") or (_DRIVE.match(self._start + waiting[:2])):
            self._raw = True
            return text
        if sign or len(waiting) >= _WAIT:
            self._raw = False
            return self._unescaped(text)
        self._held = [waiting] if waiting else []
        return plain

    def _parser(self, types: frozenset[str]) -> ValueParser:
        return ValueParser(types, self._shape, False, self._mends)

    def _unescaped(self, text: str) -> str:
        """As much of it as no later text can change. The rest is held."""
        parts, at = [], 0
        while (slash := text.find("\\", at)) >= 0:
            parts.append(text[at:slash])
            escape = _ESCAPE.match(text, slash)
            if len(text) - slash < _LONGEST_ESCAPE and (not escape or re.fullmatch(_HIGH, escape[0])):
                self._held = [text[slash:]]
                return "".join(parts)
            parts.append(_character(escape) if escape else "\\")
            at = escape.end() if escape else slash + 1
        self._held = []
        return "".join(parts) + text[at:]

    def _with_json_strings(self, text: str) -> str:
        def rewritten(token: re.Match[str]) -> str:
            if token["key"]:
                return compact_json(token["key"].strip()) + ":"
            return compact_json(
                _ESCAPE.sub(_character, token[0][1:-1]) if token["raw"] is None else token["raw"]
            )

        delimiter = re.escape(self._syntax.delimiter) or "(?!)"
        return re.sub(f"{delimiter}(?P<raw>.*?){delimiter}|{QUOTED}|{_BARE_KEY}", rewritten, text, flags=re.S)


class LiteralsParser(KeyedCallParser):
    def __init__(self, syntax: Literals, schemas: Schemas) -> None:
        super().__init__(syntax, schemas)
        self._literals = syntax
        self._odd_key = False

    def read(self, kind: Kind, text: str, code: bool) -> None:
        if kind is _LAYOUT and isinstance(self._value, _Literal):
            self._value.open_string(text)
        else:
            KeyedCallParser.read(self, kind, text, code)

    def can_be_run(self) -> bool:
        """Not with a positional argument, which ends up in a key."""
        return not (self._in_argument or self._odd_key)

    def _argument(self, text: str) -> tuple[str, Value]:
        delimiter = self._literals.delimiter
        key = unquoted(text.removeprefix(delimiter).removesuffix(delimiter))
        whole = delimiter and text.strip() == f"{delimiter}{key}{delimiter}"
        self._odd_key |= not (whole or _KEY.fullmatch(key))
        return key, _Literal(self._literals, self._shape_of(key) or NO_SCHEMA, self.mends)
