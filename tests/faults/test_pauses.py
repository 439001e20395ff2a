"""Every process stands still for a while, as when a VM migrates or a cgroup is frozen."""

import re
import time
from datetime import datetime, timedelta

import pytest

from harness.servers import wait_for
from tests.faults.clients import (
    ENDLESS,
    STEADY,
    STREAMS,
    among_others,
    assert_fails,
    begun,
    health,
    openai_stream,
    openai_whole,
)
from tests.faults.rig import Footprint, planted_server, switched_on


def pause(footprint, seconds, first):
    """At the worst moment: Triton has sent `first` a request, and is the first to wake."""
    stopped = [first, *(each for each in footprint.running() if each not in (first, footprint.triton))]
    try:
        first.suspend()
        time.sleep(0.3)
        for each in (footprint.triton, *stopped):
            each.suspend()
        time.sleep(seconds)
    finally:
        footprint.triton.resume()
        time.sleep(0.05)
        for each in stopped:
            each.resume()


def assert_streams_survive(server, seconds, models):
    footprint, options = Footprint(server.process), {**STEADY, "max_tokens": 100}
    with among_others(server):
        replies = [begun(client(server, options)) for client in STREAMS]
        for model in models:
            pause(footprint, seconds, footprint.models[model])
            time.sleep(0.3)
        for reply in replies:
            assert re.search("length|max_tokens", str(list(reply)[-2:]))
    assert footprint.triton.is_running()
    assert "starting Triton again" not in server.log


def test_streams_survive_a_pause_of_two_seconds(planted):
    assert_streams_survive(planted, 2, ["postprocess", "decoder"])


def test_the_models_still_know_the_date(planted):
    stamp = re.search(r"^(.{19}),\d+ weir: serving", planted.log, re.MULTILINE)[1]
    assert abs(datetime.now() - datetime.fromisoformat(stamp)) < timedelta(hours=1)


@pytest.mark.machine
def test_streams_survive_a_pause_that_is_longer_than_every_timeout(planted):
    assert_streams_survive(planted, 42, ["postprocess"])


@pytest.mark.machine
def test_a_model_that_stands_still_alone_is_started_again(tiny_model):
    with planted_server(tiny_model) as server:
        with switched_on(server, "slow"):
            reply = begun(openai_stream(server, ENDLESS))
            Footprint(server.process).models["postprocess"].suspend()
            assert_fails(reply, "postprocess took no frame|not serving")
        wait_for(lambda: "postprocess gave no answer for 40 s; starting Triton again" in server.log, 60)
        wait_for(lambda: health(server) == 200, seconds=120, every=0.5)
        assert list(openai_whole(server, {"max_tokens": 1}))
