"""Makes a record of each choice, and appends it to the dump without holding up any reply."""

import logging
import secrets
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from queue import SimpleQueue

import msgspec
from msgspec.structs import replace

from weir_postprocess.service.dump_file import DumpFile
from weir_protocol.deltas import Delta, join
from weir_protocol.dump import DumpRecord, Unsent, marks_of
from weir_protocol.errors import WeirError
from weir_protocol.frames import Discarded, Origin, StreamHeader, TokenChunk
from weir_protocol.request import Request
from weir_runtime.logs import describe

log = logging.getLogger("weir")

_UNKNOWN = Origin("", "", "", "")
# Of the records that wait for a slow file.
_BUFFER_BYTES = 32 << 20
# A record is in the file before its reply ends, if that takes no longer than this, nor more than this share
# of the time.
_PATIENCE_SECONDS, _PATIENCE_SHARE = 0.25, 0.1
# The choices of a smaller request each repeat it, so that their lines can be read alone.
_LARGE_BYTES = 4096
_WARN_EVERY_SECONDS = 60
_CLOSE_SECONDS = 1.0


@dataclass(slots=True)
class Group:
    """What the records of one request's choices have in common."""

    request: Request | None = None
    name: str = ""
    # The request's bytes have been counted toward the buffer.
    buffered: bool = False
    # The number from `DumpFile.open` of the file that has a whole record of this group.
    written_to: int | None = None


@dataclass(slots=True)
class Trace:
    """What went into postprocess for one choice, and what came out."""

    chunks: list[TokenChunk] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    group: Group = field(default_factory=Group)


def new_traces(choices: int) -> dict[int, Trace]:
    group = Group()
    return {index: Trace(group=group) for index in range(choices)}


class Dump:
    """Its thread is a daemon, unlike an executor's, so that a file that hangs cannot hold up the exit."""

    def __init__(self, path: str) -> None:
        try:
            self._file = DumpFile(path)
        except OSError as error:
            raise WeirError(f"cannot write {path}: {error.strerror}", "dump") from None
        self._path, self._rested_at, self._warned_at = path, -float("inf"), -float("inf")
        self._queue: SimpleQueue[tuple[DumpRecord, bytes, Group, int, threading.Event]] = SimpleQueue()
        # The caller's thread writes the first of each pair, and the writer's the second.
        self._queued_bytes = self._done_bytes = self._refused = self._failed = 0
        self._last_done = threading.Event()
        self._last_done.set()
        threading.Thread(target=self._run, name="weir-dump", daemon=True).start()

    @property
    def dropped(self) -> int:
        """The records that could not be written."""
        return self._refused + self._failed

    def write(self, header: StreamHeader, index: int, trace: Trace) -> None:
        group, size = trace.group, len(header.sent) + len((header.origin or _UNKNOWN).prompt)
        if group.request is None:
            group.request = header.as_sent()
            group.name = secrets.token_hex(8) if size > _LARGE_BYTES and header.request.options.n > 1 else ""
        record = _record(header, group.request, index, trace)
        abridged = msgspec.json.encode(record.abridge())
        # The last one in may exceed the buffer, so that no record is too large.
        if self._queued_bytes - self._done_bytes < _BUFFER_BYTES:
            size = len(abridged) + size * (not group.buffered)
            self._queued_bytes += size
            group.buffered, self._last_done = True, threading.Event()
            self._queue.put((record, abridged, group, size, self._last_done))
            self._wait()
        else:
            self._refused += 1
            self._warn("it is written too slowly")

    def close(self) -> None:
        left = 0 if self._last_done.wait(_CLOSE_SECONDS) else self._queue.qsize() + 1
        if dropped := self.dropped + left:
            log.error("%d records are missing from %s", dropped, self._path)

    def _wait(self) -> None:
        began = time.monotonic()
        owed = max(self._rested_at - began, 0)
        if (patience := _PATIENCE_SECONDS - owed * _PATIENCE_SHARE) > 0:
            self._last_done.wait(patience)
            self._rested_at = began + owed + min(time.monotonic() - began, patience) / _PATIENCE_SHARE

    def _run(self) -> None:
        while True:
            self._append(*self._queue.get())

    def _append(
        self, record: DumpRecord, abridged: bytes, group: Group, size: int, done: threading.Event
    ) -> None:
        try:
            file_number = self._file.open()
            known = group.name and group.written_to == file_number
            self._file.append(abridged if known else msgspec.json.encode(record))
            group.written_to = file_number
        except Exception as error:
            self._failed += 1
            self._warn(describe(error))
        self._done_bytes += size
        done.set()

    def _warn(self, reason: str) -> None:
        if time.monotonic() - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            log.error("cannot write %s, so records are dropped: %s", self._path, reason)


def _record(header: StreamHeader, request: Request, index: int, trace: Trace) -> DumpRecord:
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
        request=request,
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
        group=trace.group.name,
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
