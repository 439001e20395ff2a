"""Processes stand still for a while, as when a VM migrates or a cgroup is frozen."""

import time
from contextlib import suppress

import psutil
import pytest

from harness.servers import launch, wait_for
from tests.faults.clients import (
    ENDLESS,
    anthropic_stream,
    assert_fails,
    begun,
    health,
    openai_stream,
    tokens,
    triton_grpc,
)
from tests.faults.container import restarted_triton
from tests.faults.rig import SETTINGS, Footprint, planted_server, switched_on

pytestmark = pytest.mark.machine


@pytest.fixture(scope="module", params=["weir serve", "container"])
def running(request, tiny_model, tmp_path_factory):
    """A server, and a function that gives the footprint of its current Triton."""
    if request.param == "container":
        with restarted_triton(tiny_model, tmp_path_factory.mktemp("container")) as shim:
            yield shim, lambda: Footprint(shim.triton.process)
    else:
        with planted_server(tiny_model) as server:
            yield server, lambda: Footprint(server.process)


def pause(server, footprint, seconds, first):
    """At the worst moment: Triton has sent `first` a request, and is the first to wake."""
    others = {psutil.Process(server.process.pid), *footprint.running()} - {first, footprint.triton}
    try:
        first.suspend()
        time.sleep(0.3)
        for each in (footprint.triton, *others):
            each.suspend()
        time.sleep(seconds)
    finally:
        footprint.triton.resume()
        time.sleep(0.05)
        for each in (first, *others):
            with suppress(psutil.NoSuchProcess):
                each.resume()


def assert_comes_back(server, footprint, expected):
    wait_for(lambda: not footprint.triton.is_running(), seconds=60)
    wait_for(lambda: health(server) == 200, seconds=300, every=0.5)
    assert tokens(server, "The river", 20) == expected
    assert not any(each.is_running() for each in footprint.models.values())


@pytest.mark.parametrize("first", ["postprocess", "decoder"])
def test_a_pause_ends_the_streams_in_an_error_and_the_server_comes_back(running, first):
    server, find = running
    footprint, expected = find(), tokens(server, "The river", 20)
    reports = server.log.count("the machine paused for")
    with switched_on(server, "slow"):
        replies = [begun(each(server, ENDLESS)) for each in (openai_stream, anthropic_stream, triton_grpc)]
        pause(server, footprint, 2, footprint.models[first])
        for reply in replies:
            assert_fails(reply, "not serving|UNAVAILABLE|is not healthy")
    assert_comes_back(server, footprint, expected)
    assert server.log.count("the machine paused for") == reports + 1
    assert "2 of 5" not in server.log


def test_an_idle_server_goes_on_after_a_pause_that_is_longer_than_every_timeout(running):
    server, find = running
    footprint, expected = find(), tokens(server, "The river", 20)
    # Postprocess acknowledges the last frame a moment later.
    time.sleep(1)
    stopped = {psutil.Process(server.process.pid), *footprint.running()}
    for act, seconds in ((psutil.Process.suspend, 42), (psutil.Process.resume, 1)):
        for each in stopped:
            act(each)
        time.sleep(seconds)
    assert tokens(server, "The river", 20) == expected
    assert footprint.triton.is_running()


def test_a_model_that_is_stuck_alone_is_started_again(running):
    server, find = running
    footprint, expected = find(), tokens(server, "The river", 20)
    with switched_on(server, "slow"):
        reply = begun(openai_stream(server, ENDLESS))
        with switched_on(server, "stuck"):
            assert_fails(reply, "took no frame|not serving")
            wait_for(lambda: "postprocess gave no answer for 40 s, so Triton is ended" in server.log, 90)
    assert_comes_back(server, footprint, expected)


def test_a_first_start_outlasts_a_pause(tiny_model):
    with launch("--model", tiny_model, environment=SETTINGS) as server:
        footprint = Footprint(server.process)
        pause(server, footprint, 2, footprint.models["decoder"])
        server.wait_until_ready()
