"""A string schema as a pattern over raw text, which has no quotes and no escapes."""

import json
import re

from weir_decoder.grammar.writing.branches import Branch
from weir_decoder.grammar.writing.lark import ANY, either, literal, regex
from weir_formats.schema.keywords import listed
from weir_formats.schema.string_formats import FORMATS

_NOT_AN_ANCHOR = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?")
_INTEGER = "-?(0|[1-9][0-9]*)"
_WORDS: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}
_NUMBERS = {
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_FIRST_LETTERS = {"integer": r"\-0-9", "number": r"\-0-9", "array": r"\[", "object": r"\{"}


def raw_string(branch: Branch) -> str:
    limits = []
    for part in branch:
        if (values := listed(part)) is not None:
            limits.append(either([literal(value) for value in values if isinstance(value, str)]))
        if "minLength" in part or "maxLength" in part:
            limits.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
        if "pattern" in part:
            limits.append(searched(part["pattern"]))
        if "format" in part:
            limits.append(regex(FORMATS[part["format"]]))
    return " & ".join(limits) or ANY


def searched(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    bare = _NOT_AN_ANCHOR.sub("", pattern)
    return f"({'' if '^' in bare else ANY} {regex(pattern or '.?')} {'' if '$' in bare else ANY})"


def words(branch: Branch, kind: str) -> list[bool | None]:
    """The values of the type `null` or `boolean` that a branch allows."""
    return [word for word in _WORDS[kind] if all(word in (listed(part) or [word]) for part in branch)]


def disambiguated(
    strings: list[str], others: list[tuple[Branch, str]]
) -> tuple[list[str], list[tuple[Branch, str]]]:
    """For formats that do not mark strings, make sure that no text parses as both a string and JSON."""
    scalars, remaining = [], []
    for branch, kind in others:
        plain = all(part.keys() <= {"type"} for part in branch)
        if plain and ANY in strings:
            continue
        if kind in _WORDS:
            scalars += [literal(json.dumps(word)) for word in words(branch, kind)]
        elif plain and kind in _NUMBERS:
            scalars.append(regex(_NUMBERS[kind]))
        else:
            remaining.append((branch, kind))
    if letters := "".join(_FIRST_LETTERS[kind] for _, kind in remaining):
        strings = [rf"{either(strings)} & ~/(?s:[ \t\r\n]*[{letters}].*)/"]
    return [ANY] if ANY in strings else strings + scalars, remaining
