"""The formats that `--dialect` and `replay.dialect` name."""

from typing import Literal

from weir_formats.arguments.json.syntax import JsonObject
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.chat_format import Calls, ChatFormat

DialectName = Literal["hermes", "qwen3_xml", "glm47", "minimax", "dsml"]

_TOOL_CALL = (("<tool_call>", "</tool_call>"),)

_CALLS: dict[DialectName, Calls] = {
    "hermes": Calls(JsonObject(), _TOOL_CALL),
    "qwen3_xml": Calls(
        Tags(
            name_open="<function=",
            name_close=">",
            key_open="<parameter=",
            key_close=">",
            value_close="</parameter>",
            call_close="</function>",
            framed=True,
        ),
        _TOOL_CALL,
    ),
    "glm47": Calls(
        Tags(
            key_open="<arg_key>", key_close="</arg_key>", value_open="<arg_value>", value_close="</arg_value>"
        ),
        _TOOL_CALL,
        closes_thinking=True,
    ),
    "minimax": Calls(
        Tags(
            name_open='<invoke name="',
            name_close='">',
            key_open='<parameter name="',
            key_close='">',
            value_close="</parameter>",
            call_close="</invoke>",
        ),
        (("<minimax:tool_call>", "</minimax:tool_call>"),),
        many_a_block=True,
    ),
    "dsml": Calls(
        Tags(
            name_open='<｜DSML｜invoke name="',
            name_close='">',
            key_open='<｜DSML｜parameter name="',
            key_close='"',
            value_open=' string="false">',
            string_open=' string="true">',
            value_close="</｜DSML｜parameter>",
            call_close="</｜DSML｜invoke>",
        ),
        (
            ("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"),
            ("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
        ),
        many_a_block=True,
    ),
}

DIALECTS: dict[DialectName, ChatFormat] = {name: ChatFormat(calls, name) for name, calls in _CALLS.items()}
# Any server can replay any dialect, so it sees these whatever its own format is.
DIALECT_MARKERS = frozenset(
    marker for dialect in DIALECTS.values() for marker in dialect.markers if marker.startswith("<")
)
