"""Logprobs as a reply holds them until its end, and as OpenAI's APIs write them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from weir.shim.api import Json
from weir.shim.long_lists import LongLists
from weir_protocol.deltas import Delta, Logprob

# What OpenAI writes for a probability of zero, since JSON has no infinity.
_IMPOSSIBLE = -9999.0
_TOP = msgspec.msgpack.Decoder(list[tuple[int, bytes, float | None]])


class _PackedTop:
    """A `Logprob.top` in an eighth of the memory. It can only be iterated."""

    __slots__ = ("_data",)

    def __init__(self, top: tuple[Logprob, ...]) -> None:
        self._data = msgspec.msgpack.encode([(each.id, each.data, each.logprob) for each in top])

    def __iter__(self) -> Iterator[Logprob]:
        return (Logprob(*fields) for fields in _TOP.decode(self._data))


def packed(entries: list[Logprob]) -> list[Logprob]:
    def pack(entry: Logprob) -> Logprob:
        if not (entry.top and isinstance(entry.top, tuple)):
            return entry
        top: Any = _PackedTop(entry.top)
        return Logprob(entry.id, entry.data, entry.logprob, top)

    return list(map(pack, entries))


def for_keeping(delta: Delta) -> Delta:
    delta.logprobs, delta.prompt_logprobs = packed(delta.logprobs), packed(delta.prompt_logprobs)
    return delta


def spelling(entry: Logprob, as_id: bool = False) -> str:
    """A token's text. One that is not whole UTF-8 is spelled in bytes, so that no two look alike."""
    if as_id:
        return f"token_id:{entry.id}"
    try:
        return entry.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.data)


def token_logprobs(lists: LongLists, entries: list[Logprob], as_ids: bool = False) -> object:
    return lists.of(partial(_token_with_top, as_id=as_ids), entries)


def _token_with_top(entry: Logprob, as_id: bool) -> Json:
    return _token(entry, as_id) | {"top_logprobs": [_token(other, as_id) for other in entry.top]}


def _token(entry: Logprob, as_id: bool) -> Json:
    logprob = _IMPOSSIBLE if entry.logprob is None else entry.logprob
    return {"token": spelling(entry, as_id), "logprob": logprob, "bytes": list(entry.data)}
