"""Keeps Triton from taking a pause of the machine for the death of a model's process.

Triton's Python backend gives a process that it has sent a request one second to show a sign of life. If all
processes pause meanwhile, the second is over when they resume. Triton then frees the request that the process
goes on to read, and crashes or hangs. No flag changes that second. But the backend computes the deadline
through glibc's `gmtime`, which applies the leap seconds of the time zone's file, and waits for it on the
kernel's clock, which does not. So a zone with a year of negative leap seconds makes the deadline a year
later. The launcher watches the models' processes instead.
"""

import json
import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path

_YEAR = 365 * 86400
# RFC 8536, version 1: the header with its six counts, the one type of local time, its name, and the leap.
_ZONE = struct.pack(">4s16x6l", b"TZif", 0, 0, 1, 0, 1, 4) + struct.pack(
    ">lBB4sll", 0, 0, 0, b"UTC", 1, -_YEAR
)
# Holds the value that TZ had, as JSON.
_REAL_ZONE = "TZ_OUTSIDE_TRITON"


def patient(environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Triton's environment."""
    (zone := folder / "zone").write_bytes(_ZONE)
    return {**environment, "TZ": f":{zone}", _REAL_ZONE: json.dumps(environment.get("TZ"))}


def restore_zone() -> None:
    """For a model's process, which inherits that environment and must know the date."""
    if saved := os.environ.pop(_REAL_ZONE, None):
        del os.environ["TZ"]
        if (real := json.loads(saved)) is not None:
            os.environ["TZ"] = real
        time.tzset()
