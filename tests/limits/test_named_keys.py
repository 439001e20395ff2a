"""Keys from a file, with their names and limits, on a real server."""

import json
import secrets
import socket
from contextlib import ExitStack

import anthropic
import httpx
import openai
import pytest

from harness.dumps import read_records
from harness.servers import wait_for
from tests.client.shim.threaded import shim_on_a_thread
from tests.ensemble.calls import infer
from tests.limits.asking import CHAT, COMPLETIONS, KEYS, MESSAGES, RESPONSES, ROUTES, body, refusal, said
from weir import Client
from weir.shim.app import create_app
from weir.shim.keys import KeyRing
from weir_protocol.keys import Key

ENDLESS = {"stream": True, "max_tokens": None, "ignore_eos": True}


@pytest.fixture
def team(strict):
    """Makes a new key the only one in the file, and returns a client that has it."""

    def new(**limits):
        name, secret = f"team {secrets.token_hex(4)}", f"sk-{secrets.token_hex(8)}"
        strict.keys_file.write_text(json.dumps([{"name": name, "key": secret, **limits}]))
        client = httpx.Client(base_url=strict.url, headers={"x-api-key": secret}, timeout=120)
        client.name, client.secret = name, secret
        return stack.enter_context(client)

    with ExitStack() as stack:
        yield new
    wait_for(lambda: strict.metric("weir_open_streams") == 0)


def used(server, client, kind):
    return server.metric(f'weir_key_{kind}_tokens_total{{key="{client.name}"}}')


def test_a_new_key_works_and_a_removed_one_is_refused_at_once(team, keyed):
    first = team()
    assert first.post(CHAT, json=body(CHAT)).status_code == 200
    second = team()
    assert [each.post(CHAT, json=body(CHAT)).status_code for each in (first, second, keyed)] == [
        401,
        200,
        200,
    ]


def test_the_log_and_the_metrics_have_the_name_and_count_as_usage_does(strict, team):
    client = team()
    fields = {"prompt": ["Hello", "Hello there"], "n": 2, "max_tokens": 5, "ignore_eos": True}
    usage = client.post(COMPLETIONS, json=fields).json()["usage"]
    assert (used(strict, client, "prompt"), used(strict, client, "decoded")) == (usage["prompt_tokens"], 20)
    assert strict.metric(f'weir_key_requests_total{{key="{client.name}",outcome="finished"}}') == 2
    wait_for(lambda: f"s, key '{client.name}'\n" in strict.log)
    assert client.secret not in strict.log + client.get("/metrics").text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_past_its_requests_a_key_gets_429_from_both_sdks_and_on_every_route(strict, team, keyed):
    client = team(max_requests=1)
    oai = openai.OpenAI(base_url=f"{strict.url}/v1", api_key=client.secret, max_retries=0)
    claude = anthropic.Anthropic(base_url=strict.url, api_key=client.secret, max_retries=0)
    creates = {
        CHAT: oai.chat.completions.create,
        COMPLETIONS: oai.completions.create,
        RESPONSES: lambda max_tokens, **fields: oai.responses.create(**fields),
        MESSAGES: claude.messages.create,
    }
    with oai, claude, client.stream("POST", CHAT, json=body(CHAT, **ENDLESS)):
        for route, stream in [(route, stream) for route in ROUTES for stream in (False, True)]:
            with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as caught:
                creates[route](**body(route, stream=stream))
            assert f"{client.name!r} is at its limit of 1 requests" in refusal(caught.value.response, 429)
            assert caught.value.response.headers["retry-after"] == "1"
            assert route == MESSAGES or caught.value.code == "rate_limit_exceeded"
        assert keyed.post(CHAT, json=body(CHAT)).status_code == 200


def test_one_request_at_a_time_is_never_refused_however_it_ends_or_how_many_choices_it_has(team):
    client = team(max_requests=1)
    stopped = body(CHAT, max_tokens=None, stop="b", replay={"text": "a b c " * 500})
    for fields in [stopped, body(CHAT, n=3), body(CHAT, stream=True)] * 10:
        assert client.post(CHAT, json=fields).status_code == 200
    assert client.post(COMPLETIONS, json=body(COMPLETIONS, ["a", "b"], n=2)).status_code == 200


def test_a_cancelled_stream_pays_for_its_tokens_and_retry_after_tells_of_them(strict, team):
    client = team(tokens_per_minute=1)
    with client.stream("POST", CHAT, json=body(CHAT, n=2, return_token_ids=True, **ENDLESS)) as response:
        read, chunks = 0, (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data"))
        while read < 200:
            read += len(next(chunks)["choices"][0].get("token_ids", ()))
    wait_for(lambda: strict.metric("weir_open_streams") == 0)
    response = client.post(MESSAGES, json=body(MESSAGES, stream=True))
    assert "tokens_per_minute" in refusal(response, 429)
    assert used(strict, client, "decoded") >= read
    owed = used(strict, client, "prompt") + used(strict, client, "decoded")
    assert int(response.headers["retry-after"]) == pytest.approx(60 * owed, abs=60)


def test_an_sdk_that_waits_as_it_is_told_gets_through_at_its_first_retry(strict, team):
    fields = body(CHAT, "Hello there. " * 300)
    client = team(tokens_per_minute=team().post("/tokenize", json=fields).json()["count"] * 60 // 62)
    with openai.OpenAI(base_url=f"{strict.url}/v1", api_key=client.secret, max_retries=1) as oai:
        assert [oai.chat.completions.create(**fields).usage.completion_tokens for _ in range(2)] == [1, 1]


def test_large_uploads_of_one_key_leave_another_its_room(strict, keyed):
    large = body(CHAT, user="x" * 90_000)

    def full():
        stack.enter_context(link := socket.create_connection(("127.0.0.1", httpx.URL(strict.url).port)))
        head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nx-api-key: {KEYS[0]}\r\ncontent-length: 90000\r\n\r\n"
        link.sendall(head.encode() + b" " * 89_999)
        return keyed.post("/tokenize", json=large).status_code == 429

    with ExitStack() as stack:
        wait_for(full, seconds=120, every=0)
        assert keyed.post(CHAT, json=large, headers={"x-api-key": KEYS[1]}).status_code == 200


def test_the_dump_has_the_name_and_the_priority_and_no_field_sets_the_name(narrow_server):
    def dumped(request_id):
        [request] = [
            r.request for r in read_records(narrow_server.dump_file) if r.request.request_id == request_id
        ]
        return request

    forged = {"key": {"name": "boss", "weight": 9}, "name": "boss", "weight": 9, "group": "g"}
    ways = [({}, -7), ({"x-vllm-priority": "3"}, 3), ({"x-vllm-priority": "high"}, -7)]
    app = create_app(narrow_server.grpc, KeyRing([KEYS[0]]))
    with shim_on_a_thread(app) as url, httpx.Client(base_url=url, timeout=120) as client:
        for route, (headers, priority) in [(route, way) for route in ROUTES for way in ways]:
            headers = headers | {"x-api-key": KEYS[0]}
            response = client.post(route, json=body(route, model="", priority=-7, **forged), headers=headers)
            request = dumped(response.headers["x-request-id"])
            assert (request.key, request.group, request.options.priority) == (Key("key-1"), "", priority)
        for bad in ("soon", 2**63):
            assert "priority" in refusal(
                client.post(CHAT, json=body(CHAT, model="", priority=bad), headers=headers), 400
            )
    assert KEYS[0] not in narrow_server.dump_file.read_text()

    options = {"max_tokens": 1, "priority": -2, **forged}
    with Client(narrow_server.grpc) as sdk:
        sdk.complete(said("Hi"), options, request_id="by-sdk")
    infer(narrow_server, text_input="Hi", sampling_parameters=options, request_id="by-tritonclient")
    for request in map(dumped, ("by-sdk", "by-tritonclient")):
        assert (request.key, request.options.priority) == (Key(), -2)
