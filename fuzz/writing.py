"""What models write: calls in each dialect, and the dictionary that outputs are made from."""

import json
import re
from collections.abc import Mapping
from functools import cache

from weir_protocol.formats import dialects
from weir_protocol.formats.dialects import DIALECTS, DialectName

_WORDS = [
    *["<", "</", ">", "`", "```", "\n```\n", "~~~", "\n", "\n\n", " ", "  ", "\r\n", "\u00a0", "é", "𠮷"],
    *["user", "assistant", "assistant\n", "tool", "word", ". ", "EN", "D", "<function ", "<parameter>"],
    *["the bell rings over the bay\n" * 2, "We row out at dawn. " * 3, "<invoke>"],
    *["null", "None", "true", "12", "3.0", "1e999", "NaN", '"', "\\", '\\"', "\\ud800", "[", "]", "{", "}"],
    *['"name": ', '"arguments": ', '"parameters": ', '"{\\"n\\": 1}"', '{"n": [1]}', ", "],
    *[
        "**",
        "“",
        "”",
        "\n\n    ",
        "- ",
        "</text>",
        "</param>",
        "True",
        "'",
        '{"name": "note", "arguments": {}}',
    ],
]
_BROKEN_UTF8 = [b"\xe4\xb8", b"\xed\xa0", b"\xad", b"\xff"]


@cache
def markers(name: DialectName) -> tuple[str, ...]:
    """All that is special outside a call, in this dialect."""
    dialect = DIALECTS[name]
    found = [dialects.THINK_OPEN, dialects.THINK_CLOSE]
    found += [dialects.TOOL_RESPONSE_OPEN, dialects.TOOL_RESPONSE_CLOSE]
    found += [marker for pair in dialect.blocks for marker in pair]
    if tags := dialect.tags:
        found += [tags.name_open, tags.key_open, tags.key_close, tags.value_open]
        found += [tags.value_close, tags.call_close]
    return tuple(marker for marker in found if marker.startswith("<"))


@cache
def fragments(dialect: DialectName) -> tuple[bytes, ...]:
    """Markers, a call with each of its parts and starts, and whatever else a stage reacts to."""
    call = written(dialect, arguments={"text": "ab", "n": 1})
    parts = re.findall(r"<[^>]*>|[^<,:]+.?", call)
    starts = ["".join(parts[:size]) for size in range(1, len(parts))]
    body = call.removeprefix(DIALECTS[dialect].blocks[0][0])
    texts = [call, call, body, *markers(dialect), *parts, *starts, *_WORDS]
    return (*(text.encode() for text in texts), *_BROKEN_UTF8)


def written(dialect: DialectName, name: str = "note", arguments: Mapping[str, object] | None = None) -> str:
    """One call in a block of its own."""
    items = (arguments or {}).items()
    if dialect == "hermes":
        return f"<tool_call>\n{_raw({'name': name, 'arguments': dict(items)})}\n</tool_call>"
    if dialect == "qwen3_xml":
        body = "".join(f"<parameter={key}>\n{_raw(value)}\n</parameter>\n" for key, value in items)
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
    if dialect == "glm47":
        body = "".join(f"<arg_key>{key}</arg_key><arg_value>{_framed(v)}</arg_value>" for key, v in items)
        return f"<tool_call>{name}{body}</tool_call>"
    if dialect == "minimax":
        body = "".join(f'<parameter name="{key}">{_framed(value)}</parameter>\n' for key, value in items)
        return f'<minimax:tool_call>\n<invoke name="{name}">\n{body}</invoke>\n</minimax:tool_call>'
    body = "".join(
        f'<｜DSML｜parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
        f"{_framed(value)}</｜DSML｜parameter>\n"
        for key, value in items
    )
    invoke = f'<｜DSML｜invoke name="{name}">\n{body}</｜DSML｜invoke>'
    return f"<｜DSML｜tool_calls>\n{invoke}\n</｜DSML｜tool_calls>"


def _framed(value: object) -> str:
    text = _raw(value)
    return f"\n{text}\n" if text.startswith("\n") else text


def _raw(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
