"""What models write: calls in each format, the dictionary that outputs are made from, and their tokens."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import cycle

from harness.formats import FORMATS
from weir_formats.arguments.syntax import ToolCall
from weir_formats.dialects import DIALECTS
from weir_formats.markers import filled, tags_in
from weir_protocol.deltas import Delta

_WORDS = [
    *["<", "</", ">", "`", "```", "\n```\n", "~~~", "\n", "\n\n", " ", "  ", "\r\n", "\u00a0", "é", "𠮷"],
    *["user", "assistant", "assistant\n", "tool", "word", ". ", "EN", "D", "<function ", "<parameter>"],
    *["the bell rings over the bay\n" * 2, "We row out at dawn. " * 3, "<invoke>"],
    *["final", "analysis", " to=", "<toolcall>", "</toolcall>", "\n> ", "\\n", "'''"],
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
# Ways to show a call, `%s`, without making it.
QUOTINGS = [
    *(
        f"It takes {marks[0]}%s{marks[-1]}, so I wait."
        for marks in ("`", '"', "'", "“”", "‘’", "„“", "«»", "_")
    ),
    *(f"The page says {mark}run %s now{mark} in its footer." for mark in ("`", "``", '"', "'")),
    *(f"It is:\n{mark}\n%s\n{mark}\nShall I?" for mark in ("`", '"', '"""', "'''")),
    *[
        "`%s`",
        '"%s"',
        "Try ```%s``` later.",
        "Try **%s** later.",
        "他写了「%s」。",
        "Try <code>%s</code> later.",
    ],
    *['It says "he said "go" and %s then" there.', "Try ‹%s› later.", 'It is \\"%s\\" there.', "<!-- %s -->"],
    'The file has: "Hello.\n\n%s\n\nThank you."',
]
_BROKEN_UTF8 = [b"\xe4\xb8", b"\xed\xa0", b"\xad", b"\xff"]


@cache
def markers(name: str) -> tuple[str, ...]:
    """All that is special outside a call, in this format."""
    form = FORMATS[name]
    syntax = form.calls.syntax
    found = [form.think_open, form.think_close, form.answer_open, form.answer[1], *form.tool_response]
    found += [*form.calls.openers, *form.calls.closers, *syntax.strays]
    found += [marker for pair in syntax.inner_pairs for marker in pair]
    found += tags_in(form.channels.start, *form.reasoning) if form.channels else []
    return tuple(dict.fromkeys(marker for marker in found if marker[:1] in ("<", "[", "]")))


@cache
def fragments(name: str) -> tuple[bytes, ...]:
    """Markers, a call with each of its parts and starts, and whatever else a stage reacts to."""
    form = FORMATS[name]
    call = written(name, arguments={"text": "ab", "n": 1})
    parts = re.findall(r"<[^>]*>|[^<,:=(]+.?|.", call)
    starts = ["".join(parts[:size]) for size in range(1, len(parts), 1 + len(parts) // 24)]
    body = call.removeprefix(form.calls.blocks[0][0])
    nested = written(name, arguments={"n": [{"text": 'a"\n', "n": None}]})
    texts = [call, call, body, nested, *markers(name), *dict.fromkeys(parts), *starts, *_WORDS]
    if form.channels:
        texts += [form.channels.end + form.channels.start] * 3
    return (*(text.encode() for text in texts), *_BROKEN_UTF8)


def written(dialect: str, name: str = "note", arguments: Mapping[str, object] | None = None) -> str:
    """One call in a block of its own. A dialect's is spelled out here, as its template writes it."""
    if dialect not in DIALECTS:
        calls = FORMATS[dialect].calls
        return filled(calls.header, name) + calls.write([ToolCall("0", name, dict(arguments or {}))])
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


def cut(data: bytes, sizes: Sequence[int]) -> list[bytes]:
    parts, start = [], 0
    for size in cycle(sizes):
        if start >= len(data):
            break
        parts.append(data[start : start + size])
        start += size
    return parts


def summary(reply: Delta) -> tuple[object, ...]:
    """All of a reply that does not depend on tokens or on chance."""
    calls = [(call.index, call.name, call.arguments) for call in reply.calls]
    return reply.reasoning, reply.content, calls, reply.finish_reason, reply.stop_reason, reply.guard


def _framed(value: object) -> str:
    text = _raw(value)
    return f"\n{text}\n" if text.startswith("\n") else text


def _raw(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
