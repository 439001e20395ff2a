"""What models write and their templates do not show. A marker finds each entry, never a model's name."""

from msgspec.structs import replace

from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.chat_format import Calls
from weir_formats.dialects import DIALECTS, DialectName

# Reasoning markers whose closer cannot be told from their opener.
REASONING = {
    "<|channel>thought\n": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
}
# An answer's wrapper that only the system prompt asks for.
WRAPPERS = {"<response>": "</response>"}

# For a template that writes no calls: the first dialect whose markers all appear in it.
_DIALECT_SIGNS: dict[DialectName, tuple[str, ...]] = {
    "dsml": ("｜DSML｜",),
    "minimax": ("<minimax:tool_call>",),
    "glm47": ("<tool_call>", "<arg_key>"),
    "qwen3_xml": ("<tool_call>", "<function=", "<parameter="),
}
# And calls that a template asks for in words, or that the tokenizer has a token for.
_ASKED_FOR = {
    "<|tool_call|> followed by a JSON list": Calls(
        JsonObject(), (("<|tool_call|>", ""),), many_a_block=True, listed=True, separator=","
    ),
    "<|tool_call_start|>": Calls(
        Literals(),
        (("<|tool_call_start|>", "<|tool_call_end|>"),),
        many_a_block=True,
        listed=True,
        separator=",",
    ),
}
_RECIPIENT, _MESSAGE = " to=functions.", "<|message|>"


def dialect_named_in(text: str) -> DialectName:
    return next((name for name, signs in _DIALECT_SIGNS.items() if all(s in text for s in signs)), "hermes")


def dialect_calls(name: DialectName, text: str) -> Calls:
    """A dialect may spell its block in several ways. The one in this text comes first."""
    calls = DIALECTS[name].calls
    return replace(calls, blocks=tuple(sorted(calls.blocks, key=lambda block: block[0] not in text)))


def calls_asked_for(text: str) -> Calls | None:
    return next((calls for sign, calls in _ASKED_FOR.items() if sign in text), None)


def with_variants(calls: Calls) -> Calls:
    """In Harmony's headers, models also put the recipient after the channel, and vary the content's type."""
    syntax = calls.syntax
    if calls.openers != [_RECIPIENT.strip()] or not (
        isinstance(syntax, JsonArguments) and _MESSAGE in syntax.name_close
    ):
        return calls
    channels = ("<|channel|>commentary", "<|channel|>analysis", "")
    types = ("", " json", " <|constrain|>json", "<|constrain|>json", " code")
    closes = [f"{channel}{kind}{_MESSAGE}" for channel in channels for kind in types]
    return replace(
        calls,
        blocks=(*calls.blocks, (f"{channels[0]}{_RECIPIENT}", "")),
        syntax=replace(
            syntax, other_name_closes=tuple(close for close in closes if close != syntax.name_close)
        ),
    )
