"""The decoder's service around a real engine, with faults that Triton gives no way to cause."""

import threading

import pytest

from tests.servers import wait_for
from tests.service.test_outbox import Client
from weir_decoder.decoder import Decoder
from weir_decoder.service import health
from weir_decoder.service.inputs import Call
from weir_decoder.service.metrics import Meter
from weir_decoder.service.service import Service
from weir_protocol.settings import read_settings
from weir_protocol.tensors import strings


@pytest.fixture(scope="module")
def decoder(tiny_model):
    return Decoder(read_settings({"model": str(tiny_model), "kv_cache_gb": 0.05, "threads": 1}))


@pytest.fixture
def ask(decoder):
    service = Service(lambda: decoder, read_settings({}), Meter(lambda *_: None))

    def submit(text=b"Hi", wait=True, name="text_input"):
        client = Client(0)
        parameters = '{"max_tokens": 3, "ignore_eos": true}'
        service.submit(Call({name: strings(text)}, parameters, "", frozenset({"answer"})), client)
        wait_for(lambda: client.ends or not wait, seconds=120)
        return client

    yield submit
    service.close()


def broken(*_):
    raise RuntimeError("broken")


def test_an_engine_error_fails_the_request_and_the_next_one_is_served(ask, decoder, monkeypatch):
    monkeypatch.setattr(decoder.engine, "step", lambda: (monkeypatch.undo(), broken()))
    assert ask().ends == ["the engine failed: RuntimeError: broken"]
    assert ask().ends == ["finished"]
    assert decoder.engine.stats().waiting == 0


def test_an_engine_that_stays_broken_fails_every_request(ask, decoder, monkeypatch):
    monkeypatch.setattr(decoder.engine, "step", broken)
    assert [ask().ends for _ in range(3)] == [["the engine failed: RuntimeError: broken"]] * 3


def test_an_engine_that_is_stuck_in_a_step_is_not_healthy(ask, decoder, monkeypatch):
    step, go_on = decoder.engine.step, threading.Event()
    monkeypatch.setattr(health, "STUCK", 0.1)
    monkeypatch.setattr(decoder.engine, "step", lambda: go_on.wait(60) and step())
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

    def slowly(request, stream):
        if request.text == "slow":
            go_on.wait(200)
        return prepare(request, stream)

    monkeypatch.setattr(decoder, "prepare", slowly)
    slow = ask(b"slow", wait=False)
    assert (ask().ends, slow.frames) == (["finished"], [])
    go_on.set()
    wait_for(lambda: slow.ends == ["finished"])
