"""What the grammars of all syntaxes have in common. Each method returns a piece of Lark."""

import re
from collections.abc import Callable, Sequence

from weir_decoder.grammar.writing.branches import Branch, Root, subschema
from weir_decoder.grammar.writing.lark import Lark, either, literal
from weir_formats.arguments.syntax import NamedCall
from weir_formats.errors import SchemaError
from weir_formats.schema.keywords import OF_OTHER_KEYS, Schema
from weir_protocol.errors import WeirError

OBJECT: Schema = {"type": "object"}
# Only JSON's grammar enforces these of an object.
_JSON_ONLY = ("minProperties", "maxProperties", "patternProperties", "enum", "const")
# Writing a member takes as long as reading this many bytes of a schema.
_BYTES_A_MEMBER = 192
_WRITABLE_NAME = re.compile(r"""[^\s<>"']([^\n<>"]*[^\s<>"'])?""")

# From a key's Lark, the value's schema and the tool's, to the member's rule. Empty if no value fits.
MemberRule = Callable[[str, Schema, Root], str]


def key_before(*markers: str) -> str:
    """A pattern for a key without the start of any of these, since the lexer never backs up."""
    starts = "".join(rf"\U{ord(marker[0]):08x}" for marker in markers if marker)
    return rf'[^<>"\r\n{starts}]+'


class CallGrammar:
    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def arguments(self, schema: Schema) -> str:
        raise NotImplementedError

    def call(self, names: Sequence[str], arguments: str) -> str:
        """A call to any of these tools, with the white space before it."""
        raise NotImplementedError


class NamedGrammar(CallGrammar):
    def __init__(self, lark: Lark, syntax: NamedCall) -> None:
        super().__init__(lark)
        self._syntax = syntax
        self._name_closes = [syntax.name_close]

    def call(self, names: Sequence[str], arguments: str) -> str:
        lark, syntax = self._lark, self._syntax
        for name in names:
            if not _WRITABLE_NAME.fullmatch(name) or any(mark in name for mark in syntax.not_in_names):
                raise WeirError(f"this model's format cannot write the name {name!r}", "tools")
        # One lexeme, since the lexer never backs up from a name that another starts with.
        closes = either([lark.with_id(close.rstrip()) for close in self._name_closes])
        head = lark.terminal(
            f"{lark.with_id(syntax.name_open.lstrip())} {either([*map(literal, names)])} {closes}"
        )
        return f"{lark.gap} {head} {arguments} {lark.markup(syntax.call_close)}"


class KeyedGrammar(NamedGrammar):
    """For arguments that are written one by one, and not as a JSON object."""

    # A pattern for the keys that the syntax can write, and the Lark for what stands between two members.
    _any_key: str
    _separator = ""

    def arguments(self, schema: Schema) -> str:
        root = Root(schema)
        shapes = [branch for branch, kind in root.options(schema) if kind == "object"]
        for branch in shapes:
            if obstacle := self._obstacle(branch):
                raise SchemaError(f"this model's format cannot write arguments with {obstacle}")
        return self._lark.rule(either([self._members(branch, root, self._argument) for branch in shapes]))

    def _argument(self, key: str, schema: Schema, root: Root) -> str:
        """The rule for one argument, or an empty string if no value fits its schema."""
        raise NotImplementedError

    def _obstacle(self, branch: Branch) -> str:
        """What keeps this object from being written member by member, if anything."""
        if keywords := [key for part in branch for key in _JSON_ONLY if key in part]:
            return f"{keywords[0]} at the top level"
        odd = [key for key in keys_of(branch) if not re.fullmatch(self._any_key, key)]
        return f"the argument name {odd[0]!r}" if odd else ""

    def _key(self, key: str, required: bool) -> str:
        return literal(key)

    def _members(self, branch: Branch, root: Root, rule: MemberRule) -> str:
        """In any order."""
        required, optional = self._declared(branch, root, rule)
        return self._lark.any_order(required, optional, self._other(branch, root, rule), self._separator)

    def _declared(self, branch: Branch, root: Root, rule: MemberRule) -> tuple[list[str], list[str]]:
        """The rules for the required members, and for the optional ones."""
        required: list[str] = []
        optional: list[str] = []
        for key, needed in keys_of(branch).items():
            root.spend(_BYTES_A_MEMBER)
            if one := rule(self._key(key, needed), root.member(branch, key), root):
                (required if needed else optional).append(one)
            elif needed:
                raise SchemaError(f"no value fits the required key {key[:80]!r}")
        return required, optional

    def _other(self, branch: Branch, root: Root, rule: MemberRule) -> str:
        """The rule for a member that is not declared, if there may be one."""
        speaks_of_others = any(keyword in part for part in branch for keyword in OF_OTHER_KEYS)
        if not speaks_of_others and self._lark.closed and any(part.get("properties") for part in branch):
            return ""
        key = f"/{self._any_key}/"
        if keys := keys_of(branch):
            key = f"({key} & ~{either([self._key(listed, False) for listed in keys])})"
        return self._undeclared(key, branch, root, rule)

    def _undeclared(self, key: str, branch: Branch, root: Root, rule: MemberRule) -> str:
        return rule(key, subschema(branch, lambda part: part.get("additionalProperties", True)), root)


def keys_of(branch: Branch) -> dict[str, bool]:
    """An object's declared keys, and whether each is required."""
    keys = dict.fromkeys((key for part in branch for key in part.get("properties", ())), False)
    return keys | {key: True for part in branch for key in part.get("required", ())}
