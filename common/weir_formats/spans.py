"""What the tracker says of a run of bytes."""

from enum import IntEnum, auto

from msgspec import Struct


# An IntEnum hashes in C, and kinds are looked up for every token.
class Kind(IntEnum):
    """A marker that the model left out, but that the next one implies, is a span with no bytes."""

    REASONING = auto()
    CONTENT = auto()
    # The reasoning's opener outside thinking, and the closer that ends thinking.
    THINK_OPEN = auto()
    THINK_CLOSE = auto()
    STRAY_THINK_CLOSE = auto()
    TOOL_RESPONSE = auto()
    # One of the calls' openers, in thinking.
    LEAK = auto()
    # Any other markup that means nothing where it stands, such as a closer with no opener.
    MARKUP = auto()
    # An inner tag outside any call, from its opener through its closer.
    ORPHAN = auto()
    # No bytes. The text from here may be a call in a fence (if it is code), or one with no opener.
    POSSIBLE_CALL = auto()
    # A block's opener and closer, outside thinking.
    BLOCK_OPEN = auto()
    BLOCK_CLOSE = auto()
    # One call of a block: where it starts, and where its body is whole.
    CALL_START = auto()
    CALL_END = auto()
    # The parts of a call. A JSON body has no NAME: its members are keys and values like any other.
    NAME = auto()
    NAME_END = auto()
    KEY_START = auto()
    KEY = auto()
    VALUE_START = auto()
    VALUE = auto()
    VALUE_END = auto()
    # Whatever else stands in a block.
    FILLER = auto()
    # The format's own markup where it belongs, such as a header, the answer's wrapper or a string's quote.
    LAYOUT = auto()
    # Only stages send this: the id of the call that starts next, where the model's own must be kept.
    CALL_ID = auto()
    # No bytes. A call starts here, in a quotation. It is text, unless the quotation never closes.
    QUOTED_CALL = auto()


class Span(Struct, frozen=True, gc=False):
    """Every byte fed is in exactly one span, in order."""

    kind: Kind
    data: bytes
    # The offset of `data` in the choice's output.
    start: int
    # Code, or a string in a JSON answer or in a JSON call's arguments.
    code: bool = False
