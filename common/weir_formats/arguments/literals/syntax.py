"""Calls whose arguments are literals after bare keys."""

from typing import Literal

from weir_formats.arguments.syntax import NamedCall, ToolCall, as_json
from weir_formats.markers import SPACE, Marker, tags_in
from weir_formats.spans import Kind
from weir_formats.tracking.blocks import Block, in_call, string_moves
from weir_formats.tracking.lookahead import Lookahead
from weir_formats.tracking.modes import Check, Mode, Move, Table

PYTHON_QUOTES = ('"', "'")


class Literals(NamedCall, frozen=True, kw_only=True, tag="literals"):
    """Pythonic, as in `f(n=3, s="x")`, or Gemma's, as in `f{n:3,s:<|"|>x<|"|>}`."""

    brackets: Literal["()", "{}"] = "()"
    assign: Literal["=", ":"] = "="
    # Any other than Python's two is a delimiter: its strings are raw, and keys are bare at every depth.
    # With none, the template leaves strings bare, and the model may.
    quote: Marker = '"'
    # The template escapes what stands between Python's quotes. Strings in lists and objects always are.
    escapes: bool = True

    @property
    def delimiter(self) -> str:
        return "" if self.quote in PYTHON_QUOTES else self.quote

    @property
    def name_end(self) -> str:
        """The head goes on up to the arguments' bracket."""
        return ""

    @property
    def not_in_names(self) -> str:
        return self.brackets

    @property
    def strays(self) -> list[str]:
        return tags_in(self.name_close, self.call_close, self.delimiter)

    def is_raw(self, quote: str) -> bool:
        """Whether the template writes an argument's string that opens with this as it is."""
        return quote == self.delimiter or (not self.escapes and quote in PYTHON_QUOTES)

    def write(self, call: ToolCall) -> str:
        comma = "," if self.delimiter else ", "
        arguments = comma.join(f"{k}{self.assign}{self._literal(v, True)}" for k, v in call.arguments.items())
        return f"{self.head(call)}{self.brackets[0]}{arguments}{self.brackets[1]}{self.call_close}"

    def _literal(self, value: object, argument: bool = False) -> str:
        if isinstance(value, str) and (self.delimiter or (argument and not self.escapes)):
            return f"{self.quote}{value}{self.quote}"
        if not self.delimiter:
            return repr(value) if value is None or isinstance(value, bool) else as_json(value)
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._literal(item)}" for key, item in value.items()) + "}"
        return f"[{','.join(map(self._literal, value))}]" if isinstance(value, list) else as_json(value)

    def modes(self, block: Block) -> Table:
        broken, (opener, closer) = block.ends(), tuple(self.brackets)
        call_end = {closer: Move(Kind.CALL_END, "after call")}
        key = Move(None, "key", (Kind.KEY_START,))
        quoted_key = {self.delimiter: Move(Kind.KEY, "quoted key", (Kind.KEY_START,))}
        quotes = [*PYTHON_QUOTES, self.delimiter]
        arguments_quotes = [*quotes, *(quote * 3 for quote in PYTHON_QUOTES if not self.delimiter)]
        strings = {quote: Move(Kind.LAYOUT, f"string {quote}") for quote in arguments_quotes}
        one_quote = dict(strings)
        if not (self.escapes or self.delimiter):
            # The template's one quote, and then a text that starts with three, as a docstring does.
            one_quote = {quote: strings[quote] for quote in PYTHON_QUOTES}
            strings |= {quote * 4: Move(None, "one quote") for quote in PYTHON_QUOTES}
        deeper = dict.fromkeys("{[(", Move(Kind.VALUE, "nested", nesting=1))
        nested = dict.fromkeys(
            "}])", Move(Kind.VALUE, "nested", nesting=-1, outermost=Move(Kind.VALUE, "value"))
        )
        nested |= {quote: Move(Kind.VALUE, f"nested {quote}") for quote in quotes}
        value_ends = dict.fromkeys(f",{closer}", Move(None, "call", (Kind.VALUE_END,)))
        table = block.between_calls(self.name_start, "name", ",", [self.call_close]) | {
            "name": in_call(Kind.NAME, broken | {opener: Move(Kind.NAME_END, "call")}),
            "call": Mode(
                Kind.FILLER,
                block.ends(Kind.CALL_END) | call_end | quoted_key,
                in_call=True,
                only=(SPACE + ",", key),
            ),
            "key": in_call(
                Kind.KEY, broken | call_end | {self.assign: Move(Kind.VALUE_START, "before value")}
            ),
            "quoted key": in_call(Kind.KEY, broken | {self.delimiter: Move(Kind.KEY, "key")}),
            "before value": Mode(Kind.FILLER, strings, in_call=True, only=(SPACE, Move(None, "value"))),
            "one quote": in_call(Kind.FILLER, one_quote),
            "value": in_call(Kind.VALUE, broken | value_ends | deeper),
            "nested": in_call(Kind.VALUE, broken | nested | deeper),
        }
        for quote in filter(None, arguments_quotes):
            end = Move(Kind.VALUE_END, "call")
            if self.is_raw(quote) and quote != self.delimiter:
                end = end._replace(check=Check.BARE_QUOTE)
            table[f"string {quote}"] = _string(f"string {quote}", quote, end, self.is_raw(quote))
            back = Move(Kind.VALUE, "nested")
            table[f"nested {quote}"] = _string(f"nested {quote}", quote, back, quote == self.delimiter)
        return table

    def _head_ends(self, ahead: Lookahead) -> bool:
        return super()._head_ends(ahead) and bool(ahead.take(self.brackets[0].encode()))


def _string(mode: str, quote: str, end: Move, raw: bool) -> Mode:
    return in_call(Kind.VALUE, {quote: end} if raw else string_moves(Kind.VALUE, mode, end, quote))
