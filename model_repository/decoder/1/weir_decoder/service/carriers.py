"""The decoder's end of the carriers: takes the shim's updates, and bundles their streams' frames."""

import hmac
import logging
import threading
from collections.abc import Callable, Iterator

import msgspec

from weir_decoder.service.inputs import RawRequest
from weir_decoder.service.pacer import InFlight
from weir_decoder.service.sinks import Sink
from weir_protocol.carriers import NOTHING, Bundle, Entry, Update, log_token
from weir_protocol.errors import WeirError
from weir_protocol.frames import Frame
from weir_protocol.tensors import json_tensor
from weir_runtime.logs import as_error
from weir_runtime.responder import TritonResponder

log = logging.getLogger("weir")

# Seconds after which a carrier with no streams is forgotten. The shim gives one up much sooner.
_FORGET = 60.0
# The shim acknowledges a bundle only with its next update, so it gets this many seconds more.
_GRACE = 1.0
# A larger bundle would save little, and postprocess and the shim could not work on it side by side.
_MOST_ENTRIES = 64
_MOST_BYTES = 1 << 20
_UPDATES = msgspec.msgpack.Decoder(Update)


class CarriedSink(Sink):
    bundled = True

    def __init__(self, carrier: "Carrier", number: int) -> None:
        self._carrier, self._number = carrier, number

    def send(self, frame: Frame) -> None:
        self._carrier.add(Entry(self._number, msgspec.Raw(msgspec.json.encode(frame))))

    def end(self, frame: Frame | None, error: WeirError | None) -> None:
        data = msgspec.Raw(msgspec.json.encode(frame)) if frame else NOTHING
        self._carrier.add(Entry(self._number, data, error.written() if error else "", last=True))

    def lag(self, now: float) -> float:
        with self._carrier.lock:
            return self._carrier.in_flight.lag(now) - _GRACE


class Carrier:
    def __init__(self, first: Update, changed: Callable[["Carrier"], None]) -> None:
        self.lock = threading.Lock()
        self.sinks: dict[int, CarriedSink] = {}
        self.in_flight = InFlight()
        self.heard_at = 0.0
        self._changed, self._number = changed, first.bundles_read
        token = first.log_token.encode()
        self._logged_by_shim = bool(token) and hmac.compare_digest(token, log_token().encode())
        # Its Triton requests, oldest first. Bundles go to the newest, and the others are to be ended.
        self._requests: list[TritonResponder] = []
        self._entries: list[Entry] = []
        # A bundle was lost. The shim learns of it from the answer to its next update.
        self._broken = False

    def take(self, update: Update, responder: TritonResponder) -> list[tuple[RawRequest, Sink]]:
        """Returns the new requests."""
        new: list[tuple[RawRequest, Sink]] = []
        with self.lock:
            if self._broken:
                raise WeirError("a bundle of frames could not be sent", code="server_error")
            self._requests.append(responder)
            self.in_flight.acknowledge(update.bundles_read - 1)
            for each in update.submissions:
                if each.stream not in self.sinks:
                    sink = self.sinks[each.stream] = CarriedSink(self, each.stream)
                    request = RawRequest(
                        each.inputs,
                        {"stream": True},
                        request_id=each.request_id,
                        key=each.key,
                        group=each.group,
                        trace=each.trace,
                    )
                    new.append((request._replace(logged_by_shim=self._logged_by_shim), sink))
            for number in self.sinks.keys() & update.cancels:
                self.sinks[number].left = True
            for number in self.sinks.keys() & update.pauses:
                self.sinks[number].paused = update.pauses[number]
        self._changed(self)
        return new

    def add(self, entry: Entry) -> None:
        with self.lock:
            self._entries.append(entry)
            if entry.last:
                del self.sinks[entry.stream]
        self._changed(self)

    def flush(self, now: float) -> None:
        with self.lock:
            requests, bundles = self._requests, list(self._bundles(now))
            # With no streams it holds no request, which would keep Triton from unloading or stopping.
            self._requests = requests[-1:] if self.sinks else []
            ended = requests[: len(requests) - len(self._requests)]
        for bundle in bundles:
            if not _tried(_send, requests[-1], bundle):
                with self.lock:
                    self._broken = True
                    for sink in self.sinks.values():
                        sink.left = True
        for request in ended:
            _tried(request.finish)

    def _bundles(self, now: float) -> Iterator[Bundle]:
        entries, self._entries = self._entries, []
        start = size = 0
        for end, entry in enumerate(entries, 1):
            size += len(entry.data)
            if end - start == _MOST_ENTRIES or size >= _MOST_BYTES or end == len(entries):
                self.in_flight.add(self._number, now)
                yield Bundle(self._number, entries[start:end], self._logged_by_shim)
                self._number, start, size = self._number + 1, end, 0


class Carriers:
    """One thread may `take`, and one may `flush`."""

    def __init__(self) -> None:
        self._carriers: dict[str, Carrier] = {}
        self._changed: set[Carrier] = set()

    def take(self, data: bytes, responder: TritonResponder, now: float) -> list[tuple[RawRequest, Sink]]:
        try:
            update = _UPDATES.decode(data)
        except (ValueError, RecursionError) as error:
            raise WeirError(f"does not hold a carrier's update: {error}", "sampling_parameters") from None
        if not (carrier := self._carriers.get(update.carrier)):
            self._carriers = {
                n: c for n, c in self._carriers.items() if c.sinks or now - c.heard_at < _FORGET
            }
            carrier = self._carriers[update.carrier] = Carrier(update, self._changed.add)
        carrier.heard_at = now
        return carrier.take(update, responder)

    def flush(self, now: float) -> None:
        while self._changed:
            self._changed.pop().flush(now)


def _send(request: TritonResponder, bundle: Bundle) -> None:
    try:
        request.send(json_tensor("frame", bundle))
    except Exception as fault:
        # The shim waits for every number, so a small bundle that fails these streams takes this one's place.
        error = as_error(fault, "a frame was lost").written()
        failed = [Entry(n, error=error, last=True) for n in {each.stream for each in bundle.entries}]
        request.send(json_tensor("frame", Bundle(bundle.number, failed)))
        log.error("a bundle could not be sent: %s", error)


def _tried(send: Callable[..., None], *arguments: object) -> bool:
    """The thread that sends must outlive any fault, such as a full /dev/shm."""
    try:
        send(*arguments)
    except Exception:
        log.exception("a bundle could not be sent")
        return False
    return True
