"""The decoder's end of the carriers: unpacks their orders, and bundles their streams' frames."""

import hmac
import logging
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
import numpy as np

from weir_decoder.service.inputs import TritonRequest
from weir_decoder.service.unseen import Unseen
from weir_protocol.carriers import NOTHING, Bundle, Entry, Orders, Submission, log_token
from weir_protocol.errors import WeirError
from weir_protocol.tensors import Tensors, strings
from weir_runtime.logs import describe
from weir_runtime.responder import Responder

log = logging.getLogger("weir")

# Seconds after which a carrier with no streams is forgotten. The shim gives one up much sooner.
_FORGET = 60.0
# A larger bundle would save little, and postprocess and the shim could not work on it side by side.
_MOST_ENTRIES = 64
_MOST_BYTES = 1 << 20
_PARAMETERS = '{"stream":true}'
_ORDERS = msgspec.msgpack.Decoder(Orders)


class Carrier:
    """The lock of `Carriers` protects it."""

    def __init__(self, number: int, logged_by_shim: bool) -> None:
        self.logged_by_shim = logged_by_shim
        self.streams: dict[int, CarriedStream] = {}
        # Its Triton requests, oldest first. Bundles go to the newest, and the others are to be ended.
        self.requests: list[Responder] = []
        self.entries: list[Entry] = []
        self.number = number
        # The bundles that the shim has yet to read.
        self.unseen = Unseen()
        self.heard_at = 0.0
        # A bundle was lost. The shim learns of it from the answer to its next orders.
        self.broken = False

    def bundles(self, now: float) -> Iterator[Bundle]:
        entries, self.entries = self.entries, []
        start = size = 0
        for end, entry in enumerate(entries, 1):
            size += len(entry.data)
            if end - start == _MOST_ENTRIES or size >= _MOST_BYTES or end == len(entries):
                self.unseen.add(self.number, now)
                yield Bundle(self.number, entries[start:end], self.logged_by_shim)
                self.number, start, size = self.number + 1, end, 0


class CarriedStream:
    """A `Responder` that adds to its carrier's next bundle."""

    def __init__(self, carriers: "Carriers", carrier: Carrier, number: int) -> None:
        self._carriers, self._carrier, self._number = carriers, carrier, number
        # What the shim has last said of it.
        self.paused = False
        self.left = False

    def send(self, outputs: Tensors) -> None:
        self._carriers.add(self._carrier, Entry(self._number, msgspec.Raw(outputs["frame"][0])))

    def finish(self, outputs: Tensors | None = None) -> None:
        data = msgspec.Raw(outputs["frame"][0]) if outputs else NOTHING
        self._carriers.add(self._carrier, Entry(self._number, data, last=True))

    def fail(self, error: WeirError) -> None:
        written = error.written().encode(errors="replace").decode()
        self._carriers.add(self._carrier, Entry(self._number, error=written, last=True))

    def cancelled(self) -> bool:
        return self.left

    def lag(self, now: float) -> float:
        """For how long the oldest bundle that the shim has not read has been under way."""
        return self._carriers.lag(self._carrier, now)


class Carriers:
    """Only one thread may `flush`. `wake` asks it to."""

    def __init__(self, wake: Callable[[], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._wake, self._clock = wake, clock
        self._lock = threading.Lock()
        self._carriers: dict[str, Carrier] = {}
        # Those with something to flush, in order.
        self._changed: dict[Carrier, None] = {}

    def take(self, request: TritonRequest, responder: Responder) -> list[tuple[TritonRequest, CarriedStream]]:
        """Carry out a request's orders. Returns the submissions, each as if it had come by itself."""
        try:
            orders = _ORDERS.decode(request.inputs["sampling_parameters"][0])
            requests = {each.stream: _as_request(each, _is_logged(orders)) for each in orders.submissions}
        except (KeyError, ValueError, RecursionError) as error:
            raise WeirError(f"does not hold a carrier's orders: {error}", "sampling_parameters") from None
        with self._lock:
            carrier = self._find(orders)
            if carrier.broken:
                raise WeirError("a bundle of frames could not be sent", code="server_error")
            carrier.requests.append(responder)
            carrier.unseen.acknowledge(orders.seen - 1)
            new = {n: CarriedStream(self, carrier, n) for n in requests if n not in carrier.streams}
            carrier.streams |= new
            for number in filter(carrier.streams.__contains__, orders.cancels):
                carrier.streams[number].left = True
            for number in filter(carrier.streams.__contains__, orders.pauses):
                carrier.streams[number].paused = orders.pauses[number]
            self._changed[carrier] = None
        return [(requests[number], stream) for number, stream in new.items()]

    def add(self, carrier: Carrier, entry: Entry) -> None:
        with self._lock:
            carrier.entries.append(entry)
            if entry.last:
                del carrier.streams[entry.stream]
            self._changed[carrier] = None
        self._wake()

    def lag(self, carrier: Carrier, now: float) -> float:
        with self._lock:
            return carrier.unseen.lag(now)

    def flush(self) -> None:
        with self._lock:
            changed, self._changed = self._changed, {}
        for carrier in changed:
            with self._lock:
                requests, bundles = carrier.requests, list(carrier.bundles(self._clock()))
                # With no streams it holds no request, which would keep Triton from unloading or stopping.
                carrier.requests = requests[-1:] if carrier.streams else []
                ended = requests[: len(requests) - len(carrier.requests)]
            for bundle in bundles:
                if not _tried(partial(_send, requests[-1], bundle)):
                    self._break(carrier)
            for request in ended:
                _tried(request.finish)

    def _break(self, carrier: Carrier) -> None:
        with self._lock:
            carrier.broken = True
            for stream in carrier.streams.values():
                stream.left = True

    def _find(self, orders: Orders) -> Carrier:
        now = self._clock()
        if not (carrier := self._carriers.get(orders.carrier)):
            self._carriers = {
                name: each
                for name, each in self._carriers.items()
                if each.streams or now - each.heard_at < _FORGET
            }
            carrier = self._carriers[orders.carrier] = Carrier(orders.seen, _is_logged(orders))
        carrier.heard_at = now
        return carrier


def _send(request: Responder, bundle: Bundle) -> None:
    try:
        request.send({"frame": strings(msgspec.json.encode(bundle))})
    except Exception as fault:
        # The shim waits for every number, so a small bundle that fails these streams takes this one's place.
        lost = WeirError(f"a frame was lost: {describe(fault)}", code="server_error")
        error = (fault if isinstance(fault, WeirError) else lost).written()
        failed = [
            Entry(stream, error=error, last=True) for stream in {each.stream for each in bundle.entries}
        ]
        request.send({"frame": strings(msgspec.json.encode(Bundle(bundle.number, failed)))})
        log.error("a bundle could not be sent: %s", error)


def _tried(send: Callable[[], None]) -> bool:
    """The thread that sends must outlive any fault, such as a full /dev/shm."""
    try:
        send()
    except Exception:
        log.exception("a bundle could not be sent")
        return False
    return True


def _is_logged(orders: Orders) -> bool:
    return bool(orders.log_token) and hmac.compare_digest(orders.log_token.encode(), log_token().encode())


def _as_request(submission: Submission, logged_by_shim: bool) -> TritonRequest:
    inputs = {
        name: np.frombuffer(data, "<i4") if name == "input_ids" else strings(data)
        for name, data in submission.inputs.items()
        if name in ("messages", "text_input", "input_ids", "sampling_parameters")
    }
    return TritonRequest(inputs, _PARAMETERS, submission.request_id, frozenset({"frame"}), logged_by_shim)
