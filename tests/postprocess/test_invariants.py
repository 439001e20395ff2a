import json

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.writing import cut
from tests.postprocess.outputs import cuts, dialects
from tests.postprocess.replies import TOOLS, calls, shown, stream, tool, written
from weir_formats.dialects import DIALECTS
from weir_protocol.deltas import join

seeded = settings(derandomize=True, max_examples=200, deadline=None)

_AWKWARD = [
    "\n",
    " ",
    '"',
    "\\",
    "`",
    "<",
    "&amp;",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "null",
    "7",
    "é",
]
strings = st.text(max_size=8) | st.lists(st.sampled_from(_AWKWARD), max_size=6).map("".join)
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | strings
)
values = scalars | st.lists(scalars, max_size=3) | st.dictionaries(strings, scalars, max_size=3)
arguments = st.dictionaries(st.sampled_from(["name", "arguments", "a b", "é", "x-1"]), values, max_size=4)
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


@seeded
@given(dialects, st.lists(arguments, min_size=1, max_size=3), cuts)
def test_calls_written_from_any_arguments_come_back_equal(dialect, all_arguments, sizes):
    wanted = [(f"f{number}", own) for number, own in enumerate(all_arguments)]
    tools = [tool(name) for name, _ in wanted]
    for declared, own in zip(tools, all_arguments, strict=True):
        types = {key: {"type": _TYPES.get(type(value), "null")} for key, value in own.items()}
        declared["function"]["parameters"]["properties"] = types
    output = "\n".join(written(dialect, *call) for call in wanted).encode()
    got = join(stream(cut(output, sizes), dialect, tools=tools))
    assert json.dumps(calls(got)) == json.dumps(wanted)
    assert (got.content, got.finish_reason) == ("", "tool_calls")


_ORDINARY = ["<result>", "List<T>", "<thinking>", "<too", "`", "```", "\n", " ", "user", "a tool", '"', "\\"]
ordinary = st.lists(st.text(max_size=5) | st.sampled_from(_ORDINARY), max_size=15).map("".join)


@seeded
@given(dialects, ordinary)
def test_only_text_whose_meaning_is_open_is_held(dialect, text):
    held = text.removeprefix("".join(shown(list(text), dialect, tools=TOOLS, stop=["user!"]))).lstrip(
        " \t\r\n"
    )
    blocks, tags = DIALECTS[dialect].calls.blocks, DIALECTS[dialect].calls.syntax
    markers = ["<think>", "</think>", "<tool_response>", "</tool_response>", *sum(blocks, ())]
    markers += (
        [tags.name_open, tags.key_open, tags.value_open, tags.value_close] if dialect != "hermes" else []
    )
    word, bracket, rest = held.partition("<")
    assert any(start.startswith(word) for start in ("user!", "assistant"))
    assert any(marker.startswith(bracket + rest) for marker in markers)
