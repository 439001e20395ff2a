"""Small conversations whose words can be found again in what a template makes of them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from weir_decoder.prompt.messages import Message
from weir_decoder.prompt.template import Style, Template
from weir_formats.arguments.syntax import ToolCall
from weir_protocol.errors import WeirError

QUESTION = Message("user", "probeQuestion")
ANSWER = Message("assistant", "probeAnswer")
FOLLOW_UP = Message("user", "probeFollowUp")
THOUGHT = "probeThought"
# Each pair is in alphabetical order, since some templates sort.
NAMES = ("probeTool", "probeUtility")
KEYS = ("probeKey", "probeLater")
VALUES = ("probeValue", "probeWord")
# Nine letters and digits suit every template.
IDS = ("idAaaaaaa", "idBbbbbbb")

_WORD = re.compile(r"probe[A-Z]\w+")
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def tool_for(call: ToolCall) -> dict[str, Any]:
    """A tool that takes exactly this call's arguments."""
    properties = {
        key: {"type": _TYPES[type(value)], "description": "A key."}
        | ({"items": {"type": "string"}} if isinstance(value, list) else {})
        for key, value in call.arguments.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": call.name, "description": "A use.", "parameters": parameters},
    }


def rendered(
    template: Template,
    messages: Sequence[Message],
    tools: Sequence[dict[str, Any]] = (),
    variables: Mapping[str, Any] = {},
    open_turn: bool = True,
) -> str:
    """Nothing if the template raises."""
    try:
        return template.render(messages, tools, variables, open_turn)
    except WeirError:
        return ""


def plain_template(tokenizer: Any) -> Template:
    """It is given strings, unless it reads only lists of parts."""
    strings, parts = Template(tokenizer), Template(tokenizer, Style(only_parts=True))
    works = (each for each in (strings, parts) if QUESTION.content in rendered(each, [QUESTION]))
    return next(works, strings)


def quoted_words(source: str) -> set[str]:
    """Those with which a template may compare what it is given."""
    return set(re.findall(r"""(?<=['"])\w+(?=['"])""", source))


def keeps(text: str, *given: object) -> bool:
    """Whether every planted word in what was given has come out in this text."""
    return bool(text) and all(word in text for word in _WORD.findall(repr(given)))
