"""Reads JSON as models almost write it: Python's literals, single quotes, trailing commas, raw newlines."""

import json
import re

from weir_formats.values.json_text import INVALID, compact_json, parsed

# No JSON reader accepts real newlines and tabs in strings.
ESCAPES = {code: compact_json(chr(code))[1:-1] for code in range(0x20)}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

# In either kind of quotes. One that never closes matches too, or a search would start again inside it.
STRING = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""

_TUPLES = {"(": "[", ")": "]"}
_TOKEN = re.compile(rf"{STRING}|\b(?:True|False|None)\b|[()]", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_KNOWN_ESCAPES = frozenset("\"'\\/bfnrtux")
_DEEPEST = 128
_BACKSLASH = re.compile(r"""\\["\\/bfnrtu']?""")
_AS_MEANT = {"\\": "\\\\", "\\'": "'"}
# Beside a lone backslash, these start a regex's `\b` or LaTeX's `\frac`, and are no control characters.
_DOUBTFUL = {"\\b": "\\\\b", "\\f": "\\\\f"}


def with_escapes(text: str, has_lone: bool = False) -> str:
    """Part of a JSON string, with its raw newlines and its lone backslashes escaped."""
    meant = _AS_MEANT | _DOUBTFUL if has_lone or "\\" in _BACKSLASH.findall(text) else _AS_MEANT
    return _BACKSLASH.sub(lambda found: meant.get(found[0], found[0]), text).translate(ESCAPES)


class StringMender:
    """`with_escapes` for strings that arrive in parts. From a doubtful escape on, the text waits."""

    def __init__(self, mends: dict[str, None]) -> None:
        self.held: list[str] = []
        self.has_lone = False
        self._mends = mends

    def read(self, text: str) -> str:
        escapes = _BACKSLASH.findall(text)
        self.has_lone |= "\\" in escapes
        waits = not self.has_lone and (bool(self.held) or not _DOUBTFUL.keys().isdisjoint(escapes))
        self.held.append(text)
        return "" if waits else self._release()

    def end(self) -> str:
        rest, self.has_lone = self._release(), False
        return rest

    def _release(self) -> str:
        text, self.held = "".join(self.held), []
        if (escaped := with_escapes(text, self.has_lone)) != text:
            self._mends["near_json"] = None
        return escaped


def near_json(text: str) -> object:
    """The value of `text`, or INVALID. Nothing that is missing is filled in."""
    # Imported here, so that the engine's GPU tests run on a machine without it.
    import pyjson5

    # JSON5 would drop the backslash of `\d`, and Python would keep it.
    if not _KNOWN_ESCAPES.issuperset(_ESCAPE.findall(text)):
        return INVALID
    try:
        value = pyjson5.decode(_TOKEN.sub(_as_json5, text), _DEEPEST)
        return parsed(json.dumps(value, allow_nan=False))
    except (pyjson5.Json5Exception, ValueError):
        return INVALID


def _as_json5(token: re.Match[str]) -> str:
    return PYTHON_WORDS.get(token[0]) or _TUPLES.get(token[0]) or token[0].translate(ESCAPES)
