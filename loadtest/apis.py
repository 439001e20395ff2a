"""Translates a soak case to each HTTP API's request, and each API's reply back to deltas."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from loadtest.cases import Case, Json
from weir import CallDelta, Delta
from weir_protocol.deltas import FinishReason

_STOP_REASONS: dict[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
}


class Api(NamedTuple):
    path: str
    body: Callable[[Case], Json]
    # Parses one streamed event, or a whole blocking reply.
    read: Callable[[Json], Iterator[Delta]]


def raw_prompt(case: Case) -> str:
    return "\n".join(message["content"] for message in case.messages)


def _read_choices(event: Json) -> Iterator[Delta]:
    for choice in event["choices"]:
        said = choice.get("delta") or choice.get("message") or {}
        yield Delta(
            index=choice["index"],
            reasoning=said.get("reasoning_content", ""),
            content=said.get("content") or choice.get("text", ""),
            calls=[
                CallDelta(index=call.get("index", place), **call["function"])
                for place, call in enumerate(said.get("tool_calls", ()))
            ],
            finish_reason=choice["finish_reason"],
            stop_reason=choice.get("stop_reason"),
        )


def _responses_body(case: Case) -> Json:
    body: Json = case.options | {"input": case.messages}
    body["max_output_tokens"] = body.pop("max_tokens", None)
    body["tools"] = [{"type": "function", **tool["function"]} for tool in body.get("tools", ())]
    if wanted := body.pop("response_format", None):
        body["text"] = {"format": {"type": "json_schema", **wanted["json_schema"]}}
    return body


def _read_response(event: Json) -> Iterator[Delta]:
    match event:
        case {"type": "response.output_text.delta", "delta": text}:
            yield Delta(content=text)
        case {"type": "response.reasoning_text.delta", "delta": text}:
            yield Delta(reasoning=text)
        case {"type": "response.output_item.added", "item": {"name": name}, "output_index": index}:
            yield Delta(calls=[CallDelta(index=index, name=name)])
        case {"type": "response.function_call_arguments.delta", "delta": text, "output_index": index}:
            yield Delta(calls=[CallDelta(index=index, arguments=text)])
        case {"type": "response.completed" | "response.incomplete", "response": response}:
            yield _response_ending(response)
        case {"object": "response", "output": items}:
            yield from (_item(index, item) for index, item in enumerate(items))
            yield _response_ending(event)


def _item(index: int, item: Json) -> Delta:
    if item["type"] == "function_call":
        return Delta(calls=[CallDelta(index=index, name=item["name"], arguments=item["arguments"])])
    text = item["content"][0]["text"]
    return Delta(reasoning=text) if item["type"] == "reasoning" else Delta(content=text)


def _response_ending(response: Json) -> Delta:
    if response["status"] == "incomplete":
        return Delta(finish_reason="length")
    called = any(item["type"] == "function_call" for item in response["output"])
    return Delta(finish_reason="tool_calls" if called else "stop")


def _messages_body(case: Case) -> Json:
    system, *turns = case.messages
    body = {"system": system["content"], "messages": turns, "max_tokens": 600} | case.options
    body["stop_sequences"] = body.pop("stop", None)
    functions = [tool["function"] for tool in body.get("tools", ())]
    body["tools"] = [
        {"name": f["name"], "input_schema": f["parameters"], "strict": f["strict"]} for f in functions
    ]
    if body.pop("tool_choice", None):
        body["tool_choice"] = {
            "type": "any",
            "disable_parallel_tool_use": not body.pop("parallel_tool_calls"),
        }
    if wanted := body.pop("response_format", None):
        body["output_config"] = {"format": {"type": "json_schema", "schema": wanted["json_schema"]["schema"]}}
    return body


def _read_message(event: Json) -> Iterator[Delta]:
    match event:
        case {"type": "content_block_start", "content_block": {"name": name}, "index": index}:
            yield Delta(calls=[CallDelta(index=index, name=name)])
        case {"type": "content_block_delta", "delta": {"partial_json": text}, "index": index}:
            yield Delta(calls=[CallDelta(index=index, arguments=text)])
        case {"type": "content_block_delta", "delta": block, "index": index}:
            yield _block(index, block)
        case {"type": "message_delta", "delta": ending}:
            yield _message_ending(ending)
        case {"type": "message", "content": blocks}:
            yield from (_block(index, block) for index, block in enumerate(blocks))
            yield _message_ending(event)


def _block(index: int, block: Json) -> Delta:
    if block["type"] == "tool_use":
        return Delta(calls=[CallDelta(index=index, name=block["name"], arguments=json.dumps(block["input"]))])
    return Delta(reasoning=block.get("thinking", ""), content=block.get("text", ""))


def _message_ending(ending: Json) -> Delta:
    return Delta(finish_reason=_STOP_REASONS[ending["stop_reason"]], stop_reason=ending["stop_sequence"])


APIS = {
    "chat": Api(
        "/v1/chat/completions", lambda case: case.options | {"messages": case.messages}, _read_choices
    ),
    "completions": Api(
        "/v1/completions", lambda case: {"prompt": raw_prompt(case)} | case.options, _read_choices
    ),
    "responses": Api("/v1/responses", _responses_body, _read_response),
    "messages": Api("/v1/messages", _messages_body, _read_message),
}
