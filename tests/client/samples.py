"""Model outputs to replay, and readers of what comes back."""

import json

from pydantic import BaseModel, TypeAdapter

from harness.servers import wait_for

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"river": {"type": "string"}}, "required": ["river"]}
GAUGE = {"name": "gauge", "description": "Read a river's level.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": GAUGE}]

THOUGHT = "Both rivers need a reading."
# Random weights and no end: a request that runs until it is cancelled.
ENDLESS = {"ignore_eos": True, "max_tokens": 8000}


class Level(BaseModel):
    metres: float


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


TWO_CALLS = f"<think>{THOUGHT}</think>Checking.{call('gauge', river='Saône')}{call('gauge', river='Wye')}"


def replay(text, end="eos", **fields):
    return {"replay": {"text": text, "end": end, "dialect": "hermes", "starts_in_thinking": False}, **fields}


def events(response):
    """The payloads of an event stream. A named event must be named after its type."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    found = []
    for block in response.text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n") if line and line[0] != ":")
        if fields.get("data", "[DONE]") != "[DONE]":
            found.append(json.loads(fields["data"]))
            assert fields.get("event") == found[-1].get("type")
    return found


def strictly(kind, payloads):
    """The SDKs build their types without checking them, so check here."""
    adapter = TypeAdapter(kind)
    return [adapter.validate_json(json.dumps(payload), strict=True) for payload in payloads]


def runs(names):
    """`names` without repeats in a row."""
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def assert_cancelled(server, tokens_before, most=7000):
    wait_for(lambda: server.metric("weir_running_sequences") == 0)
    assert server.metric("weir_decoded_tokens_total") - tokens_before < most
