"""Tools, calls and results as text, for a template that cannot write them in the dialect."""

import json
from collections.abc import Sequence
from typing import Any

from weir_decoder.prompt.messages import ToolCall
from weir_protocol.formats.dialects import TOOL_RESPONSE_CLOSE, TOOL_RESPONSE_OPEN, Dialect, Tags

_EXAMPLE = ToolCall("", "function_name", {"argument_name": "value"})


def describe_tools(tools: Sequence[dict[str, Any]], dialect: Dialect) -> str:
    listing = "\n".join(map(_json, tools))
    return (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\n"
        f"Write each call like this:\n{write_calls([_EXAMPLE], dialect)}\n"
        "The results come in the next message. If you need no function, answer directly."
    )


def write_calls(calls: Sequence[ToolCall], dialect: Dialect) -> str:
    opener, closer = dialect.blocks[0]
    if dialect.tags is None:
        bodies = [_json({"name": call.name, "arguments": call.arguments}) for call in calls]
    else:
        bodies = [_tagged(call, dialect.tags) for call in calls]
        if dialect.many_calls_a_block:
            bodies = ["\n".join(bodies)]
    # A name with no tag of its own follows the opener directly.
    gap = "" if dialect.tags and not dialect.tags.name_open else "\n"
    return "\n".join(f"{opener}{gap}{body}\n{closer}" for body in bodies)


def write_result(content: str) -> str:
    return f"{TOOL_RESPONSE_OPEN}\n{content}\n{TOOL_RESPONSE_CLOSE}"


def _tagged(call: ToolCall, tags: Tags) -> str:
    lines = [f"{tags.name_open}{call.name}{tags.name_close}"]
    for key, value in call.arguments.items():
        raw = isinstance(value, str)
        text = value if raw else _json(value)
        if tags.framed:
            text = f"\n{text}\n"
        opener = (raw and tags.string_open) or tags.value_open
        lines.append(f"{tags.key_open}{key}{tags.key_close}{opener}{text}{tags.value_close}")
    return "\n".join(filter(None, [*lines, tags.call_close]))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
