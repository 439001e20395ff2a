"""Each tool-call dialect's syntax, as data for the tracker, the grammars and the prompt."""

from typing import Literal

from msgspec import Struct

DialectName = Literal["hermes", "qwen3_xml", "glm47", "minimax", "dsml"]

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
TOOL_RESPONSE_OPEN = "<tool_response>"
TOOL_RESPONSE_CLOSE = "</tool_response>"


class Tags(Struct, frozen=True):
    """A call written in tags. An empty tag is one that the dialect does without."""

    name_open: str
    name_close: str
    key_open: str
    key_close: str
    value_open: str
    value_close: str
    call_close: str
    # Where the model itself says that a value is raw text, this stands in for `value_open`.
    string_open: str = ""
    # The template puts a newline on each side of a value.
    framed: bool = False

    # Models vary the quotes around names and keys, so a reader takes the quotes as part of them.
    @property
    def name_start(self) -> str:
        return self.name_open.rstrip('"')

    @property
    def key_start(self) -> str:
        return self.key_open.rstrip('"')


class Dialect(Struct, frozen=True):
    name: DialectName
    # A block's opener and closer; a model family that renamed them has several pairs.
    blocks: tuple[tuple[str, str], ...]
    # None where the body is JSON.
    tags: Tags | None = None
    many_calls_a_block: bool = False
    call_closes_thinking: bool = False


_TOOL_CALL = (("<tool_call>", "</tool_call>"),)

DIALECTS: dict[DialectName, Dialect] = {
    "hermes": Dialect("hermes", _TOOL_CALL, many_calls_a_block=True),
    "qwen3_xml": Dialect(
        "qwen3_xml",
        _TOOL_CALL,
        Tags("<function=", ">", "<parameter=", ">", "", "</parameter>", "</function>", framed=True),
    ),
    "glm47": Dialect(
        "glm47",
        _TOOL_CALL,
        Tags("", "", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", ""),
        call_closes_thinking=True,
    ),
    "minimax": Dialect(
        "minimax",
        (("<minimax:tool_call>", "</minimax:tool_call>"),),
        Tags('<invoke name="', '">', '<parameter name="', '">', "", "</parameter>", "</invoke>"),
        many_calls_a_block=True,
    ),
    "dsml": Dialect(
        "dsml",
        (
            ("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"),
            ("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
        ),
        Tags(
            name_open='<｜DSML｜invoke name="',
            name_close='">',
            key_open='<｜DSML｜parameter name="',
            key_close='"',
            value_open=' string="false">',
            value_close="</｜DSML｜parameter>",
            call_close="</｜DSML｜invoke>",
            string_open=' string="true">',
        ),
        many_calls_a_block=True,
    ),
}
