"""OpenTelemetry's usual variables decide whether there are traces, and where they go."""

import os
import subprocess
import sys

import pytest

from harness.collector import attributes, collecting, parent_of, traceparent
from weir_protocol.traces import RequestTrace, TraceContext
from weir_runtime import spans, traces

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.fixture
def collector(monkeypatch):
    with collecting() as collector:
        monkeypatch.setenv(ENDPOINT, collector.url)
        yield collector
        traces.stop_traces()


def record(*headers):
    traces.start_traces()
    context = TraceContext(*headers)
    traces.recorder.record(RequestTrace(context=context, request_id="a", chat=True, model="tiny", arrived=1))
    traces.stop_traces()


@pytest.mark.parametrize("protocol", ["", "http/protobuf", "grpc"])
def test_spans_reach_a_collector_by_either_protocol(collector, monkeypatch, protocol):
    monkeypatch.setenv(ENDPOINT, collector.grpc_url if protocol == "grpc" else collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    record(header := traceparent(), "team=red")
    [span] = collector.spans()
    assert (span.name, parent_of(span), span.trace_state) == ("chat tiny", header, "team=red")


@pytest.mark.parametrize(
    ("variable", "value", "name"),
    [
        ("OTEL_SERVICE_NAME", "", "weir"),
        ("OTEL_SERVICE_NAME", "ours", "ours"),
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=ours", "ours"),
    ],
)
def test_the_service_is_weir_unless_it_is_named(collector, monkeypatch, variable, value, name):
    monkeypatch.setenv(variable, value)
    record()
    assert attributes(collector.exports[0].resource_spans[0].resource)["service.name"] == name


def test_the_stop_gives_up_on_a_collector_that_hangs(collector, monkeypatch, caplog):
    monkeypatch.setattr(spans, "_FLUSH_SECONDS", 0.1)
    collector.answering.clear()
    record()
    assert "the collector did not take the last spans" in caplog.text


def test_the_callers_choice_and_the_sampler_count(collector, monkeypatch):
    record(traceparent(sampled=False))
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    record(traceparent())
    assert collector.spans() == []


@pytest.mark.parametrize(
    "header",
    [
        "nonsense",
        f"00-{'0' * 32}-{'1' * 16}-01",
        f"ff-{'1' * 32}-{'1' * 16}-01",
        f"00-{'1' * 32}-{'1' * 16}-01-x",
    ],
)
def test_a_malformed_traceparent_starts_a_new_trace(collector, header):
    record(header, "team=red")
    [span] = collector.spans()
    assert (span.parent_span_id, span.trace_state) == (b"", "")
    assert span.trace_id.hex() not in header


def test_a_malformed_tracestate_is_dropped_and_stays_out_of_the_log(collector, caplog):
    record(header := traceparent(), "private\nwords")
    [span] = collector.spans()
    assert (parent_of(span), span.trace_state, caplog.text) == (header, "", "")


@pytest.mark.parametrize(
    ("variable", "value", "logged"),
    [
        (ENDPOINT, "", ""),
        ("OTEL_SDK_DISABLED", "True", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_TRACES_EXPORTER", "pigeon", "no exporter named pigeon"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "must be http/protobuf or grpc"),
    ],
)
def test_what_turns_them_off(collector, monkeypatch, caplog, variable, value, logged):
    monkeypatch.setenv(variable, value)
    traces.start_traces()
    assert traces.recorder is None
    assert logged in caplog.text
    assert bool(caplog.text) == bool(logged)


def test_the_library_is_imported_only_if_it_is_asked_for_and_its_absence_is_explained():
    script = (
        "import sys; sys.modules['opentelemetry'] = None; import weir_runtime.traces as t; t.start_traces()"
    )

    def log(endpoint):
        environment = os.environ | {ENDPOINT: endpoint}
        return subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, check=True
        ).stderr

    assert log("") == b""
    assert b'pip install "triton-weir[otel]"' in log("http://127.0.0.1:1")
