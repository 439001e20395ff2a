"""A shim of several processes behaves as one."""

import os
import select
import signal
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from harness.servers import free_ports, wait_for
from tests.client.relay import Relay
from tests.faults.clients import ENDLESS, STEADY, assert_fails, begun, health, openai_stream, openai_whole
from tests.faults.rig import assert_idle, lone_shim, switched_on
from tests.faults.test_connections import connect, post, response_on
from weir.shim import workers


@pytest.fixture
def shim(planted, tmp_path):
    with lone_shim(planted.grpc, tmp_path, shim_workers=2, api_key="s3cret", drain_s=600) as shim:
        shim.key = "s3cret"
        wait_for(lambda: health(shim) == 200, seconds=60, every=0.2)
        yield shim
    assert_idle(planted)


def on_each_worker(shim, action):
    """The other one stands still meanwhile, so that it accepts no connection."""
    both, results = psutil.Process(shim.process.pid).children(), []
    assert len(both) == 2
    for other in both:
        other.suspend()
        try:
            results.append(action())
        finally:
            other.resume()
    return results


@pytest.mark.parametrize(("cores", "count"), [(1, 1), (2, 1), (7, 1), (8, 2), (192, 4)])
def test_workers_follow_the_cores(monkeypatch, cores, count):
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    assert workers.default_workers() == count


def test_each_worker_asks_for_the_key_and_all_drain_until_a_second_signal(shim, planted):
    assert on_each_worker(shim, lambda: httpx.get(f"{shim.url}/v1/models").status_code) == [401, 401]
    with switched_on(planted, "slow"):
        endless = on_each_worker(shim, lambda: begun(openai_stream(shim, ENDLESS)))
        short = on_each_worker(shim, lambda: begun(openai_stream(shim, {**STEADY, "max_tokens": 60})))
        # As Ctrl-C does.
        os.killpg(shim.process.pid, signal.SIGINT)
        wait_for(lambda: health(shim) is None)
        assert [list(reply)[-1].choices[0].finish_reason for reply in short] == ["length"] * 2
        shim.process.terminate()
        for reply in endless:
            assert_fails(reply, "the server is stopping")
    assert shim.process.wait(60) == 0
    assert shim.log.count("200, then 'the server is stopping'") == 2
    assert "Traceback" not in shim.log


def test_a_worker_that_dies_is_replaced_and_none_outlives_the_shim(shim):
    parent = psutil.Process(shim.process.pid)
    (first := parent.children()[0]).kill()
    wait_for(lambda: len(set(parent.children()) - {first}) == 2 and not first.is_running())
    assert all(on_each_worker(shim, lambda: list(openai_whole(shim, {"max_tokens": 1}))))
    assert "a worker died (signal 9)" in shim.log
    parent.kill()
    wait_for(lambda: health(shim) is None)


def test_the_workers_share_the_limit_on_large_bodies(shim):
    """Each takes 32 of the 64 largest bodies."""
    unfinished = post(b" " * (8 << 20), b"x-api-key: s3cret\r\n")[:-1]
    other = psutil.Process(shim.process.pid).children()[0]
    other.suspend()
    with ExitStack() as stack:
        stack.callback(other.resume)
        connections = [stack.enter_context(connect(shim)) for _ in range(33)]
        for connection in connections:
            connection.sendall(unfinished)
        [refused], _, _ = select.select(connections, [], [], 30)
        assert response_on(refused)[0] == 429


def test_every_worker_serves_as_soon_as_triton_is_back(planted, tmp_path):
    [port] = free_ports(1)
    with lone_shim(f"127.0.0.1:{port}", tmp_path, shim_workers=2) as shim:
        wait_for(lambda: health(shim) == 503, seconds=60, every=0.2)
        assert on_each_worker(shim, lambda: health(shim)) == [503, 503]
        (relay := Relay(port, planted.grpc)).open()
        assert on_each_worker(shim, lambda: health(shim)) == [200, 200]
        relay.cut()


def test_workers_that_keep_dying_end_the_shim(tmp_path):
    [port] = free_ports(1)
    with lone_shim(f"127.0.0.1:{port}", tmp_path, shim_workers=2) as shim:
        parent = psutil.Process(shim.process.pid)

        def kill_workers():
            with suppress(psutil.NoSuchProcess):
                for worker in parent.children():
                    worker.kill()
            return shim.process.poll() is not None

        wait_for(lambda: health(shim) == 503, seconds=60, every=0.2)
        wait_for(kill_workers, seconds=60, every=0.1)
        assert (shim.process.returncode, shim.log.count("starting another")) == (1, 6)


def test_a_keys_limit_holds_across_workers_and_a_new_worker_has_the_last_good_keys(planted, tmp_path):
    def statuses(key):
        return on_each_worker(
            shim,
            lambda: (
                httpx.post(f"{shim.url}/v1/completions", json=ask, headers={"x-api-key": key}).status_code
            ),
        )

    ask = {"prompt": "The river rose in the night.", "max_tokens": 1}
    (file := tmp_path / "keys.json").write_text('[{"name": "old", "key": "sk-old"}]')
    with lone_shim(planted.grpc, tmp_path, shim_workers=2, keys=file) as shim:
        wait_for(lambda: health(shim) == 200, seconds=60, every=0.2)
        file.write_text('[{"name": "new", "key": "sk-new", "tokens_per_minute": 1}]')
        wait_for(lambda: shim.log.count("keys in force: 1") == 3)
        file.write_text('[{"name": "ne')
        parent = psutil.Process(shim.process.pid)
        (first := parent.children()[0]).kill()
        wait_for(lambda: len(set(parent.children()) - {first}) == 2 and not first.is_running())
        assert (statuses("sk-old"), statuses("sk-new")) == ([401, 401], [200, 429])
