"""The lines that `--dump` writes and `weir replay` reads."""

import codecs
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from weir_formats.parser_config import ParserConfig
from weir_protocol.deltas import Delta, FinishReason, Intervention
from weir_protocol.errors import WeirError
from weir_protocol.frames import Cause
from weir_protocol.guards import GUARD_NAMES, GuardLevel
from weir_protocol.options import Replay
from weir_protocol.request import IMAGE_PARTS, Request

_LINE_START = b'{"version":'


class Mark(Struct, frozen=True):
    """An intervention, with the byte of the output at which it took effect."""

    name: str
    token: int
    detail: str
    offset: int


def marks_of(interventions: Iterable[Intervention], texts: Iterable[bytes]) -> list[Mark]:
    """`texts` are the bytes of the output's tokens."""
    offsets, marks = [0, *accumulate(map(len, texts))], []
    for each in interventions:
        # A guard's stop names the last token of the reply, and so follows it.
        place = min(each.token + (each.name == "guard_stop"), len(offsets) - 1)
        marks.append(Mark(each.name, each.token, each.detail, offsets[place]))
    return marks


class Unsent(Struct, frozen=True, kw_only=True):
    """What the model wrote after `token` tokens, or `offset` bytes, and the decoder did not release."""

    fate: Literal["rolled_back", "withheld"]
    # The loop guard that rolled it back, if one did.
    guard: str | None
    token: int
    offset: int
    text: str
    # As `output_bytes`.
    text_bytes: bytes | None = None
    token_ids: list[int]


class DumpRecord(Struct, frozen=True, kw_only=True):
    """One choice, as the model wrote it. Version 2 added the fields after `guards`, and `time`."""

    version: Literal[1, 2]
    # When the request was accepted.
    time: datetime | None = None
    request: Request
    parser_config: ParserConfig | None = field(name="framing")
    index: int
    # Bytes that are not UTF-8 show here as U+FFFD, and `output_bytes` then has the original.
    output: str
    output_bytes: bytes | None = None
    token_ids: list[int]
    ending: Cause
    # None where the client left, or the request failed.
    finish_reason: FinishReason | None
    guard: str | None
    # The guards' level. Files without it were written before there was any other.
    guards: GuardLevel | Literal["off"] = "eager"
    # The served name, and the hub name or folder behind it.
    model: str = ""
    checkpoint: str = ""
    revision: str = ""
    prompt: str | None = None
    # In the order in which it happened.
    unsent: list[Unsent] = []
    interventions: list[Mark] = []
    reply: Delta | None = None
    # The choices of a large request have a `group` in common. All but the first in a file are `abridged`.
    group: str = ""
    abridged: bool = False

    def abridge(self) -> "DumpRecord":
        """Without what all choices of the request have in common."""
        request = Request(request_id=self.request.request_id)
        return replace(self, abridged=True, request=request, parser_config=None, prompt=None)

    def completed_from(self, other: "DumpRecord") -> "DumpRecord":
        return replace(
            self,
            abridged=False,
            request=other.request,
            parser_config=other.parser_config,
            prompt=other.prompt,
        )

    @property
    def data(self) -> bytes:
        return self.output_bytes or self.output.encode()

    @property
    def guards_that_acted(self) -> set[str]:
        """Those that ended the reply, rolled it back or closed its thinking."""
        return set(GUARD_NAMES) & {self.guard, *(mark.detail for mark in self.interventions)}

    def attempts(self) -> list[tuple[Unsent, str]]:
        """Each unsent run, with the whole output as it stood just before that run was taken away."""
        found, data = [], self.data
        for unsent in reversed(self.unsent):
            data = data[: unsent.offset] + (unsent.text_bytes or unsent.text.encode())
            found.append((unsent, data.decode(errors="replace")))
        return found[::-1]

    def replay_request(self) -> Request:
        """The request that sends this output through a server again, with the loop that a guard cut off."""
        cut = self.ending in GUARD_NAMES and self.unsent and self.unsent[-1].fate == "withheld"
        text = self.attempts()[-1][1] if cut else self.output
        return self.request_for(text, "length" if self.ending in ("max_tokens", "context") else "eos")

    def request_for(self, text: str, end: Literal["eos", "length"]) -> Request:
        """The recorded request, with `text` in place of what the model would write."""
        config = self.parser_config
        replay = Replay(
            text,
            end,
            config.dialect if config else None,
            config.starts_in_thinking if config else None,
            config.format if config else None,
        )
        # The replaying model has another tokenizer, so these ids and counts would mean something else.
        options = replace(
            self.request.options,
            replay=replay,
            guards=self.guards if self.request.options.guards and self.guards != "off" else False,
            n=1,
            max_tokens=None,
            min_tokens=0,
            stop_token_ids=(),
            logit_bias={},
            allowed_token_ids=(),
        )
        # The output is given, so no image need be fetched or seen. Those left out are to be left out again.
        left_out = any((mark.name, mark.detail) == ("input_left_out", "image") for mark in self.interventions)
        messages = self.request.messages and [
            message if left_out and message["role"] != "user" else _without_images(message)
            for message in self.request.messages
        ]
        return replace(self.request, messages=messages, options=options)


def _without_images(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "assistant" or not isinstance(content := message.get("content"), list | dict):
        return message
    parts = content if isinstance(content, list) else [content]
    kept = ["[image]" if isinstance(p, dict) and p.get("type") in IMAGE_PARTS else p for p in parts]
    return message if kept == parts else message | {"content": kept}


class TornLine(WeirError):
    """A record whose writing was cut off, by a crash or a full disk."""


def read_numbered(path: Path, skip: Callable[[WeirError], None]) -> Iterator[tuple[int, DumpRecord]]:
    """Each record with its number, from 1, and none abridged. `skip` is told of a line that is none."""
    # The whole record of each group with choices still to come, and how many have come.
    whole: dict[str, DumpRecord] = {}
    seen: Counter[str] = Counter()
    for count, (place, text) in enumerate(_lines(path), 1):
        try:
            record = msgspec.json.decode(text, type=DumpRecord)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            skip(_line_error(place, text, error))
            continue
        group = record.group
        if record.abridged:
            if group not in whole:
                skip(WeirError(f"{place}: its request is missing, with the first line of group {group!r}"))
                continue
            record = record.completed_from(whole[group])
        if group:
            whole[group] = record
            seen[group] += 1
            if seen[group] == record.request.options.n:
                del whole[group], seen[group]
        yield count, record


def _lines(path: Path) -> Iterator[tuple[str, bytes]]:
    """Those that the file has now, each with its place. A server that replays them may be adding more."""
    with path.open("rb") as file:
        left = path.stat().st_size if path.is_file() else math.inf
        if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise WeirError(f"{path} is in UTF-16; save it as UTF-8")
        for number, line in enumerate(file, 1):
            if left <= 0:
                return
            left -= len(line)
            # After a power cut, a file may end in zeros.
            if text := line.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\0"):
                yield f"{path}, line {number}", text


def _line_error(place: str, text: bytes, error: Exception) -> WeirError:
    if _LINE_START.startswith(text[: len(_LINE_START)]) and (
        not text.endswith(b"}") or "truncated" in str(error)
    ):
        return TornLine(f"{place}: the record is cut off")
    return WeirError(f"{place}: not a dump record in UTF-8: {error}")
