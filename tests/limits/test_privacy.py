"""One client learns nothing of another and cannot touch its stream, and the log learns nothing of either."""

import json
import uuid
from contextlib import suppress

import msgspec
import pytest
from tritonclient.utils import InferenceServerException

from harness.servers import wait_for
from tests.ensemble.calls import calling, infer
from tests.limits.asking import (
    CHAT,
    KEYS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    answering,
    body,
    said,
    tools,
    triton_refusal,
)
from weir.shim.api import Refusal
from weir.shim.origins import Origins
from weir_formats.parser_config import ParserConfig
from weir_protocol.carriers import Submission, Update
from weir_protocol.frames import Frame, StreamHeader, TokenChunk
from weir_protocol.request import Request
from weir_protocol.settings import read_settings
from weir_protocol.settings.stages import StageSettings

CANARY = "zqcanary"


def new_text():
    return f"{uuid.uuid4()} " + "The river rose all night. " * 20


def cached_tokens(client, route, text, salt, key=""):
    reply = client.post(route, json=body(route, text, cache_salt=salt), headers={"x-api-key": key})
    usage = reply.json()["usage"]
    details = usage.get("input_tokens_details" if route == RESPONSES else "prompt_tokens_details")
    return usage["cache_read_input_tokens"] if route == MESSAGES else details["cached_tokens"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_prefix_is_cached_only_for_the_same_key_whatever_the_salt(keyed, route):
    text, (ours, theirs) = "The river rose all night. " * 4, KEYS[:2]
    asked = [(ours, route), (theirs, route), (theirs, ours + route), (ours, f"{route} "), (ours, route)]
    hits = [cached_tokens(keyed, route, text, salt, key) > 0 for key, salt in asked]
    assert hits == [False, False, False, False, True]


@pytest.mark.parametrize("route", ROUTES)
def test_a_prefix_is_cached_only_for_the_same_salt(http, route):
    text = new_text()

    def cached(salt):
        return cached_tokens(http, route, text, salt)

    assert [cached(f"{route} a"), cached(f"{route} b")] == [0, 0]
    # With no salt, only the template's own start can have been seen.
    assert cached(None) < 50 < 100 < cached(f"{route} a")


def test_a_salt_works_as_a_triton_parameter(server):
    text = new_text()
    replies = [
        infer(server, text_input=text, parameters={"max_tokens": 1, "cache_salt": salt}) for salt in "aba"
    ]
    assert [json.loads(reply[0]["usage"][0])["cached_tokens"] > 0 for reply in replies] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://example.org", "content-type": "text/plain"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"host": "example.org:9000"}, 403),
        ({"host": "localhost.example.org"}, 403),
        ({"host": "127.0.0.1.example.org"}, 403),
        ({"host": "[::1"}, 403),
        ({"host": "LocalHost:1"}, 200),
        ({"host": "weir.localhost"}, 200),
        ({"host": "[::1]:9000"}, 200),
    ],
)
def test_a_page_cannot_call_a_server_on_this_machine(http, headers, status):
    for route in ROUTES:
        assert http.post(route, json=body(route), headers=headers).status_code == status
    assert http.get("/metrics", headers=headers).status_code == status


def test_any_host_may_be_named_with_a_key_or_by_a_health_check(http, keyed):
    assert keyed.post(CHAT, json=body(CHAT), headers={"host": "example.org"}).status_code == 200
    assert http.get("/health", headers={"host": "example.org"}).status_code == 200


def test_an_allowed_origin_is_also_a_host_that_a_proxy_may_name():
    origins = Origins(
        read_settings({"allowed_origins": "https://a.example, http://[fd00::1]"}).server.origins
    )
    origins.check_host("a.example:443")
    origins.check_host("[fd00::1]")
    with pytest.raises(Refusal, match="--allowed-origins"):
        origins.check_host("b.example")


def test_a_triton_client_cannot_keep_its_request_out_of_the_log(server):
    parameters = {"max_tokens": 1, "logged_by_caller": True}
    infer(server, text_input="Hi", parameters=parameters, request_id="by-parameter")
    inputs = {"text_input": b"Hi", "sampling_parameters": b'{"max_tokens": 1}'}
    update = Update("c" * 32, submissions=[Submission(0, "by-carrier", inputs)], log_token="guess")
    infer(server, sampling_parameters=msgspec.msgpack.encode(update), parameters={"carrier": True})
    for name in ("by-parameter", "by-carrier"):
        wait_for(lambda name=name: f"request '{name}': finished" in server.log)


def frame(stream, number=0, chunks=(), **fields):
    header = StreamHeader(Request(messages=[], stream=True), ParserConfig(), StageSettings(), 1)
    return msgspec.json.encode(Frame(stream, number, list(chunks), None if number else header, **fields))


def made_up_calls(name):
    """What a client that knows another's request id could try on the two inner models."""
    halts = [
        [[[name, None], [name, 0], [name, -7], ["", None]], {name: 10**30}],
        [[["a"]]],
        {},
        "[" * 9999,
        b"\xff",
    ]
    frames = [
        frame(name, failed=True),
        frame(name, 3, [TokenChunk(0, [1], [b"x"])]),
        frame("x" * 9_000_000, 3),
        frame(
            "odd",
            0,
            [
                TokenChunk(-1, [], [b"\xff"]),
                TokenChunk(10**30, [], []),
                TokenChunk(0, [1, 2], [b"<tool_call>"]),
            ],
        ),
        frame("odd", 1, failed=True),
        frame("huge", 0, [TokenChunk(0, [1], [b"<" * 3_000_000])]),
        frame("many").replace(b'"stream":true', b'"options":{"n":1000000000}'),
        b"[]",
        b"",
    ]
    return [
        *(("decoder", {"control": halt}) for halt in halts),
        ("decoder", {"query": name}),
        ("decoder", {"query": "tokenize"}),
        *(("postprocess", {"frame": each}) for each in frames),
    ]


def test_a_stream_is_unchanged_by_others_with_its_id_and_by_made_up_inner_calls(server):
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": 3000, "replay": {"text": "river " * 4000}}
    asked = {"text_input": "Hi", "stream": True, "request_id": "same", "sampling_parameters": options}
    with calling(server, **asked) as victim:
        replies = iter(victim)
        text = next(replies)["text_output"][0]
        with calling(server, **asked | {"sampling_parameters": {"ignore_eos": True}}) as twin:
            next(iter(twin))
        for model, inputs in made_up_calls("same"):
            try:
                seen = infer(server, model, request_id="same", **inputs)
            except InferenceServerException as error:
                seen = error
            assert "river" not in str(seen)
        rest = list(replies)
    assert text + "".join(reply["text_output"][0] for reply in rest) == " ".join(["river"] * 3000)
    assert rest[-1]["finish_reason"] == ["length"]
    # A halt still gets through.
    before = server.metric("weir_decoded_tokens_total")
    infer(server, text_input="Hi", sampling_parameters={"replay": {"text": "a b " * 4000}, "stop": "b"})
    wait_for(lambda: server.metric("weir_running_sequences") == 0)
    assert server.metric("weir_decoded_tokens_total") - before < 7000
    assert (
        triton_refusal(
            server, "postprocess", frame=frame("big", 0, [TokenChunk(0, [], [b"x" * 3_000_000])])
        ).code
        == "too_large"
    )


def test_each_stream_has_a_long_name_of_its_own(server):
    calls = [
        infer(server, "decoder", text_input="Hi", request_id="same", parameters={"max_tokens": 1})
        for _ in "ab"
    ]
    first, second = (json.loads(call[0]["frame"][0])[0] for call in calls)
    assert len(first) == 32
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 16


def test_the_log_quotes_no_request_however_it_ends(strict, keyed):
    faults = [
        {},
        {"model": CANARY},
        {"temperature": CANARY},
        {"stop": CANARY * 9, "stop_sequences": [CANARY * 9]},
        {"messages": [{"role": CANARY}], "input": [{"type": CANARY}], "prompt": [CANARY, {}]},
        {"messages": said([{"type": CANARY}])},
        {"tool_choice": {"type": "function", "function": {"name": CANARY}}},
        {"chat_template_kwargs": {"enable_thinking": CANARY}},
        {"tools": tools(CHAT, [{"$ref": f"#/{CANARY}"}], strict=True)},
        {"replay": {"text": f"{CANARY} goes round and round again.\n" * 100}, "max_tokens": 900},
        {"replay": {"text": f'<tool_call>{{"name": "{CANARY}", {CANARY}'}, "max_tokens": 90},
        {"user": CANARY * 20_000},
        answering({"type": "string", "pattern": f"({CANARY}"}),
        answering({"type": CANARY}),
        answering({CANARY: 1, "type": "strng"}),
    ]
    statuses = set()
    for route in ROUTES:
        for fields in faults:
            statuses.add(
                keyed.post(f"{route}?q={CANARY}", json=body(route, CANARY, stream=True) | fields).status_code
            )
        keyed.post(route, json=body(route, f"{CANARY} " * 5000))
        keyed.post(route, content=f'{{"{CANARY}": NaN, {CANARY}')
        keyed.post(route, json=body(route, CANARY), headers={"x-api-key": CANARY})
        with keyed.stream(
            "POST", route, json=body(route, CANARY, stream=True, ignore_eos=True, max_tokens=999)
        ):
            pass
    assert statuses >= {200, 400, 404, 413}
    inner = [
        ("chat", {"messages": said(CANARY), "sampling_parameters": {"max_tokens": 1} | each})
        for each in faults
    ]
    inner += [("chat", {name: CANARY}) for name in ("messages", "sampling_parameters")]
    inner += [("chat", {"text_input": CANARY.encode() + b"\xff"}), *made_up_calls(CANARY)]
    for model, inputs in inner:
        with suppress(InferenceServerException):
            infer(strict, model, **inputs)
    for text in (f'{{"messages": {CANARY}', json.dumps({"messages": [CANARY], "stream": CANARY})):
        assert keyed.post(f"{strict.http}/v2/models/chat/generate", content=text).is_error
    keyed.post(CHAT, json=body(CHAT), headers={"x-request-id": "the-last"})
    wait_for(lambda: "'the-last'" in strict.log)
    assert [line for line in strict.log.splitlines() if CANARY in line or KEYS[0] in line] == []
