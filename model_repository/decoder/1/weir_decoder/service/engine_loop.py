"""The one thread that owns the backend and its generations. Other threads queue commands for it."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from weir_decoder.backends.protocol import DeviceLostError
from weir_decoder.decoder import Decoder
from weir_decoder.generation import Generation
from weir_decoder.service.health import PROBE, Health
from weir_decoder.service.sender import FrameSender
from weir_protocol.errors import WeirError
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_runtime.logs import describe

log = logging.getLogger("weir")

# A failed step ends every stream, and the next step frees them. If this many fail in a row, none will work.
_MOST_FAILURES = 3


class EngineLoop:
    """`load` runs on the loop's thread. The methods are for any thread, and take effect between steps."""

    def __init__(self, load: Callable[[], Decoder], sender: FrameSender, give_up: Callable[[], None]) -> None:
        """`give_up` is called when no step will work again."""
        self._give_up = give_up
        self.health = Health(self._send_probe)
        # Only the loop's thread writes it. Once it is set, no more steps run.
        self.fault: WeirError | None = None
        self._sender = sender
        # None ends the thread.
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        loaded: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(load, loaded), name="weir-engine", daemon=True
        )
        self._thread.start()
        loaded.result()

    def add(self, choices: list[Generation], then: Callable[[], None] = lambda: None) -> None:
        """`then` is called once `stats` counts them."""
        self._queue(partial(self._add, choices, then))

    def abort(self, choice: Generation) -> None:
        """It may come before the choice is added."""
        self._queue(partial(self._abort, choice))

    def pause(self, choice: Generation, paused: bool, gives_way: bool = False) -> None:
        self._queue(partial(self.decoder.backend.pause, choice, paused, gives_way))

    def stop(self, error: WeirError) -> None:
        """Run no more steps, and fail what is added later with this error."""
        self._queue(partial(setattr, self, "fault", error))

    def close(self) -> None:
        self._queue(None)
        self._thread.join()

    def _queue(self, command: Callable[[], None] | None) -> None:
        self._commands.put(command)
        self.decoder.backend.wake()

    def _run(self, load: Callable[[], Decoder], loaded: Future[None]) -> None:
        try:
            self.decoder = load()
            self.stats = self.decoder.backend.stats()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        failures = 0
        while True:
            try:
                if not self._run_commands():
                    break
                self._step()
                failures = 0
            except BaseException as error:
                log.exception("the engine failed")
                failure = WeirError(f"the engine failed: {describe(error)}", code="server_error")
                failures += 1
                if isinstance(error, DeviceLostError):
                    failure, failures = error, _MOST_FAILURES
                if failures == _MOST_FAILURES:
                    self.fault = failure
                    self._give_up()
                self._sender.fail_all(failure)
        self.decoder.backend.close()

    def _run_commands(self) -> bool:
        """Blocks while the backend has nothing to do. False once the loop is closed."""
        backend = self.decoder.backend
        while not self._commands.empty() or self.fault or not backend.has_work():
            if self._commands.empty():
                backend.wait()
                self._update_stats()
            elif (command := self._commands.get()) is None:
                return False
            else:
                command()
        return True

    def _add(self, choices: list[Generation], then: Callable[[], None]) -> None:
        try:
            if self.fault:
                self._sender.fail_all(self.fault)
            else:
                for choice in choices:
                    choice.turn.on_ready = self.decoder.backend.wake
                self.decoder.backend.add([choice for choice in choices if not choice.turn.ending])
                self._update_stats()
        finally:
            then()

    def _abort(self, choice: Generation) -> None:
        # This also marks a choice that is still on its way here, so that `_add` leaves it out.
        choice.turn.halt()
        self.decoder.backend.abort(choice)

    def _step(self) -> None:
        self.health.stepping_since = time.monotonic()
        self.decoder.start_step()
        self.decoder.backend.defer(self._sender.next_flush)
        try:
            results = self.decoder.backend.step()
        finally:
            self.health.stepping_since = None
        self._update_stats()
        self._sender.give_way()
        self._sender.put(results)
        for choice, result in results:
            self.health.see(choice.stream, result)

    def _send_probe(self) -> None:
        request = Request(token_ids=[0], options=Options(max_tokens=1))
        self.add(self.decoder.prepare(request, PROBE)[1])

    def _update_stats(self) -> None:
        before, self.stats = self.stats, self.decoder.backend.stats()
        # The sender stops its timer with its last stream, which may be before the backend frees that one.
        freed = self.stats.running + self.stats.waiting < before.running + before.waiting
        if freed or self.stats.engines_up != before.engines_up:
            self._sender.tick_now()
