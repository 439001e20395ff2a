"""One server on a bad machine. Its mounts are in a namespace of its own, so this needs `unshare`."""

import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import httpx
import pytest
from numba.core.caching import _CacheLocator

from harness.servers import WEIR, launch, wait_for
from tests.faults.clients import STEADY, begun, openai_stream, triton_grpc
from tests.faults.rig import SETTINGS, Footprint
from weir_cli.launcher.server import REPOSITORY
from weir_protocol.dump import TornLine, read_numbered

pytestmark = pytest.mark.machine

# Given the install, Python's prefix and the test's folder. `unshare` has made these mounts private.
MACHINE = """
set -e
for each in "$1" "$2" "$HOME"; do mount --rbind "$each" "$each"; mount -o remount,bind,ro "$each"; done
mount -t tmpfs -o size=64m none /dev/shm
mount -t tmpfs -o size=64k none "$3/disk"
ulimit -Sn 1024
exec 2>"$3/log"
shift 3
exec "$@"
"""


def cache_in(home, model):
    repo, commit = home / ".cache/huggingface/hub/models--weir--tiny", "0" * 40
    shutil.copytree(model, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)


def copy_kernels(temporary):
    """As an earlier start would have left them, which saves a minute."""
    (private := temporary / f"weir-kernels-{os.getuid()}").mkdir(0o700)
    for compiled in {file.parent for file in REPOSITORY.rglob("*.nbi")}:
        place = _CacheLocator.get_suitable_cache_subpath(str(compiled.with_name("any.py")))
        shutil.copytree(compiled, private / "numba" / place)


@pytest.fixture(scope="module")
def machine(tiny_model, planted, tmp_path_factory):
    """`planted` has had the kernels compiled."""
    folder = tmp_path_factory.mktemp("machine")
    for name in ("disk", "tmp"):
        (folder / name).mkdir()
    cache_in(folder / "home", tiny_model)
    copy_kernels(folder / "tmp")
    os.mkfifo(folder / "log")
    log = open(os.open(folder / "log", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115
    with socket.create_server(("127.0.0.1", 0)) as silent_hub, log:
        environment = SETTINGS | {
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HUB_CACHE": str(folder / "home/.cache/huggingface/hub"),
            "HF_HOME": str(folder / "home/.cache/huggingface"),
            **dict.fromkeys(["XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "HF_HUB_OFFLINE"], ""),
        }
        program = ("unshare", "-Urm", "sh", "-c", MACHINE, "sh", REPOSITORY.parent, sys.prefix, folder, WEIR)
        flags = ["weir/tiny", "--dump", folder / "disk/dump", "--set", "shim_workers=2"]
        with launch(*flags, program=program, environment=environment) as server:
            wait_for(lambda: "Weir is ready" in server.log or server.process.poll(), seconds=120)
            server.errors, server.pipe = log.read().decode(), log
            assert server.process.poll() is None, server.log + server.errors
            server.disk = Path(f"/proc/{server.process.pid}/root{folder}/disk")
            server.client = httpx.Client(base_url=server.url, timeout=60)
            yield server


def chat(server, content="Hi", **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}
    return server.client.post("/v1/chat/completions", json=body)


def shim_drops(server):
    return int(server.client.get("/metrics").text.partition('{process="shim"} ')[2].split()[0])


def test_a_cached_model_starts_with_no_hub_and_nowhere_to_write_but_tmp(machine):
    assert "the hub is out of reach, so weir/tiny is loaded from the cache" in machine.errors
    assert chat(machine).status_code == 200


def test_triton_and_the_models_get_a_higher_limit_on_files(machine):
    footprint = Footprint(machine.process)
    assert all(each.rlimit(7)[0] > 1024 for each in (footprint.triton, *footprint.models.values()))


def test_a_full_disk_costs_only_records_and_they_are_counted(machine):
    (machine.disk / "dump").write_bytes(b"")
    (machine.disk / "other").write_bytes(b" " * 30_000)
    before = machine.metric("weir_dropped_dump_records_total")
    assert [chat(machine, "word " * 1000).status_code for _ in range(8)] == [200] * 8
    (machine.disk / "other").unlink()
    assert chat(machine, "The last").status_code == 200
    skipped = []
    records = [record for _, record in read_numbered(machine.disk / "dump", skipped.append)]
    assert [type(error) for error in skipped] == [TornLine]
    assert records[-1].request.messages[0]["content"] == "The last"
    wait_for(lambda: machine.metric("weir_dropped_dump_records_total") - before == 9 - len(records))


@pytest.mark.parametrize(("free", "size"), [(2 << 20, 4_000_000), (0, 6_000_000)])
def test_a_small_dev_shm_is_named_at_start_and_a_full_one_gives_429(machine, free, size):
    """The second request fits in the room that the first has left, but its first frame does not."""
    assert "/dev/shm has 6" in machine.errors
    filler = Path(f"/proc/{machine.process.pid}/root/dev/shm/filler")
    filler.write_bytes(bytes(shutil.disk_usage(filler.parent).free - free))
    large = {"messages": [{"role": "user", "content": "Hi", "unread": "x" * size}], "max_tokens": 1}
    stream = begun(openai_stream(machine, {**STEADY, "max_tokens": 500}))
    refused = machine.client.post("/v1/chat/completions", json=large)
    filler.unlink()
    assert (refused.status_code, "/dev/shm" in refused.text) == (429, True), refused.text
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert machine.client.post("/v1/chat/completions", json=large).status_code == 200


def test_serving_and_the_drain_go_on_while_the_log_is_not_read_and_once_its_reader_has_gone(machine):
    def log_a_line():
        assert machine.client.post("/" + "é" * 80, headers={"x-request-id": "\\" * 256}).status_code == 404

    while not shim_drops(machine):
        for _ in range(500):
            log_a_line()
    assert chat(machine).status_code == 200
    wait_for(lambda: b"lines of this log were dropped" in (machine.pipe.read() or b""))

    machine.pipe.close()
    before = machine.metric('weir_dropped_log_lines_total{process="decoder"}')
    assert list(triton_grpc(machine, {"max_tokens": 1}))
    assert list(triton_grpc(machine, {"max_tokens": 1}))
    wait_for(lambda: machine.metric('weir_dropped_log_lines_total{process="decoder"}') > before)
    stream = begun(openai_stream(machine, {**STEADY, "max_tokens": 500}))
    machine.process.send_signal(signal.SIGHUP)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert machine.process.wait(30) == 0
