import re

import pytest
from anthropic.types import ModelInfo as AnthropicModel
from openai.types import Model

from harness.servers import wait_for
from tests.client.samples import HELLO, replay, strictly

ROUTES = {
    "chat/completions": {"messages": HELLO},
    "responses": {"input": HELLO},
    "messages": {"messages": HELLO},
}


def test_both_sdks_list_the_model_with_its_context(oai, claude, http):
    [card] = http.get("/v1/models").json()["data"]
    assert (
        strictly(Model, [card])[0].max_model_len
        == strictly(AnthropicModel, [card])[0].max_input_tokens
        == 8192
    )
    assert (
        [model.id for model in oai.models.list()] == [model.id for model in claude.models.list()] == ["tiny"]
    )


def test_a_server_with_a_star_answers_to_any_name(oai):
    assert oai.models.retrieve("some/other").id == "some/other"
    assert oai.chat.completions.create(model="some/other", messages=HELLO, max_tokens=1).model == "some/other"


@pytest.mark.parametrize(
    ("route", "key", "value"),
    [("/v1/chat/completions", "code", "model_not_found"), ("/v1/messages", "type", "not_found_error")],
)
def test_an_unknown_model_is_a_404(real_server, http, route, key, value):
    response = http.post(real_server.url + route, json={"model": "otter", "messages": HELLO})
    assert (response.status_code, response.json()["error"][key]) == (404, value)
    assert real_server.model in response.json()["error"]["message"]


def test_a_url_without_v1_gets_a_hint(http):
    response = http.post("/chat/completions", json={})
    assert (response.status_code, "under /v1" in response.json()["error"]["message"]) == (404, True)


def test_tokenize_shows_the_rendered_prompt(http):
    shown = http.post("/tokenize", json={"messages": HELLO}).json()
    assert shown["prompt"].endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    assert http.post("/tokenize", json={"prompt": shown["prompt"]}).json() == shown
    assert shown["count"] == len(shown["tokens"])


def test_a_request_id_runs_through_the_reply_and_the_log(server, oai):
    fields = {"extra_headers": {"X-Request-Id": "trace-17"}, "extra_body": replay("One.<tool_response>")}
    completion = oai.chat.completions.create(model="tiny", messages=HELLO, **fields)
    assert (completion.id, completion._request_id) == ("chatcmpl-trace-17", "trace-17")
    wait_for(lambda: "trace-17" in server.log)


@pytest.mark.parametrize(
    ("name", "fields", "outcome"),
    [
        ("blocking", {}, "200"),
        ("streamed", {"stream": True}, "200"),
        ("refused", {"tool_choice": "a secret"}, "400 invalid_request"),
    ],
)
def test_each_request_logs_one_line_without_its_text(server, http, name, fields, outcome):
    body = {"messages": [{"role": "user", "content": "a secret"}], "max_tokens": 1, **fields}
    http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": f"logged-{name}"})
    wait_for(lambda: f"logged-{name}" in server.log)
    [line] = [line for line in server.log.splitlines() if f"logged-{name}" in line]
    assert re.search(rf"'/v1/chat/completions': {outcome}( \(length\), .* 1 out,)? in ", line)
    assert "a secret" not in server.log


def test_a_request_without_an_id_gets_a_fresh_one(claude):
    replies = [claude.messages.create(model="tiny", messages=HELLO, max_tokens=1) for _ in "12"]
    assert len({reply.id for reply in replies}) == 2
    assert all(reply.id == f"msg_{reply._request_id}" for reply in replies)


def test_an_id_that_is_not_plain_text_is_refused(http):
    response = http.get("/health", headers={"X-Request-Id": b"caf\xe9"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "X-Request-Id")


@pytest.mark.parametrize("route", ROUTES)
def test_guards_can_be_turned_off_on_every_route(http, route):
    body = ROUTES[route] | replay("The gate is open again.\n" * 6)
    replies = [http.post(f"/v1/{route}", json=body | {"guards": guards}).text for guards in ("eager", False)]
    assert ['"guard":null' in reply for reply in replies] == [False, True]
