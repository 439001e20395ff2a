"""Translates a Responses request to chat messages and options."""

from typing import Literal

from msgspec import Struct

from weir.shim.api import Json, Part, encode, objects, refuse, required, with_parts_named
from weir.shim.blocks import ONE_CHOICE
from weir.shim.responses.tools import Named, Toolbox
from weir_protocol.errors import WeirError, checked
from weir_protocol.limits import check_count
from weir_protocol.options import Effort, Options, read_options
from weir_protocol.request import IMAGE_PARTS
from weir_protocol.settings.limits import LimitSettings

_STATELESS = "the server stores nothing, so send the whole conversation in `input`"
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": _STATELESS,
    "background": "the server stores nothing, so a response cannot be fetched later",
    "moderation": "there is no moderation model",
}


class Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Json] = ""


class ReasoningItem(Struct):
    content: list[Json] = []
    summary: list[Json] = []


class FunctionCallItem(Named):
    call_id: str
    arguments: str | Json = ""
    input: str = ""


class ToolOutput(Struct):
    call_id: str
    output: object = ""


class Reasoning(Struct):
    effort: Effort | None = None


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str | None = None
    description: str | None = None


class TextConfig(Struct):
    format: Format | None = None


def read_request(
    body: Json, field_names: dict[str, str], limits: LimitSettings
) -> tuple[list[Json], Options, Toolbox]:
    refuse(body, _REFUSED)
    checked(body.get("metadata", {}), Json, "metadata")
    field_names["messages"] = "input"
    toolbox = Toolbox(limits)
    toolbox.add(body.get("tools", []), "tools")
    instructions = checked(body.get("instructions", ""), str, "instructions")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    items = required(body, "input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    items = objects(items, "input")
    check_count("input", len(items), "items", limits, "max_messages")
    left_out: list[str] = []
    for number, item in enumerate(items):
        _add_item(messages, toolbox, item, f"input[{number}]", left_out)
    fields = (
        body
        | ONE_CHOICE
        | toolbox.options(body.get("tool_choice"), field_names)
        | _options(body, field_names)
        | {"left_out": toolbox.hosted + left_out}
    )
    # Drop assistant messages that hold only reasoning, as an interrupted turn leaves them.
    messages = [
        m
        for m in map(_with_texts_joined, messages)
        if m["role"] != "assistant" or m["content"] or "tool_calls" in m
    ]
    return with_parts_named(messages, field_names), read_options(fields), toolbox


def _add_item(messages: list[Json], toolbox: Toolbox, item: Json, field: str, left_out: list[str]) -> None:
    match item.get("type", "item_reference" if item.keys() == {"id"} else "message"):
        case "message":
            message = checked(item, Message, field)
            where = f"{field}.content"
            if message.role == "assistant":
                _turn(messages)["content"].append(_text(message.content, where, left_out))
            else:
                messages.append({"role": message.role, "content": _content(message, where)})
        case "reasoning":
            thought = checked(item, ReasoningItem, field)
            text = _text(thought.content, f"{field}.content", left_out) or _text(
                thought.summary, f"{field}.summary", left_out
            )
            _turn(messages).setdefault("reasoning_content", []).append(text)
        case "function_call" | "custom_tool_call" as kind:
            call = checked(item, FunctionCallItem, field)
            arguments = call.arguments if kind == "function_call" else encode({"input": call.input}).decode()
            function = {"name": call.flat_name, "arguments": arguments}
            calls = _turn(messages).setdefault("tool_calls", [])
            calls.append({"id": call.call_id, "type": "function", "function": function})
        case "function_call_output" | "custom_tool_call_output":
            result = checked(item, ToolOutput, field)
            messages.append({"role": "tool", "tool_call_id": result.call_id, "content": result.output})
        case "additional_tools":
            toolbox.add(item.get("tools"), f"{field}.tools")
        case "item_reference":
            raise WeirError(f"an item_reference is not supported: {_STATELESS}", field)
        case other:
            left_out.append(f"item {checked(other, str, f'{field}.type')}")


def _turn(messages: list[Json]) -> Json:
    """The assistant's current message: its reasoning, text and calls come as separate items."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _with_texts_joined(message: Json) -> Json:
    keys = [
        key
        for key in ("content", "reasoning_content")
        if isinstance(message.get(key), list) and message["role"] == "assistant"
    ]
    return message | {key: "\n\n".join(filter(None, message[key])) for key in keys}


def _content(message: Message, field: str) -> str | list[Part]:
    content = message.content
    if isinstance(content, str):
        return content
    images = [message.role == "user" and part.get("type") in IMAGE_PARTS for part in content]
    if not any(images):
        return _text(content, field, None)
    places = [f"{field}[{number}]" for number in range(len(content))]
    return [
        Part(part if is_image else {"type": "text", "text": _part_text(part, where, None)}, where)
        for part, is_image, where in zip(content, images, places, strict=True)
    ]


def _text(content: str | list[Json], field: str, left_out: list[str] | None) -> str:
    if isinstance(content, str):
        return content
    texts = (_part_text(part, f"{field}[{number}]", left_out) for number, part in enumerate(content))
    return "\n".join(text for text in texts if text is not None)


def _part_text(part: Json, field: str, left_out: list[str] | None) -> str | None:
    """A provider's unknown part joins `left_out`. Without that, the client wrote it and is told."""
    match kind := part.get("type"):
        case "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text":
            return checked(part.get("text"), str, f"{field}.text")
        case "refusal":
            return checked(part.get("refusal"), str, f"{field}.refusal")
        case str() if left_out is not None:
            left_out.append(f"part {kind}")
            return None
    raise WeirError(f"a part of type {kind!r} is not supported here", field)


def _options(body: Json, field_names: dict[str, str]) -> Json:
    fields: Json = {}
    if "max_output_tokens" in body:
        field_names["max_tokens"] = "max_output_tokens"
        fields["max_tokens"] = body["max_output_tokens"]
    if effort := checked(body.get("reasoning", {}), Reasoning, "reasoning").effort:
        fields["reasoning_effort"] = effort
    if "message.output_text.logprobs" in checked(body.get("include", []), list[str], "include"):
        fields["logprobs"] = True
    if wanted := checked(body.get("text", {}), TextConfig, "text").format:
        field_names.update({"response_format": "text.format", "response_format.json_schema": "text.format"})
        schema = {"schema": wanted.schema, "name": wanted.name, "description": wanted.description}
        if wanted.type == "json_schema" and wanted.schema is None:
            raise WeirError("is required when the type is json_schema", "text.format.schema")
        fields["response_format"] = {
            "type": wanted.type,
            "json_schema": schema if wanted.schema is not None else None,
        }
    return fields
