"""Learns a call's body, which runs from its name to the end of its arguments."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from weir_decoder.prompt.learning.atoms import Atoms
from weir_decoder.prompt.learning.samples import ONE_ARGUMENT, Arguments
from weir_decoder.prompt.probes import IDS, KEYS, NAMES, VALUES
from weir_formats.arguments.elements.syntax import Elements
from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.arguments.tagged.syntax import CDATA, Tags
from weir_formats.chat_format import Syntax
from weir_formats.markers import ID, NAME, TAG, any_of

# What the template writes for calls with these arguments.
Write = Callable[[Arguments], str]

# A call's id, or its number.
_ANY_ID = re.compile(rf"{any_of(IDS)}|(?<!\w)[012](?!\w)")
_NUMBER = 4217


class Body(NamedTuple):
    syntax: Syntax
    # Matches a body, to whichever tool.
    pattern: re.Pattern[str]

    def split(self, calls: str) -> list[str]:
        """What stands around the bodies."""
        return self.pattern.split(_slotted(calls))

    def framed(self, call_open: str, call_close: str) -> Syntax:
        if isinstance(self.syntax, JsonObject):
            return replace(self.syntax, call_open=call_open.lstrip(), call_close=call_close.rstrip())
        # A fence after JSON needs its newline.
        call_close = call_close.rstrip() if isinstance(self.syntax, JsonArguments) else call_close.strip()
        return replace(self.syntax, name_open=call_open.lstrip(), call_close=call_close)


def read_body(write: Write, atoms: Atoms) -> Body | None:
    """Raises ValueError if the markers that it finds make no syntax."""
    text = write(ONE_ARGUMENT)
    key_at = text.find(KEYS[0])
    name_at = text.rfind(NAMES[0], 0, key_at)
    for start, end, value in _objects(text):
        if whole := _json_object(value):
            return _body(whole, text[start:end])
        if value == ONE_ARGUMENT and name_at >= 0:
            return _body(
                JsonArguments(name_close=_slotted(text[name_at + len(NAMES[0]) : start])), text[name_at:end]
            )
    if name_at < 0:
        return None
    syntax, value_close = _keyed(write, atoms)
    return _body(syntax, text[name_at : text.index(value_close, text.index(VALUES[0])) + len(value_close)])


def _body(syntax: Syntax, text: str) -> Body:
    # A list may be indented.
    return Body(syntax, re.compile(r"\s*".join(map(re.escape, _slotted(text).split()))))


def _slotted(text: str) -> str:
    return _ANY_ID.sub(ID, re.sub(any_of(NAMES), NAME, text))


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield brace.start(), end, value


def _json_object(members: dict[str, Any]) -> JsonObject | None:
    keys, values = [*members], [*members.values()]
    if NAMES[0] not in values or ONE_ARGUMENT not in values:
        return None
    name, arguments = values.index(NAMES[0]), values.index(ONE_ARGUMENT)
    return JsonObject(
        name_key=keys[name],
        arguments_key=keys[arguments],
        leading=tuple(keys[: min(name, arguments)]),
        trailing=tuple(keys[max(name, arguments) + 1 :]),
    )


def _between(text: str, left: str, right: str) -> str:
    """From the last `left` before `right`."""
    before, found, _ = text.partition(right)
    if not (found and left in before):
        raise ValueError("the template drops a part of the call")
    return before.rpartition(left)[2]


def _keyed(write: Write, atoms: Atoms) -> tuple[Syntax, str]:
    """The syntax, and what ends the body after its last value."""
    text = write(dict(zip(KEYS, VALUES, strict=True)))
    to_key = _slotted(_between(text, NAMES[0], KEYS[0]))
    to_value = _between(text.replace(KEYS[0], "\0", 1), "\0", VALUES[0])
    to_next = _between(text, VALUES[0], KEYS[1])
    for brackets in ("()", "{}"):
        if to_key.rstrip().endswith(brackets[0]) and (assign := to_value.strip()[:1]) in ("=", ":"):
            quote = to_value.strip()[1:].strip()
            escapes = not quote or f"{VALUES[0]}\\n" in write({KEYS[0]: f"{VALUES[0]}\n."})
            fields = {"brackets": brackets, "assign": assign, "quote": quote, "escapes": escapes}
            return Literals(name_close=to_key.rstrip()[:-1], **fields), brackets[1]  # type: ignore[arg-type]
    value_close, key_open = atoms.split_end(to_next, to_key)
    name_close, value_close = atoms.split_end(to_key, key_open)[0].strip(), value_close.strip()
    if KEYS[0] in value_close:
        item = _between(write({KEYS[0]: [VALUES[0]]}).replace(KEYS[0], "\0", 1), "\0", VALUES[0])
        return Elements(
            name_open="<",
            name_close=name_close,
            call_close=">",
            key_open=key_open,
            end_open=value_close.partition(KEYS[0])[0],
            key_close=to_value,
            item=item.rpartition(key_open)[2].removesuffix(to_value) or "item",
        ), value_close
    framed = to_value.endswith("\n") and to_next.startswith("\n")
    tags = Tags(
        name_close=name_close,
        key_open=key_open,
        value_close=value_close,
        framed=framed,
        verbatim=not framed,
        cdata=CDATA[0] in write({KEYS[0]: "<\n"}),
        **_value_openers(write, atoms, to_value.rstrip("\n")),
    )
    return tags, value_close


def _value_openers(write: Write, atoms: Atoms, to_string: str) -> dict[str, Any]:
    """Between a key and its value. Some formats say there what type the value has."""
    to_number, to_list = (
        _between(write({KEYS[0]: value}), KEYS[0], spelled).rstrip("\n")
        for value, spelled in ((_NUMBER, str(_NUMBER)), ([VALUES[0]], VALUES[0]))
    )
    key_close = atoms.of(to_string)[0] if atoms.of(to_string) else ""
    rest = to_string.removeprefix(key_close)
    if to_number == to_string:
        own_tag = TAG.fullmatch(key_close) and TAG.fullmatch(rest.strip())
        return {"key_close": key_close, "value_open": rest.strip()} if own_tag else {"key_close": to_string}
    if not to_list.startswith(to_number):
        same, other = atoms.split_start(to_number, to_list)
        to_number = same + re.sub(r"\w+", ID, other, count=1)
    return {"key_close": key_close, "string_open": rest, "value_open": to_number.removeprefix(key_close)}
