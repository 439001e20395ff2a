"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections import Counter
from collections.abc import Callable

from llguidance import regex_to_lark

from weir_formats.errors import SchemaError
from weir_formats.markers import ID
from weir_formats.schema.graphs import longest_chain
from weir_formats.schema.keywords import Schema

ANY = "/(?s:.*)/"
# No JSON holds this byte.
HINT = 1
# llguidance gives a rule a parameter of this many bits, and each member of an object takes one.
MOST_MEMBERS = 64
# llguidance follows rules recursively, so only so many values may lie within one another.
_DEEPEST = 200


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

    def __init__(
        self, whitespace: int, closed: bool = False, ordered: bool = False, hints: bool = False
    ) -> None:
        # An object that lists keys, and says nothing of others, takes no others.
        self.closed = closed
        # JSON is left to llguidance, which takes keys only in the schema's order.
        self.ordered = ordered
        # A `HINT` may stand before a required key.
        self.hints = hints
        self._names: dict[str, str] = {}
        self._recursive: dict[str, str] = {}
        self._recursive_rules: list[str] = []
        self._unwritten: list[tuple[str, Callable[[], str]]] = []
        # The recursive rules that each has asked for. The last is being written.
        self._asked: dict[str, list[str]] = {"start": []}
        self._weights: Counter[str] = Counter()
        self._json_options = {
            "whitespace_flexible": False,
            "coerce_one_of": True,
            "json_allow_general_unicode_escapes": True,
        } | ({"whitespace_pattern": rf"[ \t\r\n]{{1,{whitespace}}}"} if whitespace else {})
        # Models put a newline between tags however little white space their JSON may have.
        self.gap = self.terminal(rf"/[ \t\r\n]{{1,{max(whitespace, 2)}}}/") + "?"

    def rule(self, body: str) -> str:
        return self._names.setdefault(body, f"rule_{len(self._names)}")

    def known(self, key: str) -> str | None:
        """The recursive rule for this key, if it has one."""
        if name := self._recursive.get(key):
            self._asked[next(reversed(self._asked))].append(name)
        return name

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """A rule whose `body` may ask for the same key again. It is written later, so that no stack grows."""
        name = self._recursive[key] = f"recursive_{len(self._recursive)}"
        self._unwritten.append((name, body))
        return self.known(key) or name

    def deepen(self, levels: int) -> None:
        """The rule being written has a chain of rules of its own, as deep as so many values."""
        self._weights[next(reversed(self._asked))] += levels

    def any_order(self, required: list[str], optional: list[str], other: str, separator: str) -> str:
        """Members in any order: each required one once, each optional one at most once, and any others."""
        members = required + optional
        members, others = members[:MOST_MEMBERS], [*members[MOST_MEMBERS:], *filter(None, [other])]
        other = self.rule(either(others)) if others else ""
        more = self.rule(f"({separator} {other})*") if others else ""
        if not members:
            return f"({other} {more})?" if others else '""'
        pick, rest = (f"{name}_{len(self._recursive_rules)}" for name in ("pick", "rest"))
        picks = (f"{one} {more} {rest}::set_bit({at}) %if bit_clear({at})" for at, one in enumerate(members))
        whole = f"%if is_ones([0:{min(len(required), MOST_MEMBERS)}])" if required else ""
        self._recursive_rules += [
            f"{pick}::_ : {' | '.join(picks)}",
            f'{rest}::_ : "" {whole} | {separator} {pick}::_ %if not(is_ones([0:{len(members)}]))',
        ]
        starts = [f"{pick}::0x0", *[f"{other} {more} {rest}::0x0"] * bool(others), *['""'] * (not required)]
        return self.rule(" | ".join(starts))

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

    def with_id(self, text: str, letter: str = "[A-Za-z0-9_-]") -> str:
        """Exactly this text, with any id in its slots."""
        return self.terminal(f" /{letter}{{1,64}}/ ".join(map(literal, text.split(ID))))

    def text(self, start: str) -> str:
        while self._unwritten:
            name, body = self._unwritten.pop()
            self._asked[name] = []
            self._recursive_rules.append(f"{name}: {body()}")
        if longest_chain(self._asked, lambda name: 1 + self._weights[name]) > _DEEPEST:
            raise SchemaError(f"$ref or prefixItems puts over {_DEEPEST} values within one another")
        # With forcing on, a mask would admit only one tokenization of text that must come.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}", *self._recursive_rules]
        return "\n".join(lines + [f"{name}: {body}" for body, name in self._names.items()])
