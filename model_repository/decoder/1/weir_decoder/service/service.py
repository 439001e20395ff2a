"""Takes requests from Triton's thread to the workers, the engine's thread and the outbox."""

import gc
import logging
import queue
import secrets
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import msgspec

from weir_decoder.service.inputs import Call, read_request
from weir_decoder.service.metrics import Meter
from weir_decoder.service.outbox import Outbox, frame_tensors
from weir_decoder.service.stream import Stream
from weir_protocol.errors import WeirError, checked, parse_json
from weir_protocol.frames import Control, Frame
from weir_protocol.settings.server import ServerSettings
from weir_protocol.tensors import Responder, Tensors, strings

if TYPE_CHECKING:
    from weir_decoder.decoder import Decoder
    from weir_decoder.engine.sequence import Sequence

log = logging.getLogger("weir")

# Enough that a few slow grammars or long prompts leave a way in for the others.
_WORKERS = 8
# Each send gives up the GIL. Python's 5 ms to get it back would allow 200 frames a second.
_SWITCH_INTERVAL = 0.0002


class Service:
    """`load` runs on the engine's thread, since torch and numba keep state by thread."""

    def __init__(self, load: "Callable[[], Decoder]", settings: ServerSettings, meter: Meter) -> None:
        # An empty list only wakes the engine, and None ends it.
        self._arrivals: queue.SimpleQueue[list[Sequence] | None] = queue.SimpleQueue()
        self._outbox = Outbox(settings, lambda: meter.push(self._stats), lambda: self._arrivals.put([]))
        self._workers = ThreadPoolExecutor(_WORKERS, "weir-prepare")
        self._fault: WeirError | None = None
        loaded: Future[None] = Future()
        self._engine_thread = threading.Thread(
            target=self._run, args=(load, loaded), name="weir-engine", daemon=True
        )
        self._engine_thread.start()
        loaded.result()
        # Loading leaves a million objects, and a collection that walks them stalls every stream.
        gc.collect()
        gc.freeze()
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self._sender = threading.Thread(target=self._outbox.run, name="weir-sender", daemon=True)
        self._sender.start()
        self._outbox.tick_now()

    def submit(self, call: Call, responder: Responder) -> None:
        """Returns at once. Halts and health checks do not queue behind prompts."""
        if "control" in call.inputs or call.inputs.get("query") == [b"info"]:
            self._serve(call, responder)
        else:
            self._workers.submit(self._serve, call, responder)

    def close(self) -> None:
        self._fault = WeirError("the server is stopping", code="unavailable")
        self._workers.shutdown()
        self._arrivals.put(None)
        self._outbox.fail_all(self._fault)
        self._outbox.close()
        self._sender.join()
        self._engine_thread.join()

    def _serve(self, call: Call, responder: Responder) -> None:
        try:
            if "control" in call.inputs:
                control = parse_json(call.inputs["control"][0], "control")
                self._outbox.control(checked(control, Control, "control"))
                answer = None
            elif self._fault:
                raise WeirError(self._fault.message, code="unavailable")
            elif "query" in call.inputs:
                answer = self._answer(call)
            else:
                self._admit(call, responder)
                return
        except WeirError as error:
            responder.fail(error)
        # A panic in a Rust library is no `Exception`, and it too must not leave a client waiting.
        except BaseException as error:
            log.exception("request %r could not be prepared", call.request_id)
            responder.fail(WeirError(f"the request could not be prepared: {error!r}", code="server_error"))
        else:
            responder.finish(answer)

    def _answer(self, call: Call) -> Tensors:
        match call.inputs["query"]:
            case [b"info"]:
                answer: object = self._decoder.info
            case [b"tokenize"]:
                answer = self._decoder.tokenize(read_request(call))
            case _:
                raise WeirError("must be info or tokenize", "query")
        return {"answer": strings(msgspec.json.encode(answer))}

    def _admit(self, call: Call, responder: Responder) -> None:
        # Whoever knows a stream's name can halt it, so it owes nothing to the client's request id.
        name = secrets.token_hex(16)
        opening, sequences = self._decoder.prepare(read_request(call), name)
        responder.send(frame_tensors(Frame(name, 0, opening=opening)))
        # The ensemble asks for `frame` alone, where a direct caller gets every output.
        acknowledged = "answer" not in call.outputs
        self._outbox.open(Stream(name, sequences, responder, acknowledged, time.monotonic()))
        self._arrivals.put(sequences)

    def _run(self, load: "Callable[[], Decoder]", loaded: Future[None]) -> None:
        try:
            self._decoder = load()
            self._stats = self._decoder.engine.stats()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        while True:
            try:
                if not self._take_arrivals():
                    return
                self._step()
            except BaseException as error:
                log.exception("the engine failed")
                failure = WeirError(f"the engine failed: {error!r}", code="server_error")
                # Its next step frees these streams. If that fails too, it is beyond repair.
                if not self._outbox.fail_all(failure):
                    self._fault = failure

    def _take_arrivals(self) -> bool:
        """Sleeps while the engine has nothing to do. False once the service is closed."""
        engine = self._decoder.engine
        while self._fault or not engine.busy or not self._arrivals.empty():
            sequences = self._arrivals.get()
            if sequences is None:
                return False
            if self._fault:
                self._outbox.fail_all(self._fault)
            elif sequences:
                engine.add(sequences)
                self._note_stats()
        return True

    def _step(self) -> None:
        results = self._decoder.engine.step()
        self._note_stats()
        self._outbox.give_way()
        self._outbox.put([(sequence.stream, result) for sequence, result in results])

    def _note_stats(self) -> None:
        before, self._stats = self._stats, self._decoder.engine.stats()
        # The outbox stops its timer with its last stream, which may be before the engine frees that one.
        if self._stats.running + self._stats.waiting < before.running + before.waiting:
            self._outbox.tick_now()
