"""How a message with images keeps its parts in one string, which the repairs can join and move like any."""

from collections.abc import Iterable

from weir_decoder.prompt.escaping import new_sentinel

_BOUNDARY, _IMAGE = new_sentinel(), new_sentinel()

# A text, or the number of one of the request's images.
Part = str | int


def joined(parts: Iterable[Part]) -> str:
    """Texts alone become one text, with a line break between them."""
    given = [part for part in parts if part != ""]
    texts = [part if isinstance(part, str) else f"{_IMAGE}{part}" for part in given]
    return "\n".join(texts) if texts == given else _BOUNDARY.join(["", *texts, ""])


def has_images(content: str) -> bool:
    return _BOUNDARY in content


def parts_of(content: str) -> list[Part]:
    texts = filter(None, content.split(_BOUNDARY))
    return [int(text.removeprefix(_IMAGE)) if text.startswith(_IMAGE) else text for text in texts]
