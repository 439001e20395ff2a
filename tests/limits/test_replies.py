"""A blocking reply has a limit, and a long one arrives whole, by every way."""

import json

import pytest

from harness.servers import wait_for
from tests.client.samples import events
from tests.ensemble.calls import infer
from tests.limits.asking import CHAT, COMPLETIONS, RESPONSES, body, refusal, triton_refusal

# With 20 alternatives, the strict server's limit holds 138 tokens.
LOGPROBS = {
    CHAT: {"logprobs": True, "top_logprobs": 20},
    COMPLETIONS: {"logprobs": 20},
    RESPONSES: {"top_logprobs": 20, "include": ["message.output_text.logprobs"]},
}


def digits(count):
    """A token each."""
    return "".join(map(str, range(count)))[:count]


def saying(route, text, **fields):
    return body(route, max_tokens=None, replay={"text": text}, **LOGPROBS[route], **fields)


def names_the_limit(message):
    return "200,000 bytes (max_reply_bytes)" in message and "stream it" in message


@pytest.mark.parametrize("route", LOGPROBS)
def test_a_reply_past_the_limit_ends_in_an_error_and_can_be_streamed(strict, keyed, route):
    assert keyed.post(route, json=saying(route, digits(130))).status_code == 200
    assert names_the_limit(refusal(keyed.post(route, json=saying(route, digits(3000))), 400))
    wait_for(lambda: not (strict.metric("weir_open_streams") or strict.metric("weir_open_replies")))
    streamed = keyed.post(route, json=saying(route, digits(200), stream=True))
    assert streamed.status_code == 200
    assert "max_reply_bytes" not in streamed.text


def test_tritonclient_meets_the_same_limit(strict):
    def asking(count):
        return {
            "text_input": "Hi",
            "sampling_parameters": {"logprobs": 20, "replay": {"text": digits(count)}},
        }

    assert infer(strict, **asking(130), parameters={"delta_only": True})[0]["delta"]
    # The other outputs have the logprobs a second time.
    assert infer(strict, **asking(65))[0]["text_output"] == [digits(65)]
    for count in (130, 3000):
        assert names_the_limit(triton_refusal(strict, **asking(count)).message)
    wait_for(lambda: not (strict.metric("weir_open_streams") or strict.metric("weir_open_replies")))
    assert infer(strict, **asking(200), stream=True)[-1]["finish_reason"] == ["stop"]


@pytest.mark.parametrize("sure", [{"min_tokens": 70}, {"ignore_eos": True}])
def test_a_reply_that_must_pass_the_limit_is_refused_before_any_token(strict, keyed, sure):
    wait_for(lambda: not strict.metric("weir_running_sequences"))
    before, options = (
        strict.metric("weir_prompt_tokens_total"),
        {"max_tokens": 70, "n": 2, "logprobs": 20} | sure,
    )
    assert names_the_limit(refusal(keyed.post(COMPLETIONS, json=body(COMPLETIONS) | options), 400))
    assert names_the_limit(triton_refusal(strict, text_input="Hi", sampling_parameters=options).message)
    assert keyed.post(COMPLETIONS, json=body(COMPLETIONS, [5])).status_code == 200
    assert strict.metric("weir_prompt_tokens_total") == before + 1


def test_a_long_body_has_the_logprobs_of_the_stream(http):
    request = saying(CHAT, digits(600), n=2)
    whole = http.post(CHAT, json=request)
    assert "content-length" not in whole.headers
    chunks = [each["choices"][0] for each in events(http.post(CHAT, json=request | {"stream": True}))]
    for choice in whole.json()["choices"]:
        own = [each["logprobs"] for each in chunks if each["index"] == choice["index"] and each["logprobs"]]
        assert len(choice["logprobs"]["content"]) == 601
        assert choice["logprobs"]["content"] == [entry for part in own for entry in part["content"]]


def test_each_closing_event_of_a_long_response_has_all_its_logprobs(http):
    streamed = events(http.post(RESPONSES, json=saying(RESPONSES, digits(600), stream=True)))
    by_type = {each["type"]: each for each in streamed}
    parts = [
        by_type["response.output_text.done"],
        by_type["response.content_part.done"]["part"],
        by_type["response.completed"]["response"]["output"][0]["content"][0],
        http.post(RESPONSES, json=saying(RESPONSES, digits(600))).json()["output"][0]["content"][0],
    ]
    assert ["".join(entry["token"] for entry in part["logprobs"])[:600] for part in parts] == [
        digits(600)
    ] * 4


def test_the_logprobs_of_a_prompt_that_needs_two_frames_arrive_whole(server, http):
    text = digits(4800)
    request = body(COMPLETIONS, text, echo=True, logprobs=20, max_tokens=0)
    scores = http.post(COMPLETIONS, json=request).json()["choices"][0]["logprobs"]
    assert (scores["tokens"], scores["text_offset"]) == (list(text), list(range(4800)))
    assert all(len(top) >= 20 for top in scores["top_logprobs"][1:])
    options = {"prompt_logprobs": 20, "logprobs": 0, "max_tokens": 2, "ignore_eos": True}
    [reply] = infer(server, text_input=text, sampling_parameters=options)
    ranked, [delta] = json.loads(reply["prompt_logprobs"][0]), json.loads(reply["delta"][0])
    assert [next(iter(entry.values()))["decoded_token"] for entry in ranked] == list(text)
    assert (len(delta["prompt_logprobs"]), len(json.loads(reply["logprobs"][0]))) == (4800, 2)
    assert reply["cumulative_logprob"] == [pytest.approx(sum(each["logprob"] for each in delta["logprobs"]))]
