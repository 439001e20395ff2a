"""JSON text to values and back."""

import hashlib
import json
from typing import Any

import msgspec

INVALID = object()
_MARK = "\U0010fffd"


def parsed(text: str) -> object:
    """The value of this JSON, or INVALID."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return INVALID


def compact_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def in_open_string(start: str) -> object:
    """The value so far, if this start of JSON ends inside a string that is no key. Otherwise None.

    It is INVALID if no JSON starts this way.
    """
    # Imported here, so that the engine's GPU tests run on a machine without it.
    from pydantic_core import from_json

    try:
        # A number at the end may be unfinished.
        msgspec.json.decode(start.rstrip("+-.eE"))
    except msgspec.DecodeError as error:
        if "truncated" not in str(error):
            return INVALID
    except RecursionError:
        return INVALID
    try:
        value = last = from_json(start + _MARK, allow_partial="trailing-strings")
    except ValueError:
        return None
    while isinstance(last, dict | list) and last:
        parent, key = last, next(reversed(last)) if isinstance(last, dict) else -1
        last = parent[key]
    if last is value or not (isinstance(last, str) and last.endswith(_MARK)):
        return None
    parent[key] = last.removesuffix(_MARK)
    return value


def has_repeated_key(text: str) -> bool:
    repeated = []

    def look(members: list[tuple[str, Any]]) -> None:
        repeated.append(len({key for key, _ in members}) < len(members))

    json.loads(text, object_pairs_hook=look, parse_int=str)
    return any(repeated)


def call_digest(name: object, arguments: object) -> str:
    """The same for two calls that differ only in their keys' order or their spacing."""
    call = [name, None if arguments is INVALID else arguments]
    return hashlib.blake2b(msgspec.json.encode(call, order="sorted"), digest_size=12).hexdigest()
