"""The cores, memory and files that this process may use, within the limits of its container."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# The files of a limit and of its use, in cgroup v2 and v1, and the prefix of the totals in `memory.stat`.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
# The files of a CPU quota and its period, likewise.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# Some containers allow a billion, and some programs close every possible one before they start another.
_MOST_FILES = 1 << 16


class Memory(NamedTuple):
    """In bytes."""

    total: int
    available: int


def usable_cores() -> int:
    """Logical CPUs. A quota is rounded down, since one thread too many has all of them throttled."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for group in _groups("cpu"):
        for names in _CPU_FILES:
            # No limit is written as "max" or -1.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:
                    cores = min(cores, max(1, math.floor(quota / period)))
    return cores


def usable_memory() -> Memory:
    # The client alone, which runs the shim, is installed without it.
    import psutil

    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit = int((group / limit_file).read_text())
                total = min(total, limit)
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # Cached files count as used, but the kernel drops them on demand.
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                available = min(available, limit - int((group / usage_file).read_text()) + cached)
    return Memory(total, max(0, min(available, total)))


def raise_file_limit() -> None:
    """Each connection is a file, and the usual soft limit is 1,024. Child processes inherit the new one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < _MOST_FILES:
        # macOS has a ceiling of its own, below the hard limit.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MOST_FILES), hard))


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and all above it. A container may see its own group as the root."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                root = _GROUPS / controller if controllers else _GROUPS
                yield from (root / group for group in (own, *own.parents))
