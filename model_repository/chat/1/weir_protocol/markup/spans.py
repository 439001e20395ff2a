"""What the tracker says of a run of bytes."""

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    REASONING = auto()
    CONTENT = auto()
    # `<think>` outside thinking, and the `</think>` that ends thinking.
    THINK_OPEN = auto()
    THINK_CLOSE = auto()
    STRAY_THINK_CLOSE = auto()
    TOOL_RESPONSE = auto()
    # The dialect's opener and closer, outside thinking.
    BLOCK_OPEN = auto()
    BLOCK_CLOSE = auto()
    # One call of a block: where it starts, and where its body is whole. Either may have no bytes.
    CALL_START = auto()
    CALL_END = auto()


class Span(NamedTuple):
    """Every byte fed is in exactly one span, in order."""

    kind: Kind
    data: bytes
    # The offset of `data` in the choice's output.
    start: int
