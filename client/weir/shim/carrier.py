"""The shim's end of a carrier: many replies over one gRPC stream, a bundle at a time."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress

import msgspec

from weir import wire
from weir.wire import Message
from weir_protocol.carriers import NOTHING, Bundle, Entry, Submission, Update, log_token
from weir_protocol.deltas import Delta
from weir_protocol.errors import WeirError
from weir_protocol.keys import Key
from weir_protocol.traces import TraceContext

# Past this many unread bytes a reply's generation is paused, until its client has read them.
UNREAD_BYTES = 256 << 10
_ACKNOWLEDGE_SECONDS = 0.5
# Triton does not stop while a gRPC stream is open, so an idle carrier soon closes.
_IDLE_SECONDS = 1.0
_CANCEL_SECONDS = 5
_MOST_UPDATE_BYTES = 256 << 10
_BUNDLES = msgspec.json.Decoder(Bundle)

Exchange = Callable[[AsyncIterator[Message]], AsyncGenerator[Message, None]]


class Replies:
    """One HTTP request's streams, one for each prompt. Their choices are numbered as one list."""

    def __init__(self, carrier: "Carrier", streams: range, choices: int) -> None:
        self._carrier, self._streams, self._choices = carrier, streams, choices
        self._unfinished = dict.fromkeys(streams, choices)
        # Those that the decoder has not ended. It may go on for a moment after a stop string.
        self._running = set(streams)
        self._announcements: dict[int, Delta] = {}
        self._unread: deque[Entry] = deque()
        self._unread_bytes = 0
        self._paused = False
        self._news = asyncio.Event()
        # The first error of any stream.
        self._error: WeirError | None = None

    async def accepted(self) -> Delta:
        """The first prompt's announcement, once the decoder has accepted every prompt."""
        while len(self._announcements) < len(self._streams):
            await self._wait()
        return self._announcements[self._streams[0]]

    async def read(self) -> list[Delta]:
        """The next deltas, or none at the end."""
        while self._unfinished:
            while not self._unread:
                self._pause(False)
                await self._wait()
            entry = self._unread.popleft()
            self._unread_bytes -= len(entry.data)
            if entry.last:
                if entry.stream in self._unfinished:
                    raise self._error or wire.cut_short()
                continue
            deltas = wire.decode_deltas(entry.data)
            for delta in deltas:
                delta.index += (entry.stream - self._streams[0]) * self._choices
                if delta.finish_reason:
                    self._finish_choice(entry.stream)
            return deltas
        return []

    def close(self) -> None:
        self._carrier.leave(self._streams, cancel=list(self._running))

    def put(self, entry: Entry) -> None:
        if entry.last and not entry.error:
            self._running.discard(entry.stream)
        if entry.error:
            self.fail(WeirError.read(entry.error))
        elif entry.stream in self._announcements:
            if entry.data != NOTHING:
                # A copy, so that a slow reader does not keep whole bundles.
                entry.data = entry.data.copy()
            self._unread.append(entry)
            self._unread_bytes += len(entry.data)
            if self._unread_bytes > UNREAD_BYTES:
                self._pause(True)
        elif entry.last:
            self.fail(wire.cut_short())
        else:
            [self._announcements[entry.stream]] = wire.decode_deltas(entry.data)
        self._news.set()

    def fail(self, error: WeirError) -> None:
        self._error = self._error or error
        self._news.set()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._news.clear()
        await self._news.wait()

    def _finish_choice(self, stream: int) -> None:
        self._unfinished[stream] -= 1
        if not self._unfinished[stream]:
            del self._unfinished[stream]

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._carrier.pause(list(self._unfinished), paused)


class Carrier:
    """It takes submissions while it is `open`: until it breaks, or has been idle for a second."""

    def __init__(self, model: str, exchange: Exchange) -> None:
        self.open = True
        self._model = model
        self._update = Update(secrets.token_hex(16))
        self._submissions: deque[Submission] = deque()
        self._changed = asyncio.Event()
        self._replies: dict[int, Replies] = {}
        self._next_stream = 0
        self._bundles_read = 0
        # By number, the bundles that overtook an earlier one.
        self._early: dict[int, Bundle] = {}
        self._task = asyncio.create_task(self._receive(exchange))

    def submit(
        self,
        inputs: list[dict[str, bytes]],
        choices: int,
        request_id: str,
        key: Key,
        trace: TraceContext | None,
    ) -> Replies:
        streams = range(self._next_stream, self._next_stream + len(inputs))
        self._next_stream = streams.stop
        replies = Replies(self, streams, choices)
        self._replies |= dict.fromkeys(streams, replies)
        group = secrets.token_hex(16) if len(inputs) > 1 else ""
        self._submissions += (
            Submission(n, request_id, of, key, group, trace) for n, of in zip(streams, inputs, strict=True)
        )
        self._changed.set()
        return replies

    def pause(self, streams: list[int], paused: bool) -> None:
        self._update.pauses |= dict.fromkeys(streams, paused)
        self._changed.set()

    def leave(self, streams: range, cancel: list[int]) -> None:
        for stream in streams:
            del self._replies[stream]
        if cancel:
            self._submissions = deque(each for each in self._submissions if each.stream not in streams)
            self._update.cancels += cancel
            self._changed.set()

    async def _requests(self) -> AsyncIterator[Message]:
        idle = 0.0
        while self.open:
            try:
                async with asyncio.timeout(_ACKNOWLEDGE_SECONDS):
                    await self._changed.wait()
            except TimeoutError:
                idle = 0.0 if self._replies else idle + _ACKNOWLEDGE_SECONDS
            if self._changed.is_set() or self._replies:
                idle = 0.0
                yield wire.carrier_request(self._model, self._next_update())
            elif idle >= _IDLE_SECONDS:
                self.open = False

    def _next_update(self) -> Update:
        update, self._update = self._update, Update(self._update.carrier)
        update.bundles_read, update.log_token, size = self._bundles_read, log_token(), 0
        while self._submissions and size < _MOST_UPDATE_BYTES:
            update.submissions.append(self._submissions.popleft())
            size += sum(map(len, update.submissions[-1].inputs.values()))
        if not self._submissions:
            self._changed.clear()
        return update

    async def _receive(self, exchange: Exchange) -> None:
        error = wire.cut_short()
        try:
            async with aclosing(exchange(self._requests())) as responses:
                async for response in responses:
                    if payload := wire.payload_of(response):
                        self._take(_BUNDLES.decode(payload))
        except WeirError as fault:
            # No client's own request is at fault.
            error = fault if fault.code in ("unavailable", "overloaded") else _broken(str(fault))
        except msgspec.DecodeError as fault:
            error = _broken(str(fault))
        finally:
            self.open = False
            for replies in self._replies.values():
                replies.fail(WeirError(error.message, code=error.code))
        if self._replies and error.code != "unavailable":
            await self._cancel_all(exchange)

    async def _cancel_all(self, exchange: Exchange) -> None:
        """After an error, Triton drops a request's frames, so postprocess cannot halt its streams."""
        update = Update(
            self._update.carrier, self._bundles_read, cancels=[*self._update.cancels, *self._replies]
        )

        async def once() -> AsyncIterator[Message]:
            yield wire.carrier_request(self._model, update)

        with suppress(WeirError, TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS), aclosing(exchange(once())) as responses:
                async for _ in responses:
                    pass

    def _take(self, bundle: Bundle) -> None:
        if bundle.number < self._bundles_read or self._early.setdefault(bundle.number, bundle) is not bundle:
            raise WeirError("the decoder has forgotten it")
        while due := self._early.pop(self._bundles_read, None):
            self._bundles_read += 1
            for entry in due.entries:
                if replies := self._replies.get(entry.stream):
                    replies.put(entry)


def _broken(cause: str) -> WeirError:
    return WeirError(f"the shim's stream to Triton broke: {cause}", code="server_error")
