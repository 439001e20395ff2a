"""Whether a call names a tool. One that does not is text, to the decoder and to postprocess alike."""

import re
from collections.abc import Container

from weir_protocol.formats.dialects import Dialect
from weir_protocol.formats.spans import Kind
from weir_protocol.formats.tracker import Tracker
from weir_protocol.frames import ParserConfig

_NAME = re.compile(r"[\w.:/@$-]+")
_NAME_MEMBER = re.compile(rb'"name"\s*:\s*"\s*[^"\s]')


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def tagged_name(text: str, declared: Container[str]) -> str:
    """The name in a call's tag. Prose that mentions the opener has none."""
    name = unquoted(text)
    return name if name in declared or _NAME.fullmatch(name) else ""


def has_name(call: bytes, dialect: Dialect, declared: Container[str]) -> bool:
    """`call` is the bytes from a CALL_START through its CALL_END."""
    spans = Tracker(ParserConfig(dialect.name)).feed(dialect.blocks[0][0].encode() + call)
    if dialect.tags:
        name = b"".join(span.data for span in spans if span.kind is Kind.NAME)
        return bool(tagged_name(name.decode(errors="replace"), declared))
    # Strings in the arguments count as code, so an argument called `name` is left out.
    return bool(_NAME_MEMBER.search(b"".join(span.data for span in spans if not span.code)))
