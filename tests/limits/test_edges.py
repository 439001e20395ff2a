"""At each limit a request is served, and one step past it the request is refused by name."""

import gzip
import json
import socket
import urllib.error
import urllib.request
from contextlib import ExitStack

import anthropic
import openai
import pytest

from harness.servers import wait_for
from tests.ensemble.calls import infer
from tests.limits.asking import (
    CHAT,
    COMPLETIONS,
    KEYS,
    LIMITS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    answering,
    body,
    refusal,
    said,
    tools,
    triton_refusal,
)


def of_bytes(size):
    return {"title": "x" * (size - len('{"title":""}'))}


def of_depth(levels):
    return {"items": of_depth(levels - 1)} if levels > 1 else {}


def formatted(schema):
    return {"format": {"type": "json_schema", "schema": schema}}


SCHEMA = "response_format.json_schema.schema"
# The setting, the field that is blamed, and the fields that have this much of it.
OF_CHAT = [
    ("max_messages", "messages", lambda n: {"messages": said("Hi") * n}),
    ("max_choices", "n", lambda n: {"n": n}),
    ("max_stop_strings", "stop", lambda n: {"stop": list("abcdef"[:n])}),
    ("max_stop_strings", "stop_token_ids", lambda n: {"stop_token_ids": list(range(n))}),
    ("max_stop_length", "stop", lambda n: {"stop": "é" * n}),
    ("max_logit_bias", "logit_bias", lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    ("max_tools", "tools", lambda n: {"tools": tools(CHAT, [{}] * n)}),
    ("max_schema_bytes", "tools[1].function.parameters", lambda n: {"tools": tools(CHAT, [{}, of_bytes(n)])}),
    ("max_schema_bytes", SCHEMA, lambda n: answering(of_bytes(n))),
    ("max_schema_depth", SCHEMA, lambda n: answering(of_depth(n))),
    ("max_json_values", "replay.text", lambda n: {"replay": {"text": "x" * n}}),
]
OF_OTHERS = [
    (COMPLETIONS, "max_prompts", "prompt", lambda n: {"prompt": ["Hi"] * n}),
    (COMPLETIONS, "max_prompts", "n", lambda n: {"prompt": ["Hi"] * 2, "n": -(-n // 2)}),
    (COMPLETIONS, "max_json_values", "n", lambda n: {"prompt": [9] * -(-n // 2), "n": 2, "echo": True}),
    (COMPLETIONS, "max_stop_length", "stop", lambda n: {"stop": "x" * n}),
    (RESPONSES, "max_messages", "input", lambda n: {"input": said("Hi") * n}),
    (RESPONSES, "max_tools", "tools", lambda n: {"tools": tools(RESPONSES, [{}] * n)}),
    (
        RESPONSES,
        "max_schema_depth",
        "tools[0].parameters",
        lambda n: {"tools": tools(RESPONSES, [of_depth(n)])},
    ),
    (RESPONSES, "max_schema_bytes", "text.format.schema", lambda n: {"text": formatted(of_bytes(n))}),
    (MESSAGES, "max_messages", "messages", lambda n: {"messages": said("Hi") * n}),
    (MESSAGES, "max_stop_strings", "stop_sequences", lambda n: {"stop_sequences": list("abcdef"[:n])}),
    (MESSAGES, "max_tools", "tools", lambda n: {"tools": tools(MESSAGES, [{}] * n)}),
    (
        MESSAGES,
        "max_schema_bytes",
        "tools[0].input_schema",
        lambda n: {"tools": tools(MESSAGES, [of_bytes(n)])},
    ),
    (
        MESSAGES,
        "max_schema_depth",
        "output_config.format.schema",
        lambda n: {"output_config": formatted(of_depth(n))},
    ),
]


@pytest.mark.parametrize(
    ("route", "setting", "field", "fields"), [(CHAT, *row) for row in OF_CHAT] + OF_OTHERS
)
def test_one_past_a_limit_is_a_400_that_names_the_field_as_it_was_sent(keyed, route, setting, field, fields):
    served = keyed.post(route, json=body(route) | fields(LIMITS[setting]))
    assert served.status_code == 200, served.text
    message = refusal(keyed.post(route, json=body(route, stream=True) | fields(LIMITS[setting] + 1)), 400)
    assert message.startswith(f"{field}: ")
    assert setting in message


@pytest.mark.parametrize(("setting", "field", "fields"), OF_CHAT)
def test_tritonclient_meets_the_same_limits(strict, setting, field, fields):
    def inputs(count):
        options = body(CHAT) | fields(count)
        return {"messages": options.pop("messages"), "sampling_parameters": options}

    assert infer(strict, **inputs(LIMITS[setting]))[0]["finish_reason"][0]
    error = triton_refusal(strict, **inputs(LIMITS[setting] + 1))
    assert (error.code, error.param) == ("invalid_request", field)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_one_byte_too_large_is_a_413(keyed, route, chunked):
    def post(size):
        text = json.dumps(body(route)).encode().ljust(size)
        return keyed.post(route, content=iter([text[:50], text[50:]]) if chunked else text)

    assert post(LIMITS["max_body_bytes"]).status_code == 200
    assert "max_body_bytes" in refusal(post(LIMITS["max_body_bytes"] + 1), 413)


def test_a_413_reaches_clients_that_are_still_sending(strict):
    text = "x" * (30 << 20)
    with (
        openai.OpenAI(base_url=f"{strict.url}/v1", api_key=KEYS[0]) as client,
        pytest.raises(openai.APIStatusError) as caught,
    ):
        client.chat.completions.create(**body(CHAT, text))
    assert (caught.value.status_code, caught.value.code) == (413, "too_large")
    with (
        anthropic.Anthropic(base_url=strict.url, api_key=KEYS[0]) as client,
        pytest.raises(anthropic.RequestTooLargeError),
    ):
        client.messages.create(**body(MESSAGES, text))
    # urllib asks for the connection to be closed, as nginx does, and reads nothing until all is sent.
    with pytest.raises(urllib.error.HTTPError, match="413") as caught:
        urllib.request.urlopen(
            urllib.request.Request(strict.url + CHAT, text.encode(), {"x-api-key": KEYS[0]})
        )
    caught.value.close()


def test_a_compressed_body_is_refused_unopened(keyed):
    packed = gzip.compress(json.dumps(body(CHAT)).encode())
    response = keyed.post(CHAT, content=packed, headers={"content-encoding": "gzip"})
    assert refusal(response, 400).startswith("Content-Encoding: ")


def test_headers_without_end_are_cut_off(strict):
    with socket.create_connection(("127.0.0.1", int(strict.url.rpartition(":")[2])), timeout=60) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nx-filler: " + b"x" * 66_000)
        assert link.recv(1000).startswith(b"HTTP/1.1 400")


def test_large_uploads_that_never_end_fill_only_their_own_room(strict, keyed):
    head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nx-api-key: {KEYS[0]}\r\ncontent-length: 100000\r\n\r\n"
    large = body(CHAT, user="x" * 90_000)

    def full_after(count):
        for _ in range(count):
            link = socket.create_connection(("127.0.0.1", int(strict.url.rpartition(":")[2])))
            stack.enter_context(link).sendall(head.encode() + b" " * 99_999)
        return keyed.post(CHAT, json=large).status_code == 429

    with ExitStack() as stack:
        assert not full_after(60)
        wait_for(lambda: full_after(1), seconds=60)
        assert keyed.post(CHAT, json=body(CHAT)).status_code == 200
    wait_for(lambda: keyed.post(CHAT, json=large).status_code == 200)


def test_json_values_count_only_outside_strings(keyed, strict):
    assert keyed.post(CHAT, json=body(CHAT, user='\\",[{:' * 5000, junk=[0] * 4900)).status_code == 200
    for junk in ([0] * 5001, [[]] * 1001):
        assert "max_json_values" in refusal(keyed.post(CHAT, json=body(CHAT, user="\\", junk=junk)), 413)
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [0] * 5001})}}
    response = keyed.post(CHAT, json=body(CHAT, messages=[{"role": "assistant", "tool_calls": [call]}]))
    assert refusal(response, 413).startswith("messages: ")


@pytest.mark.parametrize(
    ("inputs", "code", "field"),
    [
        ({"text_input": "x" * 100_001}, "too_large", None),
        ({"text_input": "x", "parameters": {"note": "x" * 100_001}}, "too_large", None),
        ({"input_ids": [9] * 5001}, "too_large", "input_ids"),
        ({"input_ids": [9] * 4096}, "context_length_exceeded", "prompt"),
        ({"messages": [[]] * 1001}, "too_large", "messages"),
        ({"text_input": "x", "parameters": {"tools": json.dumps([[]] * 1001)}}, "too_large", "tools"),
        ({"input_ids": []}, "invalid_request", "prompt"),
        ({"text_input": ""}, "invalid_request", "prompt"),
        ({"messages": ""}, "invalid_request", "messages"),
    ],
)
def test_tensors_too_large_or_empty_are_refused(strict, inputs, code, field):
    error = triton_refusal(strict, **inputs)
    assert (error.code, error.param) == (code, field)


def test_what_each_part_of_a_request_would_copy_counts_as_its_size(keyed):
    prompts = body(COMPLETIONS, ["Hi"] * 4, chat_template_kwargs={"note": "x" * 30_000})
    assert "max_body_bytes" in refusal(keyed.post(COMPLETIONS, json=prompts), 400)
    space = {
        "type": "namespace",
        "name": "a",
        "description": "x" * 60_000,
        "tools": tools(RESPONSES, [{}, {}]),
    }
    assert "max_body_bytes" in refusal(keyed.post(RESPONSES, json=body(RESPONSES, tools=[space])), 400)


def test_a_full_queue_is_a_429_for_the_key_that_filled_it_until_there_is_room(strict, keyed):
    def endless(n):
        return keyed.stream("POST", CHAT, json=body(CHAT, stream=True, max_tokens=None, ignore_eos=True, n=n))

    def fill(stack):
        # Each turn at the engine is a few seconds long, so a slow machine may need more than one.
        if strict.metric("weir_waiting_sequences") < 4:
            stack.enter_context(endless(3))
        return strict.metric("weir_waiting_sequences") >= 4

    with ExitStack() as stack:
        wait_for(lambda: fill(stack), every=0.3)
        for route in ROUTES:
            response = keyed.post(route, json=body(route, stream=True))
            assert "max_queue" in refusal(response, 429)
            assert int(response.headers["retry-after"]) >= 1
        other = {"x-api-key": KEYS[1]}
        assert keyed.post("/tokenize", json=body(CHAT), headers=other).status_code == 200
        with keyed.stream("POST", CHAT, json=body(CHAT, stream=True), headers=other) as response:
            assert response.status_code == 200
        assert keyed.get("/health").status_code == 200
    wait_for(lambda: keyed.post(CHAT, json=body(CHAT)).status_code == 200, every=0.2)
    wait_for(lambda: strict.metric("weir_open_streams") == 0)
