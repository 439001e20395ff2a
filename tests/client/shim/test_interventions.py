"""What Weir did to a reply reaches every API, the SDK, the log and a counter."""

import json

import pytest

from harness.servers import wait_for
from tests.client.shim.test_discovery import ROUTES
from tests.ensemble.calls import infer

HELLO = [{"role": "user", "content": "Hi"}]
STRAY = {"replay": {"text": "Left,</think> then right."}}
METRIC = 'weir_interventions_total{intervention="text_hidden"}'


def found(value):
    """Each list of interventions in a JSON value."""
    if isinstance(value, dict):
        own = [value["interventions"]] if value.get("interventions") else []
        return own + found(list(value.values()))
    return [each for item in value for each in found(item)] if isinstance(value, list) else []


@pytest.mark.parametrize("route", ROUTES)
def test_each_api_lists_them_streamed_and_blocking(http, sdk, route):
    [delta] = sdk.complete(HELLO, STRAY)
    [hidden] = delta.interventions
    expected = [[{"name": "text_hidden", "token": hidden.token, "detail": "markup"}]]
    assert 0 < hidden.token < delta.usage.completion_tokens
    assert found(http.post(f"/v1/{route}", json=ROUTES[route] | STRAY).json()) == expected
    lines = http.post(f"/v1/{route}", json=ROUTES[route] | STRAY | {"stream": True}).text.splitlines()
    assert found([json.loads(line[6:]) for line in lines if line.startswith("data: {")]) == expected


def test_an_untouched_reply_has_an_empty_list(oai):
    reply = oai.chat.completions.create(model="tiny", messages=HELLO, extra_body={"replay": {"text": "Hi."}})
    assert reply.choices[0].interventions == []


def test_they_are_counted_and_logged_once_through_the_shim_and_through_triton(http, server):
    before = server.metric(METRIC)
    http.post("/v1/chat/completions", json={"messages": HELLO} | STRAY, headers={"x-request-id": "by-shim"})
    [response] = infer(
        server,
        messages=HELLO,
        sampling_parameters=STRAY,
        request_id="by-triton",
        parameters={"logged_by_caller": True},
    )
    assert json.loads(response["interventions"][0])[0]["name"] == "text_hidden"
    assert server.metric(METRIC) == before + 2
    for name in ("by-shim", "by-triton"):
        wait_for(
            lambda name=name: (
                sum(name in line and "text_hidden at token" in line for line in server.log.splitlines()) == 1
            )
        )
