"""Takes a call's arguments out of the one undeclared key, such as `arguments`, that a model put them in."""

import re

from weir_formats.schema.validation import Validator
from weir_formats.values.json_text import compact_json, parsed
from weir_formats.values.near_json import near_json

_WRAPPERS = ("arguments", "args", "input", "kwargs", "parameters", "params")
_FIRST_KEY = re.compile(r'\s{0,64}(?:\{\s{0,64}(?:"(\w*)(")?)?)?')


class Unwrapper:
    """Holds the arguments' JSON for as long as its first key may be such a one."""

    def __init__(self) -> None:
        # Nothing is held any more, so the rest need not pass through here.
        self.done = False
        self._held: list[str] = []
        self._wrapped = False

    def read(self, fragment: str, schema: Validator | None, ended: bool, mends: dict[str, None]) -> str:
        self._held.append(fragment)
        if not ended and (self._wrapped or self._may_be_wrapped(schema)):
            return ""
        self.done, text = True, "".join(self._held)
        outer = parsed(text) if ended and schema and (self._wrapped or self._may_be_wrapped(schema)) else None
        if schema and isinstance(outer, dict) and len(outer) == 1:
            [inner] = outer.values()
            inner = near_json(inner) if isinstance(inner, str) else inner
            if isinstance(inner, dict) and not schema.has_undeclared_key(inner):
                mends["wrapper"] = None
                return compact_json(inner)
        return text

    def _may_be_wrapped(self, schema: Validator | None) -> bool:
        text = "".join(self._held)
        found = _FIRST_KEY.match(text)
        assert found
        key = found[1] or ""
        if found[2]:
            self._wrapped = bool(schema and key in _WRAPPERS and schema.shape.forbids(key))
            return self._wrapped
        return (
            bool(schema and schema.shape.closed)
            and found.end() == len(text)
            and any(name.startswith(key) for name in _WRAPPERS)
        )
