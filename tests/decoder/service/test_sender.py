"""The pacing of frames, on a clock that the test moves."""

from types import SimpleNamespace
from unittest.mock import Mock

import msgspec

from weir_decoder.service.sender import BEHIND, FrameSender
from weir_decoder.service.sinks import PlainSink
from weir_decoder.service.stream import LAGGING, LOST, MOST_PROMPT_LOGPROBS, Stream
from weir_protocol.deltas import Logprob
from weir_protocol.errors import WeirError
from weir_protocol.frames import Control, Ending, Frame, StreamHeader, TokenChunk
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings import Settings
from weir_protocol.settings.server import ServerSettings
from weir_protocol.settings.stages import StageSettings


class Client:
    def __init__(self, choices):
        self.sequences = [SimpleNamespace(choice=i, halted=False, paused=False) for i in range(choices)]
        self.frames = []
        self.ends = []

    def abort(self, choice):
        choice.halted, choice.paused = True, False

    def pause(self, choice, paused, gives_way):
        choice.paused, choice.gives_way = paused, gives_way

    def send(self, outputs):
        assert not self.ends
        self.frames.append(msgspec.json.decode(outputs["frame"][0], type=Frame))

    def finish(self, outputs=None):
        if outputs:
            self.send(outputs)
        self.ends.append("finished")

    def fail(self, error):
        self.ends.append(error.message)

    def cancelled(self):
        return False

    @property
    def ids(self):
        return [[token for chunk in frame.chunks for token in chunk.ids] for frame in self.frames]


class Bench:
    def __init__(self):
        self.now = 0.0
        settings = ServerSettings(
            frame_budget=100, min_frame_gap_ms=30, max_frame_gap_ms=200, frame_ceiling=800
        )
        self.sender = FrameSender(Settings(settings), lambda: None, lambda: self.now)

    def open(self, name="a", choices=1, acknowledged=False, header=None):
        client = Client(choices)
        stats = Mock(arrived=self.now, started_at=self.now)
        sink = PlainSink(client, acknowledged)
        self.sender.open(Stream(Frame(name, 0, header=header), client.sequences, client, sink, stats))
        self.sender.flush()
        assert client.frames.pop().number == 0
        self.sender.control(Control(acknowledged={name: 0}))
        return client

    def step(self, seconds, *results):
        self.now += seconds
        self.sender.put(results)
        self.sender.flush()


def token(number, name="a", choice=0, last=False):
    return result(
        name, TokenChunk(choice, [number], [b"x"], ending=Ending("max_tokens", 1) if last else None)
    )


def result(name, value):
    return SimpleNamespace(stream=name, started_at=0), value


def test_the_first_and_last_tokens_go_at_once_and_the_rest_coalesce():
    bench = Bench()
    client = bench.open()
    for number in range(6):
        bench.step(0.011, token(number, last=number == 5))
    assert client.ids == [[0], [1, 2], [3, 4, 5]]
    assert [frame.number for frame in client.frames] == [1, 2, 3]
    assert client.ends == ["finished"]


def frames_in_two_seconds(streams):
    bench = Bench()
    clients = [bench.open(str(name)) for name in range(streams)]
    for number in range(128):
        bench.step(0.0155, *(token(number, str(name)) for name in range(streams)))
    return [len(client.frames) for client in clients]


def test_streams_share_the_frame_budget_evenly():
    counts = frames_in_two_seconds(12)
    assert len(set(counts)) == 1
    # The first frame, which waits for nothing, and then the budget's share.
    assert counts[0] == 1 + 200 // 12


def test_streams_that_start_apart_flush_together():
    bench = Bench()
    early, late = bench.open("a"), bench.open("b")
    bench.step(0.001, token(0, "a"))
    bench.step(0.019, token(1, "a"), token(0, "b"))
    bench.step(0.011, token(2, "a"), token(1, "b"))
    assert (early.ids, late.ids) == ([[0], [1, 2]], [[0], [1]])


def test_the_budget_holds_no_stream_past_the_longest_gap():
    assert set(frames_in_two_seconds(100)) == {10}


def test_the_ceiling_on_frames_beats_the_longest_gap():
    assert set(frames_in_two_seconds(400)) == {4}


def test_a_silent_stream_gets_a_heartbeat_each_second():
    bench = Bench()
    client = bench.open()
    for _ in range(10):
        bench.step(0.25)
    assert client.ids == [[], []]


def test_tokens_gather_while_postprocess_is_behind():
    bench = Bench()
    client = bench.open(acknowledged=True)
    bench.step(0, token(0))
    bench.step(BEHIND, token(1))
    bench.step(0.2, token(2))
    bench.sender.control(Control(acknowledged={"a": 1}))
    bench.step(0.2)
    assert client.ids == [[0], [1, 2]]


def test_a_stream_pauses_while_postprocess_lags():
    bench = Bench()
    (sequence,) = bench.open(acknowledged=True).sequences
    bench.step(0, token(0))
    bench.step(LAGGING / 2)
    assert not sequence.paused
    bench.step(LAGGING / 2)
    assert (sequence.paused, sequence.gives_way) == (True, False)
    bench.sender.control(Control(acknowledged={"a": 1}))
    assert not sequence.paused


def test_a_stream_that_is_never_acknowledged_ends_in_an_error():
    bench = Bench()
    client = bench.open(acknowledged=True)
    bench.step(0, token(0))
    bench.step(LAGGING)
    bench.step(LOST)
    assert client.ends == ["postprocess took no frame for 30 s"]
    assert (client.sequences[0].halted, client.sequences[0].paused) == (True, False)


def test_a_halt_ends_only_its_own_choice():
    bench = Bench()
    client = bench.open(choices=2)
    bench.sender.control(Control(halts=[("a", 0), ("unknown", None)]))
    bench.step(0.1, token(1, choice=0), token(2, choice=1))
    assert [sequence.halted for sequence in client.sequences] == [True, False]
    assert (client.ids, client.ends) == ([[2]], [])


def test_a_stream_ends_once_however_many_things_end_it():
    bench = Bench()
    client = bench.open(choices=2)
    bench.sender.put([result("a", WeirError("broken")), token(1, choice=1, last=True)])
    bench.sender.control(Control(halts=[("a", None)]))
    bench.sender.fail_all(WeirError("stopping"))
    bench.step(0)
    bench.step(5, token(2, last=True))
    assert (client.ids, client.ends) == ([], ["broken"])


def test_a_frame_that_cannot_be_sent_ends_its_stream_in_an_error_even_if_it_is_the_last():
    for last in (False, True):
        bench = Bench()
        client = bench.open()
        client.send = Mock(side_effect=MemoryError("full"))
        bench.step(0, token(0, last=last))
        assert client.ends == ["a frame was lost: MemoryError: full"]


def scored_prompt(bench):
    """A stream whose only token comes with two and a half frames of logprobs."""
    header = StreamHeader(Request(options=Options(prompt_logprobs=9)), None, StageSettings(), 1)
    client, last = bench.open(acknowledged=True, header=header), token(7, last=True)
    last[1].prompt_logprobs = [Logprob(1, b"", 0, (Logprob(2, b"", 0),) * 9)] * (MOST_PROMPT_LOGPROBS // 4)
    bench.step(0, last)
    return client


def test_a_long_prompts_logprobs_go_a_frame_at_a_time_and_before_its_tokens():
    client = scored_prompt(bench := Bench())
    for number in (1, 2):
        bench.step(0.2)
        assert (len(client.frames), client.ends) == (number, [])
        bench.sender.control(Control(acknowledged={"a": number}))
        bench.step(0.2)
    shares = [10 * len(frame.chunks[0].prompt_logprobs) / MOST_PROMPT_LOGPROBS for frame in client.frames]
    assert (shares, client.ids, client.ends) == ([1, 1, 0.5], [[], [], [7]], ["finished"])


def test_a_stream_with_logprobs_still_to_send_can_be_ended():
    client = scored_prompt(bench := Bench())
    bench.sender.fail_all(WeirError("stopping"))
    bench.step(0)
    assert (client.ends, client.frames[-1].chunks) == (["stopping"], [])
