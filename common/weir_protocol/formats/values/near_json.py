"""Reads JSON as models almost write it: Python's literals, single quotes, trailing commas, raw newlines."""

import json
import re

from weir_protocol.formats.values.json_text import INVALID, parsed, quoted

# No JSON reader accepts real newlines and tabs in strings.
ESCAPES = {code: quoted(chr(code))[1:-1] for code in range(0x20)}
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


def with_escapes(text: str) -> str:
    """Part of a JSON string, with its raw newlines and its lone backslashes escaped."""
    return _BACKSLASH.sub(lambda found: _AS_MEANT.get(found[0], found[0]), text).translate(ESCAPES)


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
