"""Which keywords of a tool's schema a template prints, found by trying each where it stands."""

import re
from enum import Enum, auto
from functools import cache
from typing import Any, Literal, NamedTuple

from weir_decoder.prompt.probes import KEYS, NAMES, QUESTION, keeps, rendered
from weir_decoder.prompt.template import Template
from weir_formats.arguments.syntax import as_json
from weir_formats.schema.keywords import TYPES, Schema

# The way from a tool's parameters down to one part of them.
Path = tuple[Literal["properties", "items"], ...]

# Long, since a template may give up on a type that takes many characters to write.
_WORD = "probe" + "Long" * 16
_NUMBER = 7391
# Some templates raise on a part with no description.
_DESCRIBED: Schema = {"description": "A key."}
_STRING: Schema = _DESCRIBED | {"type": "string"}
_OBJECT: Schema = {"type": "object", "properties": {_WORD: _STRING}}
# Alternatives are not looked into one by one, so they count as shown only if all of this is.
_CHOICES = [
    {"type": "string", "enum": ["probeChoice"], "pattern": "probePattern"},
    {"const": "probeOnly"},
    _OBJECT,
]
_SAMPLES: dict[str, Any] = {
    "properties": _OBJECT["properties"],
    "items": {"type": "boolean"},
    "required": [KEYS[1]],
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), _CHOICES),
}
_BY_KIND: dict[str, Any] = {
    "str": _WORD,
    "int": _NUMBER,
    "float": _NUMBER + 0.5,
    "bool": True,
    "list": [_WORD],
    "numbers": [_NUMBER],
    "dict": _OBJECT,
}
# A template may take each of these for no value at all.
_EMPTY: dict[str, Any] = {repr(value): value for value in list[object](["", 0, 0.0, False, None, [], {}])}
_ELABORATE: Schema = {
    "$defs": {"Part": _OBJECT},
    "properties": {"type": {"anyOf": _CHOICES, "default": None, "x-probe": 0}},
    "type": "object",
}
# Deeper parts are taken to fare like those at this depth, so the number of probes is bounded.
_DEEPEST = 5


class Fate(Enum):
    SHOWN = auto()
    DROPPED = auto()
    # The template raises on it.
    REFUSED = auto()


class _Place(NamedTuple):
    path: Path
    # One of `TYPES`, `list` for several, or empty.
    type: str
    # Templates write a part that lists its values in another way.
    listed: bool


class SchemaProbes:
    """Safe to share between threads. It remembers only kinds of schemas, and nothing of a request."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._fate = cache(self._try)
        # The only keywords that it can treat in a way of their own.
        self._words = frozenset(re.findall(r"[\w$]+", template.source))
        self.shows_description = _WORD in self._text(_typed(_Place((), "object", False)), _WORD)
        text = self._text(_ELABORATE)
        # It prints any schema whole.
        self.verbatim = self.shows_description and (as_json(_ELABORATE) in text or repr(_ELABORATE) in text)

    def fate(self, path: Path, part: Schema, keyword: str) -> Fate:
        type_ = part.get("type", "" if path else "object")
        place = _Place(
            path[-_DEEPEST:],
            "list" if isinstance(type_, list) else type_ if type_ in TYPES else "",
            "enum" in part and keyword != "enum",
        )
        known = keyword in self._words or keyword in _SAMPLES
        return self._fate(place, keyword if known else "x-probe", _kind(part[keyword]))

    def _try(self, place: _Place, keyword: str, kind: str) -> Fate:
        base = _typed(place)
        sample = _EMPTY[kind] if kind in _EMPTY else _BY_KIND[kind]
        if keyword in _SAMPLES and type(sample) is type(_SAMPLES[keyword]):
            sample = _SAMPLES[keyword]
        elif keyword == "type":
            sample = base.get("type", sample)
        without = self._text(_at(place.path, {k: v for k, v in base.items() if k != keyword}))
        text = self._text(_at(place.path, base | {keyword: sample}))
        if without and not text:
            return Fate.REFUSED
        return Fate.SHOWN if text != without and keeps(text, sample) else Fate.DROPPED

    def _text(self, parameters: Schema, description: str = "A use.") -> str:
        function = {"name": NAMES[0], "description": description, "parameters": parameters}
        return rendered(self._template, [QUESTION], [{"type": "function", "function": function}])


def _kind(value: object) -> str:
    if not value:
        return repr(value) if repr(value) in _EMPTY else "0"
    if isinstance(value, list | tuple):
        return "numbers" if isinstance(value[0], int | float) else "list"
    return type(value).__name__


def _typed(place: _Place) -> Schema:
    """The least that a part of this type has."""
    part: Schema = {"type": ["string", "null"] if place.type == "list" else place.type} if place.type else {}
    if place.type == "object":
        part["properties"] = {KEYS[1]: _STRING}
    if place.type == "array":
        part["items"] = {"type": "string"}
    return _DESCRIBED | part | ({"enum": ["a"]} if place.listed else {})


def _at(path: Path, part: Schema) -> Schema:
    for step in reversed(path):
        around = {"type": "array", "items": part} if step == "items" else _OBJECT | {step: {KEYS[0]: part}}
        part = _DESCRIBED | around
    return part if path[:1] != ("items",) else _at(("properties",), part)
