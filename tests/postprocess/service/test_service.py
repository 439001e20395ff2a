"""Postprocess's service, with faults that take too long to wait for on real Triton."""

import msgspec
import pytest

from harness.servers import wait_for
from tests.decoder.service.test_sender import Client
from weir_postprocess.service import backchannel
from weir_postprocess.service.backchannel import BackChannel
from weir_postprocess.service.service import FORGET, PostprocessService
from weir_protocol.frames import Control, Frame, StreamHeader
from weir_protocol.request import Request
from weir_protocol.settings.stages import StageSettings

HEADER = StreamHeader(Request(text="Hi"), None, StageSettings(), 1)


class Decoder:
    """The far end of the back channel."""

    def __init__(self):
        self.refusals = 0
        self.halts = []
        self.called = []

    def call(self, name, message):
        self.called.append(name)
        if name != "ours":
            raise RuntimeError("unknown model")
        control = msgspec.json.decode(message, type=Control)
        if control.halts and self.refusals:
            self.refusals -= 1
            raise RuntimeError("not ready")
        self.halts += control.halts


@pytest.fixture
def decoder():
    decoder = Decoder()
    decoder.channel = BackChannel(decoder.call)
    yield decoder
    decoder.channel.close()


def test_a_halt_that_fails_is_sent_again(decoder):
    decoder.refusals = 1
    decoder.channel.halt("ours", "a", 2)
    wait_for(lambda: decoder.halts)
    assert (decoder.refusals, decoder.halts) == (0, [("a", 2)])


def test_a_silent_stream_is_forgotten_and_a_late_frame_of_it_is_an_error(decoder):
    clock = iter([0, 0, FORGET - 1, FORGET + 1, FORGET + 2])
    service = PostprocessService(decoder.channel, None, None, lambda: next(clock))

    def take(stream, number):
        client = Client(0)
        frame = Frame(stream, number, header=None if number else HEADER, decoder="ours")
        service.take(msgspec.json.encode(frame), "{}", client)
        return client.ends

    assert take("silent", 0) == take("live", 0) == take("live", 1) == take("live", 2) == ["finished"]
    wait_for(lambda: decoder.halts)
    assert decoder.halts == [("silent", None)]
    assert take("silent", 1) == ["a frame before number 1 was lost"]


def test_a_decoder_that_is_gone_is_given_up_and_holds_up_no_other(decoder, monkeypatch):
    monkeypatch.setattr(backchannel, "GIVE_UP", 0)
    for count, stream in enumerate("abc", 1):
        decoder.channel.halt("gone" if stream == "a" else "", stream)
        decoder.channel.halt("ours", stream)
        wait_for(lambda count=count: len(decoder.halts) == count)
    assert (decoder.called.count("gone"), decoder.called.count("")) == (1, 0)
