"""The words that a template looks for in a message's text, such as `/no_think`, found by trying them."""

import re

from weir_decoder.prompt.messages import Message, Role
from weir_decoder.prompt.probes import rendered
from weir_decoder.prompt.template import Template

# A short string in the template's source, with nothing that JSON would escape.
_LITERAL = re.compile(r"""(?=(['"])([^'"\\\n]{3,48})\1)""")
_ROLES: tuple[Role, ...] = ("user", "assistant", "user")
_NEUTRAL = "probeNeutral"


def keywords_of(template: Template) -> set[str]:
    """Those that make it write something other than the same prompt with that word in it."""
    literals = {text.strip() for _, text in _LITERAL.findall(template.source)}
    # A plain word is a key or a value that the template compares, which escaping would hide.
    words = {text for text in literals if re.search(r"[^\W\d_]{2}", text) and not text.isidentifier()}
    roles = ("system", *_ROLES) if _with_word(template, ("system", *_ROLES), _NEUTRAL) else _ROLES
    neutral = _with_word(template, roles, _NEUTRAL)
    return {word for word in words if _with_word(template, roles, word) != neutral.replace(_NEUTRAL, word)}


def _with_word(template: Template, roles: tuple[Role, ...], word: str) -> str:
    return rendered(template, [Message(role, f"probeBefore{word}probeAfter") for role in roles])
