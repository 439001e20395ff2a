"""Translates a Messages request to chat messages and options."""

from typing import Literal

from msgspec import Struct

from weir.shim.api import Json, encode, objects, refuse, required
from weir.shim.blocks import ONE_CHOICE
from weir_protocol.errors import WeirError, checked
from weir_protocol.limits import check_count
from weir_protocol.options import Count, Effort, Options, Text, read_options
from weir_protocol.settings.limits import LimitSettings

_REFUSED = {
    "container": "the server runs no tools itself",
    "mcp_servers": "the server runs no tools itself",
}
# Claude Code puts this in a system block of its own. It differs each time and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class ThreadRefused(WeirError):
    """Refuses `thread` with the error code that makes Anthropic's SDK resend the whole conversation."""


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] = ""


class ToolUse(Struct):
    id: str
    name: Text
    input: Json = {}


class ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] = ""
    is_error: bool = False


class Document(Struct):
    source: Json
    title: str = ""
    context: str = ""


class SearchResult(Struct):
    source: str
    title: str
    content: list[Json]


class Tool(Struct):
    name: Text
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Effort | None = None
    format: Format | None = None


def read_request(
    body: Json, field_names: dict[str, str], limits: LimitSettings
) -> tuple[list[Json], Options]:
    if "thread" in body:
        raise ThreadRefused("is not supported: send the whole conversation", "thread")
    refuse(body, _REFUSED)
    messages = _system(body.get("system", ""))
    if not (turns := objects(required(body, "messages"), "messages")):
        raise WeirError("must hold at least one message", "messages")
    check_count("messages", len(turns), "messages", limits, "max_messages")
    check_count("tools", len(checked(body.get("tools", []), list, "tools")), "tools", limits, "max_tools")
    for number, fields in enumerate(turns):
        where = f"messages[{number}]"
        messages += _messages(checked(fields, Message, where), f"{where}.content")
    prefill = turns[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    fields = body | ONE_CHOICE | _tools(body, field_names) | _output(body, field_names) | _thinking(body)
    fields |= {"stop": body.get("stop_sequences"), "continue_final_message": prefill}
    field_names.update(stop="stop_sequences", continue_final_message=f"messages[{len(turns) - 1}]")
    return messages, read_options(fields)


def _system(value: object) -> list[Json]:
    texts = [_text(block, where) for block, where in _blocks(value, "system")]
    text = "\n\n".join(text for text in texts if not (text.startswith(_BILLING_HEADER) and "\n" not in text))
    return [{"role": "system", "content": text}] if text else []


def _messages(message: Message, field: str) -> list[Json]:
    if message.role == "assistant":
        return [_assistant(message.content, field)]
    if message.role == "system":
        return [{"role": "system", "content": _joined(message.content, field)}] if message.content else []
    # Results follow their calls directly, as templates expect, and the user's own words come after.
    blocks = _blocks(message.content, field)
    results = [_result(block, where) for block, where in blocks if block.get("type") == "tool_result"]
    texts = [_text(block, where) for block, where in blocks if block.get("type") != "tool_result"]
    return [*results, {"role": "user", "content": "\n\n".join(texts)}] if texts or not results else results


def _assistant(content: object, field: str) -> Json:
    texts, thoughts, calls = [], [], []
    for block, where in _blocks(content, field):
        if block.get("type") == "tool_use":
            use = checked(block, ToolUse, where)
            function = {"name": use.name, "arguments": encode(use.input).decode()}
            calls.append({"id": use.id, "type": "function", "function": function})
        elif block.get("type") in ("thinking", "redacted_thinking"):
            thoughts.append(checked(block.get("thinking", ""), str, f"{where}.thinking"))
        else:
            texts.append(_text(block, where))
    optional = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {"role": "assistant", "content": "".join(texts)} | {k: v for k, v in optional.items() if v}


def _result(block: Json, field: str) -> Json:
    result = checked(block, ToolResult, field)
    text = _joined(result.content, f"{field}.content")
    # The chat form has no flag for a failure, and the model must still learn of it.
    content = f"Error: {text}" if result.is_error else text
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _blocks(content: object, field: str) -> list[tuple[Json, str]]:
    """Each block with its place in the request."""
    if isinstance(content, str):
        return [({"type": "text", "text": content}, field)]
    return [(block, f"{field}[{number}]") for number, block in enumerate(objects(content, field))]


def _joined(content: object, field: str) -> str:
    return "\n\n".join(_text(block, where) for block, where in _blocks(content, field))


def _text(block: Json, field: str) -> str:
    match block.get("type"):
        case "text":
            return checked(block.get("text"), str, f"{field}.text")
        case "tool_reference":
            return checked(block.get("tool_name"), str, f"{field}.tool_name")
        case "search_result":
            found = checked(block, SearchResult, field)
            return "\n".join((found.title, found.source, _joined(found.content, f"{field}.content")))
        case "document":
            return _document(checked(block, Document, field), f"{field}.source")
        case other:
            raise WeirError(f"a block of type {other!r} is not supported here; the model reads text", field)


def _document(document: Document, field: str) -> str:
    match document.source.get("type"):
        case "text":
            text = checked(document.source.get("data"), str, f"{field}.data")
        case "content":
            text = _joined(document.source.get("content"), f"{field}.content")
        case other:
            raise WeirError(f"a document of type {other!r} is not supported; the model reads text", field)
    return "\n".join(part for part in (document.title, document.context, text) if part)


def _tools(body: Json, field_names: dict[str, str]) -> Json:
    tools = [_tool(tool, f"tools[{n}]") for n, tool in enumerate(objects(body.get("tools", []), "tools"))]
    field_names.update(
        {f"tools[{n}].function.parameters": f"tools[{n}].input_schema" for n in range(len(tools))}
    )
    choice = checked(body.get("tool_choice", {"type": "auto"}), ToolChoice, "tool_choice")
    named = {"function": {"name": choice.name}}
    if choice.type == "tool" and not choice.name:
        raise WeirError("is required when the type is tool", "tool_choice.name")
    return {
        "tools": tools,
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _tool(fields: Json, field: str) -> Json:
    if (kind := fields.get("type", "custom")) != "custom":
        raise WeirError(f"{kind!r} is not supported: give the tool an input_schema", f"{field}.type")
    tool = checked(fields, Tool, field)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}


def _output(body: Json, field_names: dict[str, str]) -> Json:
    config = checked(body.get("output_config", {}), OutputConfig, "output_config")
    fields: Json = {"reasoning_effort": config.effort} if config.effort else {}
    where = "output_config.format"
    # `output_format` is the name from the beta, which frameworks still send.
    if "output_format" in body and not config.format:
        where = "output_format"
        config.format = checked(body[where], Format, where)
    if config.format:
        field_names.update({"response_format": where, "response_format.json_schema": where})
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": config.format.schema}}
    return fields


def _thinking(body: Json) -> Json:
    if "thinking" not in body:
        return {}
    thinking = checked(body["thinking"], Thinking, "thinking")
    if thinking.type == "disabled":
        return {"reasoning_effort": "none"}
    template = checked(body.get("chat_template_kwargs", {}), Json, "chat_template_kwargs")
    fields: Json = {"chat_template_kwargs": {"enable_thinking": True} | template}
    if thinking.budget_tokens is not None:
        fields["thinking_token_budget"] = thinking.budget_tokens
    return fields
