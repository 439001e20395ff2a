"""The grammar of calls in tags, where a string is raw text and other values are JSON."""

import json

from weir_decoder.grammar.writing.arguments import KeyedGrammar, key_before
from weir_decoder.grammar.writing.branches import Root
from weir_decoder.grammar.writing.json_values import json_value
from weir_decoder.grammar.writing.lark import ANY, Lark, either, literal
from weir_decoder.grammar.writing.raw_strings import disambiguated, raw_string
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.schema.keywords import Schema

# The slot in a value's opener holds a type, such as `array[string]` or `string|null`.
_IN_TYPE_NAME = r"[A-Za-z0-9_|,\[\]-]"


class TaggedGrammar(KeyedGrammar):
    def __init__(self, lark: Lark, tags: Tags) -> None:
        super().__init__(lark, tags)
        self._tags, self._any_key = tags, key_before(tags.key_close)
        # By the schema's JSON, since many arguments may refer to one large definition.
        self._values: dict[str, str] = {}

    def _argument(self, key: str, schema: Schema, root: Root) -> str:
        lark, tags = self._lark, self._tags
        root.spend(len(text := json.dumps(schema)))
        if text not in self._values:
            self._values[text] = self._value(schema, root)
        if not (value := self._values[text]):
            return ""
        head = lark.terminal(f"{literal(tags.key_open.lstrip())} {key} {literal(tags.key_close)}")
        return lark.rule(f"{lark.gap} {head} {value}")

    def _value(self, schema: Schema, root: Root) -> str:
        lark, tags = self._lark, self._tags
        options = root.options(schema)
        strings = [raw_string(branch) for branch, kind in options if kind == "string"]
        others = [(branch, kind) for branch, kind in options if kind != "string"]
        if strings and not tags.string_open:
            strings, others = disambiguated(strings, others)
        values = []
        if strings:
            values.append(self._opened(tags.string_open or tags.value_open, self._raw(either(strings))))
        if others:
            gap = lark.gap
            if strings:
                schema = {"anyOf": [{"allOf": [*branch, {"type": kind}]} for branch, kind in others]}
                # After any more white space than one newline, the parser would take the value for a string.
                gap = "" if tags.verbatim else r'"\n"?'
            value = json_value(lark, schema, root)
            value = f"{gap} {value} {lark.spaced(literal(tags.value_close))}"
            values.append(self._opened(tags.value_open, value))
        return lark.rule(either(values)) if values else ""

    def _opened(self, opener: str, value: str) -> str:
        # An opener is a tag of its own, the rest of the key's tag, or absent.
        gap = self._lark.gap if self._tags.value_has_tag else ""
        return f"{gap} {self._lark.with_id(opener, _IN_TYPE_NAME)} {value}" if opener else value

    def _raw(self, text: str) -> str:
        """A raw string and its closing tag.

        The parser strips one newline from each end, unless the format marks its strings or is verbatim.
        """
        closer = literal(self._tags.value_close)
        if text != either([ANY]) and not (self._tags.string_open or self._tags.verbatim):
            text = self._lark.terminal(text)
            text = rf'("\n" {text} "\n" | {text} & ~/(?s:\n.*|.*\n)/)'
        return self._lark.until(text, closer)
