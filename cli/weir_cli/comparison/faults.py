"""What is wrong with a reply, whichever server gave it."""

import re
from typing import Any

from weir_cli.comparison.replies import Call
from weir_cli.comparison.saved import Json
from weir_formats.dialects import DIALECT_MARKERS
from weir_formats.markers import any_of
from weir_formats.schema.validation import call_fault
from weir_protocol.errors import WeirError, parse_json

_MARKUP = re.compile(
    "|".join(
        [
            any_of(DIALECT_MARKERS),
            # Control tokens, and the markers of the formats that are no dialect.
            r"<[|｜][\w▁｜|\"]{1,40}>|<\w{1,40}\|>",
            r"</?(?:\w{1,20}:)?(?:think|tool_calls?|function_calls|TOOLCALL)>",
            r"\[(?:TOOL_CALLS|ARGS|/?THINK)\]",
        ]
    )
)
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)
_BARE_CALL = re.compile(r'\{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:')


def tools_of(body: Json) -> dict[str, Any]:
    """Each function's schema, by its name."""
    tools = body["tools"] if isinstance(body.get("tools"), list) else []
    functions = [tool.get("function") for tool in tools if isinstance(tool, dict)]
    return {str(each.get("name")): each.get("parameters") for each in functions if isinstance(each, dict)}


def fault_of(call: Call, tools: dict[str, Any]) -> str | None:
    """Why a client could not run it: in words, or the keyword of its schema that it fails."""
    if call.name not in tools:
        return "unknown tool"
    try:
        arguments = parse_json(call.arguments, "")
    except WeirError:
        return "not JSON"
    schema = tools[call.name]
    return call_fault(schema if isinstance(schema, dict) else None, arguments)


def has_markup(content: str, tools: dict[str, Any]) -> bool:
    """A marker or a call that the server left in an answer. In code, the model only writes about one."""
    prose = _CODE.sub(" ", content)
    return bool(_MARKUP.search(prose)) or any(name in tools for name in _BARE_CALL.findall(prose))
