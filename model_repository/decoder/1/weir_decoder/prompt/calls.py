"""Tools and results as text, for a template that cannot write them in the format."""

from collections.abc import Sequence
from typing import Any

from weir_formats.arguments.syntax import ToolCall, as_json
from weir_formats.chat_format import ChatFormat

TOOLS_HEADING = "You can call these functions:\n<tools>\n"
EXAMPLE = ToolCall("0", "function_name", {"argument_name": "value"})


def describe_tools(tools: Sequence[dict[str, Any]], form: ChatFormat) -> str:
    listing = "\n".join(map(as_json, tools))
    return (
        f"{TOOLS_HEADING}{listing}\n</tools>\n\n"
        f"Write each call like this:\n{form.calls.write([EXAMPLE])}\n"
        "The results come in the next message. If you need no function, answer directly."
    )


def write_result(content: str, form: ChatFormat) -> str:
    opener, closer = form.tool_response
    return f"{opener}\n{content}\n{closer}"
