"""Reads Triton's log, and passes on only what a user can act on."""

import re
import sys
import threading
from collections import deque
from typing import IO

from weir_protocol.errors import WeirError

# What Triton says of a machine without a GPU.
_NOISE = re.compile(r"CUDA|NVML|DCGM|pinned|Signal \(\d+\) received", re.IGNORECASE)
# A model's refusal to load. Triton appends a Python stack to the message.
_REFUSAL = re.compile(r"TritonModelException: (\[.*?)\n\nAt:", re.DOTALL)


class TritonLog:
    def __init__(self, output: IO[str]) -> None:
        # Lines wait here during the start, whose failure Triton reports several times over.
        self._held: deque[str] | None = deque(maxlen=200)
        self._thread = threading.Thread(target=self._read, args=(output,), daemon=True)
        self._thread.start()

    def pass_on(self) -> None:
        self._held = None

    def hold(self) -> None:
        self._held = deque(maxlen=200)

    def cause(self) -> str:
        """Why Triton did not start, once it has exited."""
        self._thread.join(2)
        lines = list(self._held or ())
        if refusal := _REFUSAL.search("".join(lines)):
            return str(WeirError.read(refusal[1]))
        return "Triton did not start:\n" + "".join(line for line in lines if not _is_noise(line)).rstrip()

    def _read(self, output: IO[str]) -> None:
        with output:
            for line in output:
                if (held := self._held) is not None:
                    held.append(line)
                elif not _is_noise(line):
                    sys.stderr.write(line)


def _is_noise(line: str) -> bool:
    return bool(_NOISE.search(line)) and "failed to load" not in line
