"""Appends a record of each choice to the dump file."""

import logging
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from weir_protocol.deltas import Delta, join
from weir_protocol.dump import DumpRecord, Unsent, marks_of
from weir_protocol.errors import WeirError
from weir_protocol.frames import Discarded, Origin, StreamHeader, TokenChunk

log = logging.getLogger("weir")

_UNKNOWN = Origin("", "", "", "")


@dataclass(slots=True)
class Trace:
    """What went into postprocess for one choice, and what came out."""

    chunks: list[TokenChunk] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    started: datetime = field(default_factory=lambda: datetime.now(UTC))


class Dump:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._append(b"")
        except OSError as error:
            raise WeirError(f"cannot write {path}: {error.strerror}", "dump") from None

    def write(self, header: StreamHeader, index: int, trace: Trace) -> None:
        try:
            self._append(msgspec.json.encode(_record(header, index, trace)) + b"\n")
        except OSError as error:
            # A full disk is no reason to fail the answer.
            log.error("cannot write %s: %s", self._path, error.strerror)

    def _append(self, line: bytes) -> None:
        # Opened each time, so it can be rotated. It holds users' text, so only its owner reads it.
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(b"\n" + line if line and self._ends_in_a_torn_line() else line)

    def _ends_in_a_torn_line(self) -> bool:
        """After a crash or a full disk. The next record must not be lost with it."""
        if not (os.path.isfile(self._path) and os.access(self._path, os.R_OK)):
            return False
        with open(self._path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            return file.read(1) not in (b"", b"\n")


def _record(header: StreamHeader, index: int, trace: Trace) -> DumpRecord:
    chunks, origin = trace.chunks, header.origin or _UNKNOWN
    texts = [text for chunk in chunks for text in chunk.texts]
    output, output_bytes = _decoded(b"".join(texts))
    ending = chunks[-1].ending if chunks else None
    reply = join(trace.deltas or [Delta(index=index)])
    # A reply lists them only at its end. Until then, those of the token rules are known.
    interventions = (
        reply.interventions if reply.finish_reason else [e for c in chunks for e in c.interventions]
    )
    return DumpRecord(
        version=2,
        time=trace.started,
        request=header.as_sent(),
        parser_config=header.parser_config,
        index=index,
        output=output,
        output_bytes=output_bytes,
        token_ids=[token for chunk in chunks for token in chunk.ids],
        ending=ending.cause if ending else "halted",
        finish_reason=reply.finish_reason,
        guard=reply.guard,
        guards=header.guards.level or "off",
        model=origin.model,
        checkpoint=origin.checkpoint,
        revision=origin.revision,
        prompt=origin.prompt if header.origin else None,
        unsent=[_unsent(each) for chunk in chunks for each in chunk.discarded],
        interventions=marks_of(interventions, texts),
        reply=replace(reply, token_ids=[], logprobs=[], prompt_logprobs=[], interventions=[]),
    )


def _unsent(run: Discarded) -> Unsent:
    text, text_bytes = _decoded(run.data)
    return Unsent(
        fate=run.fate,
        guard=run.guard,
        token=run.token,
        offset=run.offset,
        text=text,
        text_bytes=text_bytes,
        token_ids=run.ids,
    )


def _decoded(data: bytes) -> tuple[str, bytes | None]:
    """The text, and the bytes too if it does not give them back."""
    text = data.decode(errors="replace")
    return text, None if text.encode() == data else data
