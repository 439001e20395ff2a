"""Generated model outputs, dense with whatever the tracker and the stages react to."""

import re
from functools import cache
from itertools import cycle

from hypothesis import strategies as st

from tests.postprocess.replies import written
from weir_protocol.dialects import DIALECTS

dialects = st.sampled_from(list(DIALECTS))
cuts = st.lists(st.integers(1, 12), min_size=1, max_size=5)

_COMMON = [
    *["<think>", "</think>", "<tool_response>", "</tool_response>", "<", "</", ">", "`", "```", "~~~", "\\"],
    *[
        "\n",
        "\n",
        "\n\n",
        " ",
        "  ",
        "\r\n",
        "user",
        "assistant",
        "assistant\n",
        "tool",
        "word",
        ". ",
        "é",
        "𠮷",
    ],
    *["null", "12", "EN", "D", "the bell rings over the bay\n" * 2, '"', "[", "]", "}"],
]


@cache
def outputs(dialect):
    call = written(dialect, arguments={"text": "ab", "n": 1})
    parts = re.findall(r"<[^>]*>|[^<,:]+.?", call)
    starts = ["".join(parts[:size]) for size in range(1, len(parts))]
    fragments = [text.encode() for text in [*_COMMON, call, call, *parts, *starts]]
    return st.lists(st.sampled_from([*fragments, b"\xe4\xb8", b"\xff"]), min_size=3, max_size=25).map(
        b"".join
    )


def cut(data, sizes):
    parts, start = [], 0
    for size in cycle(sizes):
        if start >= len(data):
            break
        parts.append(data[start : start + size])
        start += size
    return parts
