"""Grammars for arguments in the XML-like dialects, where a string is raw text and other values are JSON."""

import json
import re

from weir_decoder.grammar.lark import ANY, Lark, either, literal, regex
from weir_decoder.grammar.schemas import Branch, Schema, branches, listed, standalone, types_of
from weir_decoder.grammar.string_formats import FORMATS
from weir_protocol.errors import WeirError
from weir_protocol.formats.dialects import Tags

_ANY_KEY = r'/[^<>"\r\n]+/'
_NOT_AN_ANCHOR = re.compile(r"\\.|\[(?:\\.|[^\]])*\]")
_UNENFORCED = ("minProperties", "maxProperties", "patternProperties", "enum", "const")
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_INTEGER = "-?(0|[1-9][0-9]*)"
_WORDS: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}
_NUMBERS = {
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_FIRST_LETTERS = {"integer": r"\-0-9", "number": r"\-0-9", "array": r"\[", "object": r"\{"}


class TaggedArguments:
    def __init__(self, lark: Lark, tags: Tags) -> None:
        self._lark = lark
        self._tags = tags

    def loose(self) -> str:
        return self._lark.rule(f"({self._argument(_ANY_KEY, {}, {})})*")

    def strict(self, root: Schema) -> str:
        shapes = [branch for branch in branches(root, root) if "object" in types_of(branch)]
        return self._lark.rule(either([self._object(branch, root) for branch in shapes]))

    def _object(self, branch: Branch, root: Schema) -> str:
        """Declared arguments in the schema's order. Others come only where none are declared."""
        if unenforced := [key for part in branch for key in _UNENFORCED if key in part]:
            raise WeirError(f"{unenforced[0]} is not supported at the top level in this model's dialect")
        required = [key for part in branch for key in part.get("required", ())]
        keys = dict.fromkeys([*(key for part in branch for key in part.get("properties", ())), *required])
        arguments = []
        for key in keys:
            if not re.fullmatch(_ANY_KEY[1:-1], key):
                raise WeirError(f"this model's dialect cannot write the argument name {key!r}")
            if argument := self._argument(literal(key), _member(branch, key), root):
                arguments.append(argument if key in required else f"({argument})?")
        if not keys and (argument := self._argument(_ANY_KEY, _member(branch, ""), root)):
            arguments.append(f"({argument})*")
        return " ".join(arguments) or '""'

    def _argument(self, key: str, schema: Schema, root: Schema) -> str:
        """The rule for one argument, or an empty string if no value fits its schema."""
        lark, tags = self._lark, self._tags
        options = branches(schema, root)
        strings = [_string(branch) for branch in options if "string" in types_of(branch)]
        others = [(branch, kind) for branch in options for kind in types_of(branch) if kind != "string"]
        if strings and not tags.string_open:
            strings, others = _disambiguated(strings, others)
        values = []
        if strings:
            values.append(self._opened(tags.string_open or tags.value_open, self._raw(either(strings))))
        if others:
            gap = lark.gap
            if strings:
                schema = {"anyOf": [{"allOf": [*branch, {"type": kind}]} for branch, kind in others]}
                # After any more white space than one newline, the parser would take the value for a string.
                gap = r'"\n"?'
            value = f"{gap} {lark.json(standalone(schema, root))} {lark.spaced(literal(tags.value_close))}"
            values.append(self._opened(tags.value_open, value))
        if not values:
            return ""
        head = lark.terminal(f"{literal(tags.key_open)} {key} {literal(tags.key_close)}")
        return lark.rule(f"{lark.gap} {head} {either(values)}")

    def _opened(self, opener: str, value: str) -> str:
        # An opener is a tag of its own, the rest of the key's tag, or absent.
        gap = self._lark.gap if opener.startswith("<") else ""
        return f"{gap} {literal(opener)} {value}" if opener else value

    def _raw(self, text: str) -> str:
        """A raw string and its closing tag.

        The parser strips one newline from each end, unless the dialect marks which values are strings.
        """
        closer = literal(self._tags.value_close)
        if text != either([ANY]) and not self._tags.string_open:
            text = self._lark.terminal(text)
            text = rf'("\n" {text} "\n" | {text} & ~/(?s:\n.*|.*\n)/)'
        return self._lark.until(text, closer)


def _member(branch: Branch, key: str) -> Schema:
    parts = [part.get("properties", {}).get(key, part.get("additionalProperties", True)) for part in branch]
    parts = [part for part in parts if part is not True] or [{}]
    return parts[0] if len(parts) == 1 and parts[0] is not False else {"allOf": parts}


def _string(branch: Branch) -> str:
    limits = []
    for part in branch:
        if (values := listed(part)) is not None:
            limits.append(either([literal(value) for value in values if isinstance(value, str)]))
        if "minLength" in part or "maxLength" in part:
            limits.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
        if "pattern" in part:
            limits.append(_searched(part["pattern"]))
        if "format" in part:
            limits.append(regex(FORMATS[part["format"]]))
    return " & ".join(limits) or ANY


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    bare = _NOT_AN_ANCHOR.sub("", pattern)
    return f"({'' if '^' in bare else ANY} {regex(pattern or '.?')} {'' if '$' in bare else ANY})"


def _disambiguated(
    strings: list[str], others: list[tuple[Branch, str]]
) -> tuple[list[str], list[tuple[Branch, str]]]:
    """For dialects that do not mark strings, make sure that no text parses as both a string and JSON."""
    scalars, remaining = [], []
    for branch, kind in others:
        plain = all(part.keys() <= _ANNOTATIONS for part in branch)
        if plain and ANY in strings:
            continue
        if kind in _WORDS:
            fitting = [w for w in _WORDS[kind] if all(w in (listed(part) or [w]) for part in branch)]
            scalars += [literal(json.dumps(word)) for word in fitting]
        elif plain and kind in _NUMBERS:
            scalars.append(regex(_NUMBERS[kind]))
        else:
            remaining.append((branch, kind))
    if letters := "".join(_FIRST_LETTERS[kind] for _, kind in remaining):
        strings = [rf"{either(strings)} & ~/(?s:[ \t\r\n]*[{letters}].*)/"]
    return [ANY] if ANY in strings else strings + scalars, remaining
