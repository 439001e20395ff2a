"""What a collector gets from a real server."""

import json
import queue
from contextlib import ExitStack, closing

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from harness import REAL_MODEL
from harness.collector import attributes, collecting, parent_of, traceparent
from harness.fake_vllm import fake_vllm
from harness.servers import start_server, wait_for
from tests.client.samples import replay
from tests.ensemble.calls import infer
from tests.faults import plants
from tests.faults.clients import ENDLESS, STEADY, assert_fails, begun, openai_stream, tokens, triton_grpc
from tests.faults.rig import planted_server, switched_on
from tests.faults.test_requests import FAULTS

PRIVATE, SECRET = "rhubarb", "the-secret"
HELLO = [{"role": "user", "content": f"Is {PRIVATE} a fruit?"}]
PROMPTS = {
    "chat/completions": {"messages": HELLO, "max_tokens": 5},
    "responses": {"input": HELLO, "max_output_tokens": 5},
    "messages": {"messages": HELLO, "max_tokens": 5},
    "completions": {"prompt": PRIVATE, "max_tokens": 5},
}
PHASES = ["queue", "prefill", "decode"]


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def traced(tiny_model, collector, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.json").write_text(
        json.dumps([{"name": "red team", "key": SECRET}])
    )
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
            patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
            flags = "--keys", keys, "--served-model-name", "tiny"
            server = stack.enter_context(planted_server(tiny_model, *flags, key=SECRET))
        server.client = stack.enter_context(httpx.Client(base_url=f"{server.url}/v1", timeout=60))
        yield server


@pytest.fixture(autouse=True)
def nothing_private_is_sent(collector):
    yield
    sent = b"".join(export.SerializeToString() for export in collector.exports)
    assert [word for word in (PRIVATE, SECRET, "private question", "planted") if word.encode() in sent] == []


def post(server, route, name, body, header="", key=SECRET):
    headers = {"x-api-key": key, "x-request-id": name, "traceparent": header}
    return server.client.post(route, json={"model": "tiny", **body}, headers=headers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", PROMPTS)
def test_each_api_continues_the_callers_trace(traced, collector, route, stream):
    body, name = PROMPTS[route] | STEADY | {"stream": stream}, f"{route} {stream}"
    assert post(traced, route, name, body, header := traceparent()).status_code == 200
    root, children = collector.trace(name)
    operation = "text_completion" if route == "completions" else "chat"
    assert (root.name, root.kind, parent_of(root)) == (f"{operation} tiny", Span.SPAN_KIND_SERVER, header)
    assert (root.status.code, list(children)) == (Status.STATUS_CODE_UNSET, PHASES)
    expected = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "weir",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.temperature": 0,
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.output_tokens": 5,
        "weir.key.name": "red team",
    }
    assert {name: attributes(root).get(name) for name in expected} == expected


def test_the_phases_fill_the_request_and_fit_its_steps(traced, collector):
    body = {"messages": HELLO, "n": 2, "replay": {"text": " word" * 20}, "max_tokens": 20}
    with switched_on(traced, "slow"):
        usage = post(traced, "chat/completions", "timed", body).json()["usage"]
    root, children = collector.trace("timed")
    starts, ends = (
        [getattr(children[name], f"{edge}_time_unix_nano") for name in PHASES] for edge in ("start", "end")
    )
    assert [*starts, root.end_time_unix_nano] == [root.start_time_unix_nano, *ends]
    waiting, prefill, decode = ((end - start) / 1e9 for start, end in zip(starts, ends, strict=True))
    assert waiting > 0
    assert min(prefill, decode) >= plants.SLOW_STEP
    counts = [attributes(root)[f"gen_ai.usage.{side}_tokens"] for side in ("input", "output")]
    assert counts == [usage["prompt_tokens"], usage["completion_tokens"]]
    assert attributes(root)["gen_ai.response.finish_reasons"] == ["length", "length"]


def test_the_events_are_the_replys_interventions_from_both_models(traced, collector):
    content = [{"type": "text", "text": "Hi"}, {"type": PRIVATE}]
    body = {
        "messages": [{"role": "user", "content": content}],
        **replay(
            f"<think>The {PRIVATE} grew. It rained.</think>Left,</think> right.", thinking_token_budget=4
        ),
    }
    [choice] = post(traced, "chat/completions", "meddled", body).json()["choices"]
    events = [(event.name, attributes(event)) for event in collector.trace("meddled")[0].events]
    listed = choice["interventions"]
    assert [(name, of["weir.token"]) for name, of in events] == [(of["name"], of["token"]) for of in listed]
    assert PRIVATE in str(listed)
    assert {"input_left_out", "thinking_closed", "text_hidden"} <= dict(events).keys()
    assert dict(events)["text_hidden"]["weir.detail"] == "markup"


@pytest.mark.parametrize(
    ("name", "body", "key", "code"),
    [
        ("no key", {}, PRIVATE, "invalid_request"),
        ("by the shim", {"tool_choice": PRIVATE}, SECRET, "invalid_request"),
        ("by the decoder", {"prompt": f"{PRIVATE} " * 9000}, SECRET, "context_length_exceeded"),
    ],
)
def test_a_refusal_has_a_span_with_its_code_alone(traced, collector, name, body, key, code):
    route = "completions" if "prompt" in body else "chat/completions"
    assert post(traced, route, name, PROMPTS[route] | body, header := traceparent(), key).is_client_error
    root, children = collector.trace(name)
    assert (parent_of(root), root.status.code, children) == (header, Status.STATUS_CODE_ERROR, {})
    assert (root.status.message, attributes(root)["error.type"]) == (code, code)


@pytest.mark.parametrize("client", [openai_stream, triton_grpc])
@pytest.mark.parametrize("fault", ["rule", "parser"])
def test_a_fault_in_either_model_is_the_spans_error(traced, collector, client, fault):
    options, message = FAULTS[fault]
    assert_fails(client(traced, options, name := f"{fault} {client.__name__}"), message)
    assert attributes(collector.trace(name)[0])["error.type"] == "server_error"


@pytest.mark.parametrize("client", [openai_stream, triton_grpc])
def test_a_client_that_leaves_is_no_error(traced, collector, client):
    with switched_on(traced, "slow"), closing(client(traced, ENDLESS, name := client.__name__)) as reply:
        begun(reply)
    root, _ = collector.trace(name)
    assert (root.status.code, attributes(root)["weir.abandoned"]) == (Status.STATUS_CODE_UNSET, True)


def test_tritons_clients_give_it_as_a_parameter_or_a_header(traced, collector):
    parameters = {"max_tokens": 2, "traceparent": (parameter := traceparent())}
    infer(traced, text_input=PRIVATE, parameters=parameters, request_id="parameter")
    results, prompt = queue.SimpleQueue(), triton.InferInput("text_input", [1], "BYTES")
    prompt.set_data_from_numpy(np.array([PRIVATE], np.object_))
    with triton.InferenceServerClient(traced.grpc) as client:
        client.start_stream(
            lambda result, error: results.put(error), headers={"traceparent": (header := traceparent())}
        )
        client.async_stream_infer("chat", [prompt], request_id="header", parameters={"max_tokens": 2})
        assert results.get(timeout=60) is None
    assert [parent_of(collector.trace(name)[0]) for name in ("parameter", "header")] == [parameter, header]


def test_a_malformed_header_costs_only_the_parent(traced, collector):
    assert post(traced, "completions", "bad header", PROMPTS["completions"], PRIVATE * 500).status_code == 200
    assert infer(traced, text_input="Hi", parameters={"max_tokens": 1, "traceparent": 7}, request_id="number")
    assert [collector.trace(name)[0].parent_span_id for name in ("bad header", "number")] == [b"", b""]


def test_a_collector_that_hangs_holds_up_neither_streams_nor_the_stop(traced, collector):
    expected = tokens(traced, "The river", 20)
    collector.answering.clear()
    before = len(collector.exports)
    assert tokens(traced, "The river", 20) == expected
    wait_for(lambda: len(collector.exports) > before)
    assert [tokens(traced, "The river", 20) for _ in range(5)] == [expected] * 5
    traced.process.terminate()
    assert traced.process.wait(60) == 0


def test_on_vllm_the_context_is_passed_on_and_a_drain_sends_the_last_spans():
    with collecting() as collector, fake_vllm() as engine:
        environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "3600000"}
        with start_server(REAL_MODEL, "--engine-url", engine.url, environment=environment) as server:
            for name, temperature in ("served", 0), ("refused", -1):
                body = {"messages": HELLO, "max_tokens": 5, "temperature": temperature}
                headers = {"x-request-id": name, "traceparent": traceparent()}
                httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, timeout=60)
            assert collector.spans() == []
        root, children = collector.trace("served")
        assert (engine.traceparent, list(children)) == (parent_of(root), PHASES)
        assert attributes(collector.trace("refused")[0])["error.type"] == "invalid_request"
