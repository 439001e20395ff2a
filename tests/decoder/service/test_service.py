"""The decoder's service around a real engine, with faults that Triton gives no way to cause."""

import threading
import time
from unittest.mock import Mock

import msgspec
import pytest
import torch

from harness.servers import wait_for
from tests.decoder.service.test_sender import Client
from weir_decoder.decoder import Decoder
from weir_decoder.service import health
from weir_decoder.service.inputs import RawRequest
from weir_decoder.service.metrics import MetricsReporter
from weir_decoder.service.service import DecoderService
from weir_protocol.frames import Control
from weir_protocol.settings import read_settings

ENDLESS = '{"n": 8, "ignore_eos": true}'


@pytest.fixture(scope="module")
def decoder(tiny_model):
    return Decoder(read_settings({"model": str(tiny_model), "kv_cache_gb": 0.05, "threads": 1}))


@pytest.fixture
def service(decoder):
    metrics, gave_up = MetricsReporter(Mock()), threading.Event()
    service = DecoderService(lambda: decoder, read_settings({}), metrics, give_up=gave_up.set)
    service.gave_up = gave_up
    yield service
    service.close()


@pytest.fixture
def ask(service):
    def submit(text=b"Hi", wait=True, name="text_input"):
        client = Client(0)
        parameters = '{"max_tokens": 3, "ignore_eos": true}'
        service.submit(RawRequest({name: text}, {}, parameters, direct=True), client)
        wait_for(lambda: client.ends or not wait, seconds=120)
        return client

    return submit


def broken(*_):
    raise RuntimeError("broken")


def test_an_engine_error_fails_the_request_and_the_next_one_is_served(ask, decoder, monkeypatch):
    monkeypatch.setattr(decoder.backend, "step", lambda: (monkeypatch.undo(), broken()))
    assert ask().ends == ["the engine failed: RuntimeError: broken"]
    assert ask().ends == ["finished"]
    assert decoder.backend.stats().waiting == 0


def test_an_engine_that_stays_broken_fails_every_request_and_gives_up(ask, service, decoder, monkeypatch):
    monkeypatch.setattr(decoder.backend, "step", broken)
    assert [ask().ends for _ in range(3)] == [["the engine failed: RuntimeError: broken"]] * 3
    assert service.gave_up.wait(60)


@pytest.mark.parametrize("sticky", [False, True])
def test_only_a_cuda_error_that_lasts_ends_the_server(ask, service, decoder, monkeypatch, sticky):
    def synchronize():
        if sticky:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nAdvice.")

    monkeypatch.setattr(decoder.backend._runner, "synchronize", synchronize)
    with monkeypatch.context() as failing:
        failing.setattr(decoder.backend._engine._runner, "forward", broken)
        [first] = ask().ends
    if sticky:
        assert first.endswith("CUDA error: an illegal memory access was encountered")
        assert ask().ends == [first]
        assert service.gave_up.wait(60)
    else:
        assert (first, ask().ends) == ("the engine failed: RuntimeError: broken", ["finished"])
        assert not service._loop.fault


def test_an_engine_that_is_stuck_in_a_step_is_not_healthy(ask, decoder, monkeypatch):
    step, go_on = decoder.backend.step, threading.Event()
    monkeypatch.setattr(health, "STUCK", 0.1)
    monkeypatch.setattr(decoder.backend, "step", lambda: go_on.wait(60) and step())
    monkeypatch.setattr(Client, "send", lambda *_: None)
    stuck = ask(wait=False)
    wait_for(lambda: ask(b"info", name="query").ends == ["the engine has been in one step for 0.1 s"])
    go_on.set()
    wait_for(lambda: stuck.ends and ask(b"info", name="query").ends == ["finished"])


def test_an_error_in_preparing_is_an_error_response(ask, decoder, monkeypatch):
    monkeypatch.setattr(decoder, "prepare", broken)
    assert ask().ends == ["the request could not be prepared: RuntimeError: broken"]


def test_a_slow_prompt_stalls_no_other_request(ask, decoder, monkeypatch):
    prepare, go_on = decoder.prepare, threading.Event()

    def slowly(request, *rest):
        if request().text == "slow":
            go_on.wait(200)
        return prepare(request, *rest)

    monkeypatch.setattr(decoder, "prepare", slowly)
    slow = ask(b"slow", wait=False)
    assert (ask().ends, slow.frames) == (["finished"], [])
    go_on.set()
    wait_for(lambda: slow.ends == ["finished"])


def test_a_halt_that_answers_frame_zero_is_not_lost(service, decoder):
    class Halting(Client):
        def send(self, outputs):
            super().send(outputs)
            control = msgspec.json.encode(Control(halts=[(self.frames[0].stream, None)]))
            service.submit(RawRequest({"control": control}), Client(0))

    client = Halting(0)
    service.submit(RawRequest({"text_input": b"Hi"}, {}, ENDLESS, direct=True), client)
    wait_for(lambda: client.ends)
    assert ([frame.number for frame in client.frames], client.ends) == ([0], ["finished"])
    wait_for(lambda: not decoder.backend.has_work())


def test_no_frame_overtakes_frame_zero(service):
    class Slow(Client):
        def send(self, outputs):
            if not self.frames:
                service.end_streams()
                time.sleep(0.3)
            super().send(outputs)

    client = Slow(0)
    service.submit(RawRequest({"text_input": b"Hi"}, {}, ENDLESS), client)
    wait_for(lambda: client.ends)
    assert ([frame.number for frame in client.frames], client.ends) == ([0, 1], ["the server is stopping"])


def test_only_the_engines_thread_touches_the_backend(service, decoder, monkeypatch):
    callers = {}

    def spy(name, method):
        return lambda *given: (
            callers.setdefault(name, set()).add(threading.current_thread().name) or method(*given)
        )

    for name in ("add", "abort", "pause", "step", "stats", "has_work"):
        monkeypatch.setattr(decoder.backend, name, spy(name, getattr(decoder.backend, name)))
    # Nothing acknowledges its frames, so the stream is paused.
    client = Client(0)
    service.submit(RawRequest({"text_input": b"Hi"}, {}, ENDLESS), client)
    wait_for(lambda: "pause" in callers)
    control = msgspec.json.encode(Control(halts=[(client.frames[0].stream, None)]))
    service.submit(RawRequest({"control": control}), Client(0))
    wait_for(lambda: client.ends and "abort" in callers)
    assert list(callers.values()) == [{"weir-engine"}] * 6


def test_a_request_that_waits_for_a_worker_is_refused_at_once_when_streams_end(
    service, ask, decoder, monkeypatch
):
    step, go_on, stepping = decoder.backend.step, threading.Event(), threading.Event()
    monkeypatch.setattr(decoder.backend, "step", lambda: stepping.set() or (go_on.wait(60) and step()))
    ask(wait=False)
    stepping.wait(60)
    queued = []
    monkeypatch.setattr(service._pool.threads, "submit", lambda *work: queued.append(work))
    client = ask(wait=False)
    service.end_streams()
    [(work, *arguments)] = queued
    work(*arguments)
    go_on.set()
    assert (client.frames, client.ends) == ([], ["the server is stopping"])
