import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.client.samples import (
    CHAT_TOOLS,
    GAUGE,
    HELLO,
    THOUGHT,
    TWO_CALLS,
    Level,
    events,
    replay,
    strictly,
)
from weir import Delta
from weir.shim.api import ApiRequest
from weir.shim.chat import translate


@pytest.fixture(params=["blocking", "streamed"])
def chat(request, http, oai):
    """A completion, checked against the SDK's types or put together by its accumulator."""

    def blocking(**body):
        response = http.post("/v1/chat/completions", json={"model": "tiny", "messages": HELLO, **body})
        return strictly(ChatCompletion, [response.json()])[0]

    def streamed(**body):
        state = ChatCompletionStreamState()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in oai.chat.completions.create(model="tiny", messages=HELLO, extra_body=body, **options):
            state.handle_chunk(strictly(ChatCompletionChunk, [chunk.to_dict()])[0])
        return state.current_completion_snapshot

    return {"blocking": blocking, "streamed": streamed}[request.param]


def test_each_choice_has_its_reasoning_text_and_calls(chat):
    completion = chat(**replay(TWO_CALLS, tools=CHAT_TOOLS, n=2))
    assert [choice.index for choice in completion.choices] == [0, 1]
    for choice in completion.choices:
        message = choice.message
        assert (message.role, message.reasoning_content, message.content) == (
            "assistant",
            THOUGHT,
            "Checking.",
        )
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [
            {"river": "Saône"},
            {"river": "Wye"},
        ]
        assert choice.finish_reason == "tool_calls"
    assert len({call.id for choice in completion.choices for call in choice.message.tool_calls}) == 4


def test_usage_counts_the_prompt_once_and_every_choice(chat, sdk):
    one, three = (chat(**replay("<think>Hm.</think>Yes.", n=n)).usage for n in (1, 3))
    assert one.prompt_tokens == three.prompt_tokens == len(sdk.tokenize(HELLO).tokens)
    assert three.completion_tokens == 3 * one.completion_tokens
    assert three.total_tokens == three.prompt_tokens + three.completion_tokens
    assert 0 < one.completion_tokens_details.reasoning_tokens < one.completion_tokens


def test_a_repeated_prompt_reports_cached_tokens(oai):
    messages = [{"role": "user", "content": "How high is the water at the weir? " * 20}]
    usages = [oai.chat.completions.create(model="tiny", messages=messages, max_tokens=1).usage for _ in "12"]
    assert usages[1].prompt_tokens_details.cached_tokens > usages[0].prompt_tokens_details.cached_tokens + 100


def test_logprobs_carry_bytes_that_join_to_the_text(chat):
    [choice] = chat(**replay("Otter 🦦 here", "length", logprobs=True, top_logprobs=3)).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Otter 🦦 here"
    assert any(entry.token.startswith("bytes:\\x") for entry in entries)
    assert all(len(entry.top_logprobs) == 3 and entry.logprob < 0 for entry in entries)


def test_a_seed_gives_the_same_reply_streamed_and_blocking(http):
    body = {"messages": HELLO, "seed": 7, "max_completion_tokens": 12, "top_k": 40, "return_token_ids": True}
    [whole] = http.post("/v1/chat/completions", json=body).json()["choices"]
    chunks = [
        c["choices"][0] for c in events(http.post("/v1/chat/completions", json=body | {"stream": True}))
    ]
    assert "".join(chunk["delta"].get("content") or "" for chunk in chunks) == whole["message"]["content"]
    assert [token for chunk in chunks for token in chunk.get("token_ids", [])] == whole["token_ids"]
    assert len(whole["token_ids"]) == 12


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "ending"),
    [
        (replay("One. Two. Three.", stop="Two"), ("stop", "Two", None)),
        (replay("One.<tool_response>Two."), ("length", None, "tool_response")),
    ],
)
def test_the_choice_says_why_it_ended(http, body, ending, stream):
    response = http.post("/v1/chat/completions", json={"messages": HELLO, "stream": stream, **body})
    [choice] = (events(response)[-1] if stream else response.json())["choices"]
    assert (choice["finish_reason"], choice["stop_reason"], choice["guard"]) == ending
    assert response.text.endswith("data: [DONE]\n\n") == stream


def test_the_sdk_parses_structured_output_from_a_stream(oai):
    arguments = {"model": "tiny", "messages": HELLO, "response_format": Level}
    with oai.chat.completions.stream(**arguments, extra_body=replay('{"metres": 1.5}')) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == Level(metres=1.5)


def test_a_reply_sent_back_as_it_came_reaches_the_prompt(oai, http):
    first = oai.chat.completions.create(
        model="tiny", messages=HELLO, extra_body=replay(TWO_CALLS, tools=CHAT_TOOLS)
    )
    message = first.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "2.4 m"} for call in message.tool_calls]
    body = {
        "messages": [*HELLO, message.model_dump(), *results],
        "tools": CHAT_TOOLS,
        "audio": None,
        "odd": 1,
    }
    prompt = http.post("/tokenize", json=body).json()["prompt"]
    assert ("Wye" in prompt, prompt.count("2.4 m")) == (True, 2)


def test_allowed_tools_are_the_only_ones_that_the_model_sees(http):
    tools = [*CHAT_TOOLS, {"type": "function", "function": GAUGE | {"name": "open_sluice"}}]
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "open_sluice"}}]}
    body = {
        "messages": HELLO,
        "tools": tools,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
    }
    prompt = http.post("/tokenize", json=body).json()["prompt"]
    assert ("open_sluice" in prompt, "gauge" in prompt) == (True, False)


def test_the_sdk_accumulates_choices_when_a_later_one_speaks_first():
    encoder = translate(ApiRequest({"messages": HELLO, "n": 3}, "tiny", "id", {}, [])).encoder
    deltas = [Delta(index=index, content=f"choice {index}", finish_reason="stop") for index in (1, 2, 0)]
    state = ChatCompletionStreamState()
    for line in b"".join(map(encoder.feed, deltas)).splitlines()[::2]:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(line.removeprefix(b"data: ")))
    messages = [choice.message for choice in state.get_final_completion().choices]
    assert [(m.role, m.content) for m in messages] == [("assistant", f"choice {n}") for n in range(3)]
