"""What a client cannot take out of its history never blocks its conversation."""

import json

import httpx
import pytest

from weir.shim import chat, messages, responses
from weir.shim.api import ApiRequest
from weir.shim.body import read_body

ASK = {"role": "user", "content": "Is the lock open?"}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
NOTE = "[image left out: the model reads only text]"


def send(server, path, body):
    response = httpx.post(
        server.url + path, content=json.dumps({"replay": {"text": "Yes."}} | body), timeout=60
    )
    assert response.status_code == 200, response.text
    return response.json()


def left_out(reply):
    found = reply.get("choices", [reply])[0]["interventions"]
    return [each["detail"] for each in found if each["name"] == "input_left_out"]


def with_result(path, result):
    if path == "/v1/responses":
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        return {"input": [ASK, call, {"type": "function_call_output", "call_id": "c", "output": result}]}
    if path == "/v1/messages":
        call = {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "look", "input": []}],
        }
        answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]}
        return {"messages": [ASK, call, answer]}
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": []}}]}
    return {"messages": [ASK, call, {"role": "tool", "tool_call_id": "c", "content": result}]}


def prompt_of(server, path, body):
    api = {"/v1/responses": responses, "/v1/messages": messages}.get(path, chat).API
    job = api.translate(ApiRequest(read_body(json.dumps(body).encode(), 10**6), "", "", {}, []))
    return send(server, "/tokenize", {"messages": job.prompts[0]})["prompt"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize(
    ("result", "shown", "named"),
    [
        ("Open \ud83d, 😀 \\ud83d \ude00", "Open \ufffd, 😀 \\ud83d \ufffd", ["surrogate"]),
        ({"open": True, "id": 2**63}, '{"open": true, "id": 9223372036854775808}', []),
        ([{"type": "file", "name": "a"}, 2], '[{"type": "file", "name": "a"}, 2]', []),
        (7, "7", []),
        ([{"type": "text", "text": "Camera:"}, PICTURE], f"Camera:\n{NOTE}", ["image"]),
        ([{"type": "input_image", "image_url": "data:broken"}], NOTE, ["image"]),
        (
            [{"type": "document", "source": {"type": "base64"}}],
            "[document left out: the model cannot read it]",
            ["document"],
        ),
    ],
)
def test_a_tool_may_return_anything(server, path, result, shown, named):
    body = with_result(path, result)
    assert left_out(send(server, path, body)) == named
    assert f"<tool_response>\n{shown}\n</tool_response>" in prompt_of(server, path, body)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/responses", {"input": [{"type": "web_search_call", "id": "w"}, ASK]}, ["item web_search_call"]),
        (
            "/v1/responses",
            {
                "input": [ASK],
                "tools": [{"type": "code_interpreter"}, {"type": "function", "name": "f", "parameters": []}],
            },
            ["tool code_interpreter"],
        ),
        (
            "/v1/messages",
            {"messages": [ASK, {"role": "assistant", "content": [{"type": "mcp_tool_use"}, PICTURE]}, ASK]},
            ["block mcp_tool_use", "block image"],
        ),
        (
            "/v1/messages",
            {
                "messages": [ASK],
                "tools": [{"type": "bash_20250124", "name": "bash"}, {"name": "f", "input_schema": []}],
            },
            ["tool bash_20250124"],
        ),
        (
            "/v1/chat/completions",
            {"messages": [ASK], "tools": [{"type": "web_search"}], "logit_bias": []},
            ["tool web_search"],
        ),
        (
            "/v1/chat/completions",
            {
                "messages": [
                    ASK,
                    {"role": "assistant", "audio": {"id": "a"}, "content": [{"type": "citation"}]},
                    ASK,
                ]
            },
            ["audio", "part citation"],
        ),
        (
            "/v1/chat/completions",
            {
                "messages": [
                    ASK,
                    {
                        "role": "assistant",
                        "tool_calls": [
                            {"type": "custom", "custom": {"name": "f", "input": "x"}},
                            {"type": "retrieval"},
                        ],
                    },
                    ASK,
                ]
            },
            ["call retrieval"],
        ),
    ],
)
def test_another_providers_items_and_tools_are_left_out_and_named(server, path, body, named):
    assert left_out(send(server, path, body)) == named


def test_a_summary_that_replaced_the_history_is_kept(server):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "We spoke of locks."}]}
    assert "We spoke of locks." in prompt_of(server, "/v1/messages", {"messages": [ASK, summary, ASK]})


def test_minus_one_is_no_limit_and_no_seed_and_any_is_required(server):
    def written(**fields):
        return send(server, "/v1/chat/completions", {"messages": [ASK], "replay": None, **fields})["choices"][
            0
        ]

    assert written(max_tokens=-1, replay={"text": "Yes, it is."})["message"]["content"] == "Yes, it is."
    assert len({written(seed=-1, max_tokens=9)["message"]["content"] for _ in range(3)}) > 1
    schema = {"properties": {"gate": {"const": 2}}, "required": ["gate"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "open", "parameters": schema}}]
    choice = written(tools=tools, tool_choice="any", parallel_tool_calls=False, reasoning_effort="none")
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"gate": 2}
