"""Keeps Triton from taking a pause of the machine for the death of a model's process.

Triton's Python backend gives a process that it has sent a request one second to show a sign of life. If all
processes pause meanwhile, the second is over when they resume. Triton then frees the request that the process
goes on to read, and crashes or hangs. No flag changes that second. But the backend computes the deadline
through glibc's `gmtime`, which applies the leap seconds of the time zone's file, and waits for it on the
kernel's clock, which does not. So a zone with a year of negative leap seconds makes the deadline a year
later. The launcher watches the models' processes instead.
"""

import shlex
import struct
from collections.abc import Mapping
from pathlib import Path

_YEAR = 365 * 86400
# RFC 8536, version 1: the header with its six counts, the one type of local time, its name, and the leap.
_ZONE = struct.pack(">4s16x6l", b"TZif", 0, 0, 1, 0, 1, 4) + struct.pack(
    ">lBB4sll", 0, 0, 0, b"UTC", 1, -_YEAR
)


def patient(environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Triton's environment. It starts each model's process through bash, which restores the real zone."""
    zone, script = folder / "zone", folder / "real-zone.sh"
    zone.write_bytes(_ZONE)
    changes = {"TZ": f":{zone}", "BASH_ENV": str(script)}
    restoring = (
        f"export {name}={shlex.quote(environment[name])}" if name in environment else f"unset {name}"
        for name in changes
    )
    script.write_text("\n".join(restoring), errors="surrogateescape")
    return {**environment, **changes}
