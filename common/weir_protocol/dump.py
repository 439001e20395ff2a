"""The lines that `--dump` writes and `weir replay` reads."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from weir_protocol.deltas import FinishReason
from weir_protocol.errors import WeirError
from weir_protocol.frames import Cause, ParserConfig
from weir_protocol.guards import GuardLevel
from weir_protocol.options import Replay
from weir_protocol.request import Request


class DumpRecord(Struct, frozen=True, kw_only=True):
    """One choice, as the model wrote it."""

    version: Literal[1]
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

    def replay_request(self) -> Request:
        """The request that sends this output through a server again."""
        config = self.parser_config
        replay = Replay(
            self.output,
            "length" if self.ending in ("max_tokens", "context") else "eos",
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
        return replace(self.request, options=options)


def read_records(path: Path) -> Iterator[DumpRecord]:
    """The records of a dump file. An error names the line at fault."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if text := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    yield msgspec.json.decode(text, type=DumpRecord)
                except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                    raise WeirError(f"{path}, line {number}: not a dump record in UTF-8: {error}") from None
