"""Appends a record of each choice to the dump file."""

import logging
import os

import msgspec

from weir_protocol.deltas import Delta
from weir_protocol.dump import Record
from weir_protocol.errors import WeirError
from weir_protocol.frames import Opening, Piece

log = logging.getLogger("weir")


class Dump:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._append(b"")
        except OSError as error:
            raise WeirError(f"cannot write {path}: {error.strerror}", "dump") from None

    def write(self, opening: Opening, index: int, pieces: list[Piece], last: Delta | None) -> None:
        """`last` is the choice's final delta, if it came to one."""
        data = b"".join(text for piece in pieces for text in piece.texts)
        output = data.decode(errors="replace")
        ending = pieces[-1].ending if pieces else None
        record = Record(
            version=1,
            request=opening.as_sent(),
            framing=opening.framing,
            index=index,
            output=output,
            output_bytes=None if output.encode() == data else data,
            token_ids=[token for piece in pieces for token in piece.ids],
            ending=ending.cause if ending else "halted",
            finish_reason=last.finish_reason if last else None,
            guard=last.guard if last else None,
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
