"""JSON text to values and back."""

import msgspec

INVALID = object()


def parsed(text: str) -> object:
    """The value of this JSON, or INVALID."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return INVALID


def quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
