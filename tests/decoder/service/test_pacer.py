"""The law by which frames are spaced."""

import math

import pytest

from weir_decoder.service.pacer import InFlight, Pacer, next_flush
from weir_protocol.settings.server import ServerSettings

SETTINGS = ServerSettings(frame_budget=100, min_frame_gap_ms=30, max_frame_gap_ms=200)


@pytest.mark.parametrize(
    ("streams", "responses", "cores", "gap"),
    [
        (1, 1, 2, 0.03),
        (10, 10, 2, 0.1),
        (700, 0, 2, 0.2),
        (700, 700, 2, 1),
        (750, 750, 64, 0.5),
    ],
)
def test_the_gap_grows_with_the_streams_and_only_responses_take_it_past_the_longest(
    streams, responses, cores, gap
):
    assert Pacer(SETTINGS, cores).gap(streams, responses) == pytest.approx(gap)


def test_a_few_responses_flush_together_and_many_stay_apart():
    assert [next_flush(sent, 1, 64) for sent in (2, 2.25, 2.5)] == [3, 3, 3]
    assert [next_flush(sent, 1, 65) for sent in (2, 2.25, 2.5)] == [3, 3.25, 3.5]
    assert next_flush(2.25, 0) == 2.25


def test_each_stream_is_due_once_at_its_earliest_time():
    pacer = Pacer(SETTINGS, 2)
    for name, due in ("a", 3), ("b", 2), ("a", 1), ("b", 4):
        pacer.schedule(name, due)
    assert [pacer.pop(now) for now in (0.5, 2, 2, 2, 9)] == [None, "a", "b", None, None]
    assert pacer.next_due == math.inf


def test_the_lag_is_that_of_the_oldest_message_without_an_acknowledgement():
    sent = InFlight()
    for number in range(3):
        sent.add(number, now=number)
    sent.acknowledge(1)
    assert sent.lag(5) == 3
    sent.acknowledge(2)
    assert sent.lag(5) == 0
