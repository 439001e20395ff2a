"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Callable

from llguidance import regex_to_lark

from weir_protocol.formats.grammar.schemas import Schema
from weir_protocol.formats.markers import ID

ANY = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def without(text: str) -> str:
    """Any text that does not hold this one."""
    return f"~({ANY} {literal(text)} {ANY})"


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Collects definitions, each once, and gives their names."""

    def __init__(self, whitespace: int) -> None:
        self._names: dict[str, str] = {}
        self._recursive: dict[str, str] = {}
        self._recursive_rules: list[str] = []
        self._json_options = {
            "whitespace_flexible": False,
            "coerce_one_of": True,
            "json_allow_general_unicode_escapes": True,
        } | ({"whitespace_pattern": rf"[ \t\r\n]{{1,{whitespace}}}"} if whitespace else {})
        # Models put a newline between tags however little white space their JSON may have.
        self.gap = self.terminal(rf"/[ \t\r\n]{{1,{max(whitespace, 2)}}}/") + "?"

    def rule(self, body: str) -> str:
        return self._names.setdefault(body, f"rule_{len(self._names)}")

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """A rule whose `body` may ask for the same key again."""
        if key not in self._recursive:
            name = self._recursive[key] = f"recursive_{len(self._recursive)}"
            self._recursive_rules.append(f"{name}: {body()}")
        return self._recursive[key]

    def terminal(self, body: str) -> str:
        # The space keeps it apart from a rule with the same body.
        return self._names.setdefault(f" ({body})", f"TERMINAL_{len(self._names)}")

    def until(self, text: str, closer: str) -> str:
        """One lexeme that ends as soon as it can, since the lexer never backs up to find a closer."""
        lexeme = self.terminal(f"{text} {closer}")
        return self._names.setdefault(lexeme, f"rule_{len(self._names)}[lazy]").removesuffix("[lazy]")

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps(schema | {"x-guidance": self._json_options}))

    def spaced(self, *parts: str) -> str:
        """The parts in a row, with white space allowed before each."""
        return " ".join(f"{self.gap} {part}" for part in parts)

    def markup(self, text: str) -> str:
        """Its lines, with white space allowed before each."""
        return self.spaced(*(literal(line.strip()) for line in text.splitlines() if line.strip()))

    def with_id(self, text: str) -> str:
        """Exactly this text, with any id in its slots."""
        return self.terminal(r" /[A-Za-z0-9_-]{1,64}/ ".join(map(literal, text.split(ID))))

    def text(self, start: str) -> str:
        # With forcing on, a mask would admit only one tokenization of text that must come.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}", *self._recursive_rules]
        return "\n".join(lines + [f"{name}: {body}" for body, name in self._names.items()])
