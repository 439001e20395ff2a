"""Reads Triton's log, and passes on only what a user can act on."""

import json
import logging
import re
import threading
from collections import deque
from typing import IO

from weir_protocol.errors import WeirError

log = logging.getLogger("weir.triton")

# Triton's own date is wrong; see `weir_runtime.patience`.
_DATE = re.compile(r"^[EWI]\d{4} [\d:.]+ \d+ ")
# Warnings about a missing GPU, and the notice of a signal.
_NOISE = re.compile(r"cuda_memory_manager|pinned_memory_manager|server\.cc.*CUDA|Signal \(\d+\) received")
# Why a model did not load, inside a JSON string that goes on with a Python stack.
_FAILURE = re.compile(r"failed to load '\w+' version \d+: \w+: (.*)\"$")


class TritonLog:
    def __init__(self, output: IO[str]) -> None:
        self.failure: str | None = None
        # Set while the server runs, to forward lines to the log. Until then they are buffered, because Triton
        # reports a failed start several times over.
        self.passing = False
        self._startup_lines: deque[str] = deque(maxlen=50)
        self._thread = threading.Thread(target=self._read, args=(output,), daemon=True)
        self._thread.start()

    def cause(self) -> str:
        """Why Triton did not start."""
        self._thread.join(0.5)
        return self.failure or "Triton did not start:\n" + "".join(list(self._startup_lines)).rstrip()

    def _read(self, output: IO[str]) -> None:
        with output:
            for line in output:
                if failure := _FAILURE.search(line):
                    self.failure = self.failure or _without_traceback(json.loads(f'"{failure[1]}"'))
                elif _NOISE.search(line):
                    continue
                elif self.passing:
                    log.warning("%s", _DATE.sub("", line).rstrip())
                else:
                    self._startup_lines.append(_DATE.sub("", line))


def _without_traceback(message: str) -> str:
    """Drops the traceback of an expected error. Any other error is a bug, and keeps it."""
    if message.startswith("TritonModelException"):
        return str(WeirError.read(message.partition("\n\nAt:")[0]))
    return message
