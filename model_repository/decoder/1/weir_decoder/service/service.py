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

from weir_decoder.service.gate import Gate
from weir_decoder.service.health import PROBE, Health
from weir_decoder.service.inputs import Call, read_request
from weir_decoder.service.metrics import Meter
from weir_decoder.service.outbox import Outbox, frame_tensors
from weir_decoder.service.record import Record
from weir_decoder.service.stream import Stream
from weir_protocol.errors import WeirError, checked
from weir_protocol.frames import Control, Frame
from weir_protocol.limits import check_size, read_json
from weir_protocol.logs import describe
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings import Settings
from weir_protocol.settings.limits import LimitSettings
from weir_protocol.tensors import Responder, Tensors, strings

if TYPE_CHECKING:
    from weir_decoder.decoder import Decoder
    from weir_decoder.engine.sequence import Sequence

log = logging.getLogger("weir")

# Slow grammars and long prompts have as many again, so that they never hold up a plain request.
_WORKERS = 4
# Each send gives up the GIL. Python's 5 ms to get it back would allow 200 frames a second.
_SWITCH_INTERVAL = 0.0002
# A failed step ends every stream, and the next frees them. If this many fail in a row, none will work.
_BEYOND_REPAIR = 3
# Not the operator's, which may be too low for postprocess's own messages.
_CONTROL_LIMITS = LimitSettings()
_STOPPING = WeirError("the server is stopping", code="unavailable")


class Service:
    """`load` runs on the engine's thread, since torch and numba keep state by thread."""

    def __init__(self, load: "Callable[[], Decoder]", settings: Settings, meter: Meter) -> None:
        self._limits, self._meter = settings.limits, meter
        self._gate = Gate(settings.limits)
        # Sequences, and their size at the gate. With no sequences it only wakes the engine, and None ends it.
        self._arrivals: queue.SimpleQueue[tuple[list[Sequence], int] | None] = queue.SimpleQueue()
        self._outbox = Outbox(settings, lambda: meter.push(self._stats), lambda: self._arrivals.put(([], 0)))
        self._workers = ThreadPoolExecutor(_WORKERS, "weir-prepare")
        self._heavy_workers = ThreadPoolExecutor(_WORKERS, "weir-prepare-heavy")
        self._health = Health(self._send_probe)
        self._draining = False
        # Once set, the engine runs no more.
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
        """Returns at once. Halts, health checks and refusals for size or load do not queue behind prompts."""
        if "control" in call.inputs or call.query == b"info":
            self._serve(call, responder, None)
            return
        record = Record(call, self._meter) if call.query is None else None
        self._outbox.tick_now()
        try:
            self._check_open()
            check_size(call.size, self._limits.max_body_bytes)
            self._gate.enter(call.size, self._stats.waiting, self._stats.free_seats)
        except WeirError as error:
            self._refuse(responder, record, error)
        else:
            (self._heavy_workers if call.heavy else self._workers).submit(self._work, call, responder, record)

    def refuse_requests(self) -> None:
        """The ones that have been taken run on."""
        self._draining = True

    def end_streams(self) -> None:
        self._fault = _STOPPING
        self._outbox.fail_all(_STOPPING)

    def close(self) -> None:
        self._fault = _STOPPING
        self._workers.shutdown()
        self._heavy_workers.shutdown()
        self._arrivals.put(None)
        self.end_streams()
        self._outbox.close()
        self._sender.join()
        self._engine_thread.join()

    def _check_open(self) -> None:
        if self._draining:
            raise WeirError(_STOPPING.message, code="unavailable")

    def _work(self, call: Call, responder: Responder, record: Record | None) -> None:
        sequences = self._serve(call, responder, record)
        if sequences:
            # It counts at the gate until the engine counts it.
            self._arrivals.put((sequences, call.size))
        else:
            self._gate.leave(call.size)

    def _serve(self, call: Call, responder: Responder, record: Record | None) -> "list[Sequence] | None":
        """Answer the call, or open its stream and return the sequences that will."""
        try:
            if "control" in call.inputs:
                check_size(call.size, _CONTROL_LIMITS.max_body_bytes)
                control = read_json(call.inputs["control"][0], "control", _CONTROL_LIMITS.max_json_values)
                self._outbox.control(checked(control, Control, "control"))
                answer = None
            elif self._fault:
                raise WeirError(self._fault.message, code="unavailable")
            elif record:
                return self._open(call, responder, record)
            else:
                answer = self._answer(call)
        except WeirError as error:
            self._refuse(responder, record, error)
        # A panic in a Rust library is no `Exception`, and it too must not leave a client waiting.
        except BaseException as error:
            log.exception("request %r could not be prepared", call.label)
            message = f"the request could not be prepared: {describe(error)}"
            self._refuse(responder, record, WeirError(message, code="server_error"))
        else:
            responder.finish(answer)
        return None

    def _refuse(self, responder: Responder, record: Record | None, error: WeirError) -> None:
        if record:
            record.end(error)
            self._outbox.tick_now()
        responder.fail(error)

    def _answer(self, call: Call) -> Tensors:
        match call.query:
            case b"info":
                # The shim's /health rests on this answer.
                self._check_open()
                self._health.check()
                answer: object = self._decoder.info
            case b"tokenize":
                answer = self._decoder.tokenize(read_request(call, self._limits))
            case _:
                raise WeirError("must be info or tokenize", "query")
        return {"answer": strings(msgspec.json.encode(answer))}

    def _open(self, call: Call, responder: Responder, record: Record) -> "list[Sequence]":
        self._gate.check(self._stats.waiting)
        # Whoever knows a stream's name can halt it, so it owes nothing to the client's request id.
        name = secrets.token_hex(16)
        opening, sequences = self._decoder.prepare(read_request(call, self._limits), name)
        record.follow(sequences)
        responder.send(frame_tensors(Frame(name, 0, opening=opening)))
        # The ensemble asks for `frame` alone, where a direct caller gets every output.
        acknowledged = "answer" not in call.outputs
        self._outbox.open(Stream(name, sequences, responder, record, acknowledged, time.monotonic()))
        return sequences

    def _run(self, load: "Callable[[], Decoder]", loaded: Future[None]) -> None:
        try:
            self._decoder = load()
            self._stats = self._decoder.engine.stats()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        failures = 0
        while True:
            try:
                if not self._take_arrivals():
                    return
                self._step()
                failures = 0
            except BaseException as error:
                log.exception("the engine failed")
                failure = WeirError(f"the engine failed: {describe(error)}", code="server_error")
                if (failures := failures + 1) == _BEYOND_REPAIR:
                    self._fault = failure
                self._outbox.fail_all(failure)

    def _take_arrivals(self) -> bool:
        """Sleeps while the engine has nothing to do. False once the service is closed."""
        engine = self._decoder.engine
        while self._fault or not engine.busy or not self._arrivals.empty():
            if (arrival := self._arrivals.get()) is None:
                return False
            sequences, size = arrival
            if self._fault:
                self._outbox.fail_all(self._fault)
            elif sequences:
                engine.add(sequences)
                self._note_stats()
            if size:
                self._gate.leave(size)
        return True

    def _step(self) -> None:
        self._health.stepping_since = time.monotonic()
        try:
            results = self._decoder.engine.step()
        finally:
            self._health.stepping_since = None
        self._note_stats()
        self._outbox.give_way()
        self._outbox.put([(sequence.stream, result) for sequence, result in results])
        for sequence, result in results:
            self._health.see(sequence.stream, result)

    def _send_probe(self) -> None:
        request = Request(token_ids=[0], options=Options(max_tokens=1))
        self._arrivals.put((self._decoder.prepare(request, PROBE)[1], 0))

    def _note_stats(self) -> None:
        before, self._stats = self._stats, self._decoder.engine.stats()
        # The outbox stops its timer with its last stream, which may be before the engine frees that one.
        if self._stats.running + self._stats.waiting < before.running + before.waiting:
            self._outbox.tick_now()
