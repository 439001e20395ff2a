import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.client.samples import (
    HELLO,
    SCHEMA,
    THOUGHT,
    TWO_CALLS,
    Level,
    call,
    events,
    replay,
    runs,
    strictly,
)
from weir.shim.messages.request import read_request
from weir_protocol.settings.limits import LimitSettings

TOOLS = [{"name": "gauge", "input_schema": SCHEMA}]
ASK = {"model": "tiny", "max_tokens": 500, "messages": HELLO}


@pytest.fixture(params=["blocking", "streamed"])
def ask(request, http, claude):
    def blocking(**body):
        return strictly(Message, [http.post("/v1/messages", json=ASK | body).json()])[0]

    def streamed(**body):
        with claude.messages.stream(**ASK, extra_body=body) as stream:
            return stream.get_final_message()

    return {"blocking": blocking, "streamed": streamed}[request.param]


def test_a_message_has_signed_thinking_text_and_tool_uses(ask):
    message = ask(**replay(TWO_CALLS, tools=TOOLS, thinking={"type": "adaptive"}))
    thinking, text, *uses = message.content
    assert (thinking.thinking, bool(thinking.signature), text.text) == (THOUGHT, True, "Checking.")
    assert [(use.name, use.input) for use in uses] == [
        ("gauge", {"river": "Saône"}),
        ("gauge", {"river": "Wye"}),
    ]
    assert message.stop_reason == "tool_use"


def test_the_events_come_in_the_order_of_the_reference(http):
    body = replay(f"<think>{THOUGHT}</think>Checking.{call('gauge', river='Wye')}", tools=TOOLS, stream=True)
    payloads = events(http.post("/v1/messages", json=ASK | body))
    assert payloads[1] == {"type": "ping"}
    found = strictly(RawMessageStreamEvent, [payload for payload in payloads if payload["type"] != "ping"])
    assert runs([e.delta.type if e.type == "content_block_delta" else e.type for e in found]) == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        (replay("One. Two."), ("end_turn", None)),
        (replay("One. Two.", stop_sequences=["Two"]), ("stop_sequence", "Two")),
        (replay("One. Two.", max_tokens=1), ("max_tokens", None)),
        (
            replay('<tool_call>{"name": "gauge", "arguments": {"ri', "length", tools=TOOLS),
            ("max_tokens", None),
        ),
    ],
)
def test_a_message_says_why_it_ended(ask, body, ending):
    message = ask(**body)
    assert (message.stop_reason, message.stop_sequence) == ending


def test_a_guard_is_named_streamed_and_blocking(http):
    body = ASK | replay("One.<tool_response>Two.")
    whole = http.post("/v1/messages", json=body).json()
    ending = events(http.post("/v1/messages", json=body | {"stream": True}))[-2]["delta"]
    assert whole["guard"] == ending["guard"] == "tool_response"


def test_count_tokens_equals_the_input_and_the_cache_together(ask, claude):
    fields = {"system": "Mind the river. " * 20, "tools": TOOLS}
    counted = claude.messages.count_tokens(model="tiny", messages=HELLO, **fields).input_tokens
    usage = [ask(**replay("Yes.", **fields)).usage for _ in "12"][-1]
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == counted


def test_thinking_follows_the_request(ask):
    text = "<think>" + "".join(f"Step {n} is done. " for n in range(10)) + "</think>Yes."
    assert [
        block.type for block in ask(**replay("<think>Hm.</think>Yes.", thinking={"type": "disabled"})).content
    ] == ["text"]
    spent = ask(**replay(text, thinking={"type": "enabled", "budget_tokens": 20})).content[0].thinking
    assert ("Step 1 " in spent, "Step 9" in spent) == (True, False)


def test_a_format_holds_the_model_to_its_schema(claude):
    message = claude.messages.parse(**ASK | {"max_tokens": 8}, output_format=Level, extra_body={"seed": 1})
    assert isinstance(message.parsed_output, Level)


def test_the_sdks_tool_runner_finishes_although_threads_are_refused(claude):
    asked = []

    @anthropic.beta_tool
    def gauge(river: str) -> str:
        """Read a river's level."""
        asked.append(river)
        return "2.4 m"

    body = replay(call("gauge", river="Wye"))
    turns = list(claude.beta.messages.tool_runner(**ASK, tools=[gauge], max_iterations=2, extra_body=body))
    sizes = [turn.usage.input_tokens + turn.usage.cache_read_input_tokens for turn in turns]
    assert (asked[0], sizes[1] > sizes[0]) == ("Wye", True)
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude.messages.create(**ASK, extra_body={"thread": {"type": "create"}})
    assert raised.value.body["error"]["details"] == {"error_code": "thread_unsupported_request"}


def test_a_conversation_reaches_the_model_whole():
    note = {"type": "document", "title": "Log", "source": {"type": "text", "data": "Dry."}}
    failure = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": "No signal"}
    use = {"type": "tool_use", "id": "a", "name": "gauge", "input": {"river": "Wye"}}
    body = {
        "system": [
            {"type": "text", "text": text} for text in ("x-anthropic-billing-header: n=1;", "Be", "brief")
        ],
        "messages": [
            {"role": "user", "content": [note]},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, use],
            },
            {"role": "user", "content": [failure, {"type": "text", "text": "Guess.", "cache_control": None}]},
            {"role": "assistant", "content": "I guess"},
        ],
    }
    made = {"id": "a", "type": "function", "function": {"name": "gauge", "arguments": {"river": "Wye"}}}
    messages, options = read_request(body, {}, LimitSettings())
    assert messages == [
        {"role": "system", "content": "Be\n\nbrief"},
        {"role": "user", "content": "Log\nDry."},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: No signal"},
        {"role": "user", "content": "Guess."},
        {"role": "assistant", "content": "I guess"},
    ]
    assert options.continue_final_message


def test_a_prefilled_turn_is_left_open(claude, sdk):
    messages = [*HELLO, {"role": "assistant", "content": "Good"}]
    counted = claude.messages.count_tokens(model="tiny", messages=messages).input_tokens
    assert counted == len(sdk.tokenize(HELLO).tokens) + 1


@pytest.mark.parametrize(
    ("choice", "required", "parallel"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, False, False),
        ({"type": "any"}, True, True),
        ({"type": "tool", "name": "gauge"}, True, True),
    ],
)
def test_tool_choice_is_kept(choice, required, parallel):
    options = read_request({"messages": HELLO, "tools": TOOLS, "tool_choice": choice}, {}, LimitSettings())[1]
    assert (options.call_required, options.parallel_tool_calls) == (required, parallel)
