"""A process dies or sticks with streams under way."""

from contextlib import contextmanager

import httpx
import pytest

from harness.servers import launch, wait_for
from tests.faults.clients import (
    ENDLESS,
    STEADY,
    anthropic_stream,
    assert_fails,
    begun,
    health,
    openai_stream,
    openai_whole,
    triton_grpc,
    triton_http,
)
from tests.faults.container import plain_triton
from tests.faults.rig import SETTINGS, Footprint, lone_shim, planted_server, switched_on

GONE = "not serving|UNAVAILABLE"


def under_way(server):
    return [begun(client(server, ENDLESS)) for client in (openai_stream, anthropic_stream, triton_grpc)]


def test_weir_serve_starts_a_dead_triton_again_but_not_for_ever(tiny_model):
    with planted_server(tiny_model) as server, switched_on(server, "slow"):
        footprint = Footprint(server.process)
        replies, curl = under_way(server), begun(triton_http(server, ENDLESS))
        footprint.models["decoder"].kill()
        for reply in replies:
            assert_fails(reply, GONE)
        with pytest.raises(httpx.TransportError):
            list(curl)
        assert health(server) == 503
        assert_fails(openai_whole(server, STEADY), "503.*not serving")
        wait_for(lambda: health(server) == 200, seconds=300, every=0.5)
        assert list(openai_whole(server, {"max_tokens": 1}))
        assert not footprint.files
        assert "the process of decoder died, so Triton is ended" in server.log
        assert "Triton died; starting Triton again (1 of 5)" in server.log

        next(each for each in Footprint(server.process).processes if "shim" in each.cmdline()).kill()
        wait_for(lambda: "the shim died; starting the shim again (2 of 5)" in server.log)
        wait_for(lambda: health(server) == 200, seconds=60, every=0.5)

        Footprint(server.process).triton.kill()
        wait_for(lambda: "Triton died; starting Triton again (3 of 5)" in server.log)
        for process in Footprint(server.process).models.values():
            process.kill()
        # The cause that is named depends on who notices first: Triton, a watchdog or the launcher.
        wait_for(lambda: "starting Triton again (4 of 5)" in server.log, seconds=60)
        footprint = Footprint(server.process)
        (server.switches / "repository/decoder/1/model.py").write_text("raise RuntimeError('planted')")
        footprint.triton.kill()
        assert server.process.wait(60) == 1
        assert "after 5 restarts in a row, so the server has stopped" in server.log
        footprint.wait_until_gone()


def test_nothing_outlives_a_launcher_that_is_killed_under_load_and_the_next_gets_its_ports(tiny_model):
    with planted_server(tiny_model) as server, switched_on(server, "slow"):
        footprint = Footprint(server.process)
        replies = under_way(server)
        ports = server.process.args[server.process.args.index("--port") :][:8]
        server.process.kill()
        with launch("--model", tiny_model, *ports, environment=SETTINGS) as second:
            for reply in replies:
                assert_fails(reply, f"{GONE}|the server is stopping")
            second.url = server.url
            second.wait_until_ready()
        footprint.wait_until_gone()


def test_health_is_503_while_postprocess_is_stuck(planted):
    with switched_on(planted, "stuck"):
        assert health(planted) == 503
    wait_for(lambda: health(planted) == 200)


def test_a_lone_shim_outlives_its_tritons(tiny_model, tmp_path):
    """Plain `tritonserver`, as in a container, with no launcher to watch it."""
    (tmp_path / "slow").touch()
    start, grpc = plain_triton(tiny_model, tmp_path)

    @contextmanager
    def doomed_triton(shim):
        with start() as triton:
            try:
                wait_for(lambda: health(shim) == 200, seconds=300, every=0.5)
                footprint, replies = Footprint(triton), under_way(shim)
                yield footprint
                for reply in replies:
                    assert_fails(reply, GONE)
                triton.wait(20)
            finally:
                triton.kill()
        footprint.wait_until_gone()
        assert health(shim) == 503
        assert_fails(openai_whole(shim, STEADY), "503.*not serving")

    with lone_shim(grpc, tmp_path) as shim:
        with doomed_triton(shim) as first:
            first.models["postprocess"].kill()
        with doomed_triton(shim) as second:
            second.triton.terminate()


def test_torch_samples_on_one_thread_if_one_is_asked_for(planted):
    with switched_on(planted, "threads"):
        assert list(openai_whole(planted, {"max_tokens": 1}))
        assert (planted.switches / "threads").read_text() == "1"
