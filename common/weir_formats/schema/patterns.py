"""A schema's pattern, which is ECMAScript's, in the part of Rust's syntax that llguidance runs."""

import re

from weir_formats.errors import SchemaError

TOKEN = re.compile(
    r"(?P<escape>\\[pPux]\{[^}]{0,64}\}|\\.)|(?P<set>\[(?:\\.|[^\]\\])*+\])|(?P<look>\(\?<?[=!])"
    r"|(?P<count>\{\d+(?:,\d*)?\})|.",
    re.DOTALL,
)
# Rust reads these as something else, or not at all.
_RESPELLED = {
    "{": r"\{",
    "}": r"\}",
    r"\<": "<",
    r"\>": ">",
    r"\0": r"\x00",
    r"\Z": "$",
    "[^]": "(?s:.)",
}
_IN_SET = re.compile(r"\\[pP]\{[^}]{0,64}\}|\\.|[\[&~]", re.DOTALL)
_BOUNDARIES = (r"\b", r"\B")
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")


def runnable(pattern: str, keep_assertions: bool = False) -> tuple[str, bool]:
    """And whether it had assertions, which are left out. The rest of the pattern still holds."""
    if _POSIX_CLASS.search(pattern):
        return pattern, False
    kept, relaxed = [], False
    # The depth of groups, and that at which the assertion under way started.
    depth, assertion = 0, 0
    for token in TOKEN.finditer(pattern):
        text = token[0]
        depth += text == "(" or token.lastgroup == "look"
        assertion = assertion or depth * (token.lastgroup == "look")
        if (assertion or text in _BOUNDARIES) and not keep_assertions:
            relaxed = True
        elif token.lastgroup == "set" and text not in _RESPELLED:
            kept.append(f"[{_IN_SET.sub(_in_set, text[1:])}")
        else:
            kept.append(_RESPELLED.get(text, text))
        if text == ")":
            assertion, depth = assertion * (depth != assertion), depth - 1
        if depth < 0 or text in ("[", "\\"):
            break
    else:
        if not depth:
            return "".join(kept), relaxed
    raise SchemaError(f"the pattern {pattern[:80]!r} has a bracket that does not pair")


def _in_set(found: re.Match[str]) -> str:
    return _RESPELLED.get(found[0], found[0]) if found[0][0] == "\\" else f"\\{found[0]}"
