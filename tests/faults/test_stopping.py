"""SIGTERM lets streams finish, up to a deadline."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from harness.servers import launch, wait_for
from tests.faults.clients import (
    ENDLESS,
    STEADY,
    STREAMS,
    assert_fails,
    begun,
    health,
    openai_stream,
    openai_whole,
    triton_grpc,
)
from tests.faults.rig import SETTINGS, Footprint, assert_idle, lone_shim, planted_server, switched_on
from weir import Client

SHORT = {**STEADY, "max_tokens": 60}
STOPPING = "the server is stopping"


def test_weir_serve_drains_until_its_deadline(tiny_model):
    with planted_server(tiny_model, "--set", "drain_s=10") as server, switched_on(server, "slow"):
        footprint = Footprint(server.process)
        with ThreadPoolExecutor(10) as pool:
            endless = [begun(client(server, ENDLESS)) for client in STREAMS] + [openai_whole(server, ENDLESS)]
            cut = [pool.submit(assert_fails, reply, STOPPING) for reply in endless]
            wait_for(lambda: server.metric("weir_running_sequences") == 5)
            shim, triton = begun(openai_stream(server, SHORT)), begun(triton_grpc(server, SHORT))
            server.process.terminate()

            wait_for(lambda: health(server) is None)
            assert_fails(triton_grpc(server, SHORT), STOPPING)
            with Client(server.grpc) as client:
                assert not client.ready()
            assert list(shim)[-1].choices[0].finish_reason == "length"
            assert list(triton)[-1]["finish_reason"] == ["length"]
            assert not any(reply.done() for reply in cut)
            for reply in cut:
                reply.result()
        assert server.process.wait(60) == 0
        footprint.wait_until_gone()
        assert "Traceback" not in server.log


def test_a_key_keeps_triton_on_loopback_and_an_idle_server_stops_without_a_drain(tiny_model):
    flags = ["--host", "127.0.0.2", "--api-key", "s3cret", "--set", "drain_s=600"]
    with launch("--model", tiny_model, *flags, environment=SETTINGS) as server:
        server.url, server.key = server.url.replace("127.0.0.1", "127.0.0.2"), "s3cret"
        server.wait_until_ready()
        footprint = Footprint(server.process)
        hosts = {
            connection.laddr.port: connection.laddr.ip.removeprefix("::ffff:")
            for process in footprint.processes
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        urls = server.url, server.metrics, server.http, f"http://{server.grpc}"
        assert [hosts[httpx.URL(url).port] for url in urls] == ["127.0.0.2"] * 2 + ["127.0.0.1"] * 2
        seen = [server.log, footprint.triton.environ(), *(each.cmdline() for each in footprint.processes)]
        assert "s3cret" not in str(seen)

        server.process.terminate()
        assert server.process.wait(60) == 0
        footprint.wait_until_gone()


def test_a_lone_shim_drains_until_a_second_signal(planted, tmp_path):
    with lone_shim(planted.grpc, tmp_path, drain_s=600) as shim, switched_on(planted, "slow"):
        wait_for(lambda: health(shim) == 200, seconds=60)
        short, endless = begun(openai_stream(shim, SHORT)), begun(openai_stream(shim, ENDLESS))
        shim.process.terminate()
        wait_for(lambda: health(shim) is None)
        assert list(short)[-1].choices[0].finish_reason == "length"
        shim.process.send_signal(signal.SIGINT)
        assert_fails(endless, STOPPING)
        assert shim.process.wait(60) == 0
        assert "Traceback" not in shim.log
    assert_idle(planted)
    assert health(planted) == 200


def test_sighup_drains_even_twice_and_with_a_log_that_is_full(planted, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with (
        open(os.open(pipe, os.O_RDWR | os.O_NONBLOCK), "wb", buffering=0) as unread,
        lone_shim(planted.grpc, tmp_path, before=f"exec 2>{pipe}") as shim,
        switched_on(planted, "slow"),
    ):
        wait_for(lambda: unread.write(b" " * 4096) is None, every=0)
        wait_for(lambda: health(shim) == 200, seconds=60)
        assert list(openai_whole(shim, {"max_tokens": 1}))
        short = begun(openai_stream(shim, SHORT))
        shim.process.send_signal(signal.SIGHUP)
        wait_for(lambda: health(shim) is None)
        shim.process.send_signal(signal.SIGHUP)
        assert list(short)[-1].choices[0].finish_reason == "length"
        assert shim.process.wait(60) == 0


def test_under_nohup_sighup_stays_ignored():
    script = (
        "import signal; from weir_runtime.lifecycle import on_stop; on_stop(print); signal.raise_signal(1)"
    )
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command) == b"False\n"
    assert subprocess.check_output(["nohup", *command]) == b""
