"""One run of Triton: its start, its health and its end."""

import http.client
import secrets
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

import psutil

from weir.launcher.addresses import Addresses
from weir.launcher.children import Child
from weir.launcher.log import TritonLog
from weir_protocol.errors import WeirError
from weir_protocol.tensors import DECODER, POSTPROCESS

_ANSWER_SECONDS = 5
# What each model's process answers at once. An error will do, and postprocess gives one.
_PROBES = {DECODER: b'{"query": "info"}', POSTPROCESS: b'{"frame": "probe"}'}
# Counted and not timed, so that a pause of the whole machine costs one at most.
_MOST_UNANSWERED = 8
# While a model loads, Triton itself reaps a process that has reported an error, well within this many checks.
_MOST_CHECKS_DEAD = 15


class Triton:
    def __init__(
        self, command: list[str], environment: Mapping[str, str], folder: str, addresses: Addresses
    ) -> None:
        prefix = f"weir_{secrets.token_hex(6)}_"
        command = [*command, f"--backend-config=python,shm-region-prefix-name={prefix}"]
        self._child = Child(command, environment, folder, capture=True, shm_prefix=prefix)
        assert self._child.process.stdout
        self._log, self._http = TritonLog(self._child.process.stdout), addresses.http
        self._root = psutil.Process(self._child.process.pid)
        # Both are filled in once the models have loaded.
        self._models: dict[str, psutil.Process] = {}
        self._silent = ""
        self._checks_dead = 0
        self._stopped = threading.Event()

    @property
    def serving(self) -> bool:
        return bool(self._models) and not self._stopped.is_set()

    def check(self) -> None:
        """Raises if it did not start, has died or hangs. Call it a few times a second."""
        if not self._models:
            self._check_start()
        elif self._child.process.poll() is not None:
            raise WeirError("Triton died")
        elif dead := [name for name, process in self._models.items() if not _alive(process)]:
            raise WeirError(f"the process of {dead[0]} died")
        elif self._silent:
            raise WeirError(f"{self._silent} gave no answer for {_MOST_UNANSWERED * _ANSWER_SECONDS} s")

    def tell_decoder(self, number: int) -> None:
        with suppress(KeyError, psutil.NoSuchProcess):
            self._models[DECODER].send_signal(number)

    def stop(self, grace: float = 0) -> None:
        # Triton ignores a signal until its models have loaded.
        grace *= self.serving
        self._stopped.set()
        self._log.passing = False
        self._child.stop(grace)

    def _check_start(self) -> None:
        # Triton opens its ports only when it has tried to load every model.
        status, _ = ask(self._http, "/v2/models/chat/ready")
        if self._log.failure or status not in (None, 200) or self._child.process.poll() is not None:
            raise WeirError(self._log.cause())
        processes = self._root.children()
        self._checks_dead = 0 if all(map(_alive, processes)) else self._checks_dead + 1
        if self._checks_dead > _MOST_CHECKS_DEAD:
            raise WeirError("a model's process died while it loaded, perhaps for lack of memory")
        if status and not self._checks_dead:
            with suppress(psutil.Error, IndexError):
                # Triton runs each Python model in a "stub" process, whose first argument is MODEL/1/model.py.
                self._models = {Path(each.cmdline()[1]).parents[1].name: each for each in processes}
                self._log.passing = True
                for model in _PROBES:
                    threading.Thread(target=self._probe, args=[model], daemon=True).start()

    def _probe(self, model: str) -> None:
        unanswered = 0
        while not self._stopped.wait(1 if unanswered else _ANSWER_SECONDS):
            _, answer = ask(self._http, f"/v2/models/{model}/generate_stream", body=_PROBES[model])
            unanswered = 0 if answer else unanswered + 1
            if unanswered >= _MOST_UNANSWERED:
                self._silent = model


def ask(
    address: str, path: str, headers: Mapping[str, str] = {}, body: bytes | None = None
) -> tuple[int | None, bytes]:
    """The status and body of an HTTP response, if there is one."""
    try:
        with closing(http.client.HTTPConnection(address, timeout=_ANSWER_SECONDS - 1)) as connection:
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
    except (OSError, http.client.HTTPException):
        return None, b""


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
