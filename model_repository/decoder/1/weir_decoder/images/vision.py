"""All that the decoder knows of how a backend sees images."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

# The engine imports this, and its GPU tests run on a machine without Pillow.
if TYPE_CHECKING:
    from weir_decoder.images.picture import Picture


class Vision(Protocol):
    """Its methods are for any thread, and raise `WeirError` for a picture that the model cannot take."""

    # The text that the chat template writes for an image, and that the processor replaces.
    placeholder: str

    def expand(self, picture: "Picture") -> list[int]:
        """The tokens that the processor writes in place of the placeholder."""

    def missing(self, pictures: list["Picture"]) -> list["Picture"]:
        """Those that `encode` has yet to work on. Raises `overloaded` if there is no room for more."""

    def encode(self, picture: "Picture") -> object:
        """What the backend needs beside those tokens. Only for a request that has passed every check."""


class PlacedImage(NamedTuple):
    """`prompt[start : start + length]` is the picture's expansion, from its first special token to its last.

    Plain text at either end of an expansion, such as Gemma's blank lines, merges with the text beside it.
    """

    start: int
    length: int
    picture: "Picture"
    # From `Vision.encode`.
    encoded: object = None

    @property
    def digest(self) -> bytes:
        return self.picture.digest
