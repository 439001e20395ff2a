"""Appends a record of each choice to the dump file."""

import logging
import os

import msgspec

from weir_protocol.deltas import Delta
from weir_protocol.dump import DumpRecord
from weir_protocol.errors import WeirError
from weir_protocol.frames import StreamHeader, TokenChunk

log = logging.getLogger("weir")


class Dump:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._append(b"")
        except OSError as error:
            raise WeirError(f"cannot write {path}: {error.strerror}", "dump") from None

    def write(self, header: StreamHeader, index: int, chunks: list[TokenChunk], last: Delta | None) -> None:
        """`last` is the choice's final delta, if it came to one."""
        data = b"".join(text for chunk in chunks for text in chunk.texts)
        output = data.decode(errors="replace")
        ending = chunks[-1].ending if chunks else None
        record = DumpRecord(
            version=1,
            request=header.as_sent(),
            parser_config=header.parser_config,
            index=index,
            output=output,
            output_bytes=None if output.encode() == data else data,
            token_ids=[token for chunk in chunks for token in chunk.ids],
            ending=ending.cause if ending else "halted",
            finish_reason=last.finish_reason if last else None,
            guard=last.guard if last else None,
            guards=header.guards.level or "off",
        )
        try:
            self._append(msgspec.json.encode(record) + b"\n")
        except OSError as error:
            # A full disk is no reason to fail the answer.
            log.error("cannot write %s: %s", self._path, error.strerror)

    def _append(self, line: bytes) -> None:
        # Opened each time, so it can be rotated. It holds users' text, so only its owner reads it.
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(line)
