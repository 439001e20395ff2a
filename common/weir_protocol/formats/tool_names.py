"""Names and keys as models write them in tags."""

import re
from collections.abc import Container

_NAME = re.compile(r"[\w.:/@$-]+")
_STRING_ATTRIBUTE = re.compile(r"""\sstring=["']?(true|false)["']?\Z""")


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def tagged_name(text: str, declared: Container[str]) -> str:
    """The name in a call's tag. Prose that mentions the opener has none."""
    name = unquoted(text)
    return name if name in declared or _NAME.fullmatch(name) else ""


def argument_key(text: str) -> tuple[str, bool | None]:
    """The key in an argument's tag, and whether the tag says that its value is a string."""
    if attribute := _STRING_ATTRIBUTE.search(text := text.strip()):
        return unquoted(text[: attribute.start()]), attribute[1] == "true"
    return unquoted(text), None
