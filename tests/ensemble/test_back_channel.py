"""A request that nobody wants frees its sequence, as the metrics of real Triton show."""

import http.client
import json
from contextlib import ExitStack, closing, contextmanager

import msgspec
import pytest
from tritonclient.utils import InferenceServerException

from harness.servers import wait_for
from tests.ensemble.calls import calling, infer
from weir_protocol.frames import Frame

BUDGET = 8000
ENDLESS = {"max_tokens": BUDGET, "ignore_eos": True}


def idle(server):
    gauges = ("weir_running_sequences", "weir_waiting_sequences", "weir_kv_blocks_used")
    return not any(map(server.metric, gauges))


@contextmanager
def freed_early(server):
    """The block abandons a request, which must then stop far short of its budget."""
    wait_for(lambda: idle(server))
    before = server.metric("weir_decoded_tokens_total")

    def emitting():
        wait_for(lambda: server.metric("weir_decoded_tokens_total") > before)

    yield emitting
    # Metrics are pushed on a timer. Until they show a token, they may be from before the request.
    emitting()
    # Well inside the 30 s after which the decoder would give the stream up by itself.
    wait_for(lambda: idle(server), seconds=5)
    assert server.metric("weir_decoded_tokens_total") - before < BUDGET / 2


@contextmanager
def posting(url, path, body):
    """To leave the block disconnects."""
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        yield


def over_grpc(server, options, stream):
    return calling(server, text_input="Hi", sampling_parameters=options, stream=stream)


def direct_to_the_decoder(server, options, stream):
    return calling(server, "decoder", text_input="Hi", sampling_parameters=options, stream=stream)


def through_the_shim(server, options, stream):
    body = {"model": server.model, "prompt": "Hi", "stream": stream, **options}
    return posting(server.url, "/v1/completions", body)


def over_generate_stream(server, options, stream):
    # Triton watches an HTTP connection only from its first response on, which `announce` sends at once.
    body = {"text_input": "Hi", "stream": stream, "parameters": {**options, "announce": True}}
    return posting(server.http, "/v2/models/chat/generate_stream", body)


CLIENTS = [over_grpc, direct_to_the_decoder, through_the_shim, over_generate_stream]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_that_leaves_frees_its_sequence(narrow_server, client, stream):
    with freed_early(narrow_server) as emitting, client(narrow_server, ENDLESS, stream):
        emitting()
        assert narrow_server.metric("weir_kv_blocks_used") > 0


def test_curl_that_leaves_a_stream_needs_no_announce(narrow_server):
    body = {"text_input": "Hi", "stream": True, "parameters": ENDLESS}
    path = "/v2/models/chat/generate_stream"
    with freed_early(narrow_server) as emitting, posting(narrow_server.http, path, body):
        emitting()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_that_leaves_while_it_waits_leaves_the_queue(narrow_server, client):
    def waiting():
        return narrow_server.metric("weir_waiting_sequences")

    wait_for(lambda: idle(narrow_server))
    with over_grpc(narrow_server, {**ENDLESS, "n": 20}, True):
        wait_for(lambda: waiting() > 0)
        with client(narrow_server, {**ENDLESS, "n": 50}, True):
            wait_for(lambda: waiting() > 50)
        wait_for(lambda: waiting() < 20, seconds=3)
        assert narrow_server.metric("weir_running_sequences") == 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_stop_string_frees_the_sequence(narrow_server, stream):
    options = {"replay": {"text": "one two END" + " more" * BUDGET}, "stop": "END"}
    with freed_early(narrow_server):
        responses = infer(narrow_server, text_input="Hi", sampling_parameters=options, stream=stream)
    assert "".join(response["text_output"][0] for response in responses) == "one two "


def test_a_postprocess_error_frees_the_sequence(narrow_server):
    """The test carries the frames from one model to the other, and loses one on the way."""
    # The call stays open until the sequence is freed, so no cancel does the work.
    with ExitStack() as stack, freed_early(narrow_server) as emitting:
        # With `frame` alone the decoder waits for acknowledgements, so a slow test does not use the budget.
        asked = {"text_input": "Hi", "sampling_parameters": ENDLESS, "outputs": ["frame"]}
        [first] = next(iter(stack.enter_context(calling(narrow_server, "decoder", **asked))))["frame"]
        emitting()
        assert infer(narrow_server, "postprocess", frame=first) == []
        third = msgspec.structs.replace(msgspec.json.decode(first, type=Frame), number=2, header=None)
        with pytest.raises(InferenceServerException, match="a frame before number 2 was lost"):
            infer(narrow_server, "postprocess", frame=msgspec.json.encode(third))


def test_a_repeated_request_id_does_not_mix_streams(server):
    def start(text):
        options = {"replay": {"text": text}}
        return calling(server, text_input="Hi", sampling_parameters=options, request_id="same")

    with start(" kept" * 400) as kept:
        with start(" left" * 400):
            pass
        assert [response["text_output"] for response in kept] == [[" kept" * 400]]
