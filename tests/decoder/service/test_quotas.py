"""Keys' limits and shares, on a clock that the tests move."""

from collections import Counter
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from weir_decoder.service import metrics
from weir_decoder.service.admission import AdmissionControl
from weir_decoder.service.inputs import RawRequest
from weir_decoder.service.quotas import Quotas
from weir_decoder.service.sinks import PlainSink
from weir_engine.stats import Stats
from weir_protocol.errors import WeirError
from weir_protocol.keys import Key
from weir_protocol.settings.limits import LimitSettings
from weir_runtime.metrics import TritonMetrics

METERED = Key("metered", tokens_per_minute=600)


@pytest.fixture
def quotas():
    quotas = Quotas(lambda: quotas.now)
    quotas.now = 0.0
    return quotas


def wait(quotas, key, tokens=0):
    """The Retry-After of a request that would use that many tokens, or 0 if it runs."""
    sink = PlainSink(None, False)
    try:
        quotas.enter(key, sink, sink)
        quotas.start(key, sink, tokens)
    except WeirError as error:
        return WeirError.read(error.written()).retry_after
    finally:
        quotas.leave(key, sink, sink)
    return 0


@pytest.mark.parametrize(("used", "seconds"), [(600, 1), (899, 30), (900, 31), (6000, 541)])
def test_retry_after_is_the_first_second_at_which_a_request_passes(quotas, used, seconds):
    assert [wait(quotas, METERED, used), wait(quotas, METERED)] == [0, seconds]
    assert wait(quotas, Key("other", tokens_per_minute=600)) == 0
    quotas.now = seconds - 1
    assert wait(quotas, METERED) == 1
    quotas.now = seconds
    assert wait(quotas, METERED) == 0


def test_an_idle_hour_earns_no_more_than_a_minutes_tokens(quotas):
    wait(quotas, METERED, 1)
    quotas.now = 3600
    assert [wait(quotas, METERED, 300) for _ in range(3)] == [0, 0, 1]


def test_a_new_limit_holds_from_the_next_request(quotas):
    wait(quotas, METERED, 900)
    assert [wait(quotas, Key("metered", tokens_per_minute=most)) for most in (60, 1000, None)] == [841, 0, 0]


def test_a_burst_that_has_entered_is_still_held_to_the_limit_but_one_requests_prompts_are_not_split(quotas):
    for group in "aab":
        quotas.enter(METERED, group, PlainSink(None, False))
    quotas.start(METERED, "a", 700)
    quotas.start(METERED, "a", 700)
    with pytest.raises(WeirError, match="600 tokens a minute"):
        quotas.start(METERED, "b", 1)


def test_a_request_whose_client_has_left_frees_its_place_at_once(quotas):
    single, sink = Key("single", max_requests=1), PlainSink(None, False)
    quotas.enter(single, sink, sink)
    assert wait(quotas, single) == 1
    sink.left = True
    assert wait(quotas, single) == 0


@pytest.mark.parametrize(
    ("limits", "size", "room"),
    [(LimitSettings(max_queue=32), 1, 32), (LimitSettings(max_body_bytes=100), 98, 32)],
)
def test_one_key_gets_the_whole_queue_and_a_later_one_still_gets_its_share(limits, size, room):
    admission, taken = AdmissionControl(limits), Counter()
    for key in [Key("first")] * 100 + [Key("second", weight=3)] * 100 + [Key("first")]:
        with suppress(WeirError):
            admission.enter(RawRequest({"text_input": b"x" * size}, key=key), Stats())
            taken[key.name] += 1
    assert taken == {"first": room, "second": room * 3 // 4}


def test_the_metrics_name_only_so_many_keys(monkeypatch):
    def series(labels):
        return SimpleNamespace(increment=lambda amount: counts.update({labels["key"]: amount}))

    monkeypatch.setattr("weir_runtime.metrics._MOST_KEYS", 2)
    counts, backend = Counter(), Mock()
    backend.MetricFamily.return_value.Metric = series
    reporter = metrics.MetricsReporter(TritonMetrics(backend, [metrics.KEY_PROMPT_TOKENS], {}))
    for name in "abcda":
        reporter.count(metrics.KEY_PROMPT_TOKENS, name, 5)
    reporter.push(Stats())
    assert counts == {"a": 10, "b": 5, "(other)": 10}
