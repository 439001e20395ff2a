import os

import psutil
import pytest

from weir_runtime import resources
from weir_runtime.resources import usable_cores, usable_memory

MIB = 1 << 20
V1, V2 = "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n0::/\n", "0::/pod/box\n"


@pytest.fixture
def container(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)

    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".replace("\n\n", "\n"))

    return write


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"pod/box/cpu.max": "max 100000"}, 64),
        (V2, {"pod/box/cpu.max": "250000 100000"}, 2),
        (V2, {"pod/box/cpu.max": "50000 100000"}, 1),
        (V2, {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "300000 100000"}, 3),
        ("0::/\n", {"cpu.max": "9900000 100000"}, 64),
        (V1, {"cpu/pod/box/cpu.cfs_quota_us": -1, "cpu/pod/box/cpu.cfs_period_us": 100000}, 64),
        # Docker mounts the container's own group at the root, and still names its path on the host.
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_a_cpu_quota_limits_the_cores(container, membership, files, cores):
    container(membership, files)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "prefix"),
    [
        (V2, "pod/box", "max", "current", ""),
        (V2, "pod", "high", "current", ""),
        (V1, "memory", "limit_in_bytes", "usage_in_bytes", "total_"),
    ],
)
def test_a_memory_limit_counts_and_cached_files_are_free(container, membership, folder, limit, usage, prefix):
    stat = f"anon 1\n{prefix}active_file {10 * MIB}\n{prefix}inactive_file {20 * MIB}"
    files = {limit: 100 * MIB, usage: 90 * MIB, "stat": stat}
    container(membership, {f"{folder}/memory.{name}": text for name, text in files.items()})
    assert usable_memory() == (100 * MIB, 40 * MIB)


def test_with_no_limit_the_machine_counts(container):
    assert usable_cores() == 64
    container(V2, {"pod/box/memory.max": "max"})
    assert usable_memory().total == psutil.virtual_memory().total
