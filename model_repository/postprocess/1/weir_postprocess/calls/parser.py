"""What the two ways of writing a call have in common."""

import msgspec

from weir_protocol.formats.spans import Kind

INVALID = object()


def parsed(text: str) -> object:
    """The value of this JSON, or INVALID."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return INVALID


def quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


class CallParser:
    """One call, read part by part."""

    def __init__(self) -> None:
        # Empty until it is known.
        self.name = ""
        # What had to be mended to read it, each kind once.
        self.mends: dict[str, None] = {}
        # It has members beside its name and its arguments, which the client does not get.
        self.left_out_members = False
        self._json: list[str] = []

    def read(self, kind: Kind, text: str, code: bool) -> None:
        raise NotImplementedError

    def whole_without_closer(self) -> bool:
        """Whether the body is whole although the tracker has not seen it end."""
        return False

    def can_be_run(self) -> bool:
        """Whether the arguments of a call that has ended are a JSON object."""
        return True

    def take(self) -> str:
        """The JSON of the arguments that has not been taken yet."""
        fragment = "".join(self._json)
        self._json.clear()
        return fragment
