"""Chat messages as clients send them, read into one plain form."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from weir_protocol.errors import WeirError, checked
from weir_protocol.formats.arguments.syntax import ToolCall

Role = Literal["system", "user", "assistant", "tool"]

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class Message(Struct, frozen=True):
    role: Role
    content: str = ""
    name: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""


class _SentFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _SentCall(Struct):
    function: _SentFunction
    id: str | None = None


class _Sent(Struct):
    role: str
    content: str | list[str | dict[str, Any]] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[_SentCall] | None = None
    function_call: _SentFunction | None = None
    tool_call_id: str | None = None
    audio: Any = None


def read_messages(sent: list[Any], max_values: int) -> list[Message]:
    if not sent:
        raise WeirError("must hold at least one message", "messages")
    typed = checked(sent, list[_Sent], "messages")
    # Arguments are JSON inside a string, so their values have not been counted yet.
    arguments = "".join(
        text for one in typed for call in _calls(one) if isinstance(text := call.function.arguments, str)
    )
    if sum(map(arguments.count, ",[{")) > max_values:
        message = f"the calls' arguments are over the limit of {max_values:,} JSON values (max_json_values)"
        raise WeirError(message, "messages", "too_large")
    return [_message(one, f"messages[{at}]") for at, one in enumerate(typed)]


def _calls(sent: _Sent) -> list[_SentCall]:
    return [*(sent.tool_calls or ()), *([_SentCall(sent.function_call)] if sent.function_call else ())]


def _message(sent: _Sent, field: str) -> Message:
    if sent.role not in _ROLES:
        raise WeirError(f"must be one of {', '.join(_ROLES)}", f"{field}.role")
    if sent.audio is not None:
        raise WeirError("audio is not supported; Weir serves text only", f"{field}.audio")
    calls = _calls(sent)
    if calls and sent.role != "assistant":
        raise WeirError("only the assistant's messages hold calls", f"{field}.tool_calls")
    parts = [sent.content] if isinstance(sent.content, str) else sent.content or []
    texts = [_text(part, f"{field}.content[{at}]") for at, part in enumerate(parts)]
    return Message(
        role=_ROLES[sent.role],
        content="\n".join(filter(None, [*texts, sent.refusal])),
        name=sent.name or "",
        reasoning=sent.reasoning_content or (sent.reasoning if isinstance(sent.reasoning, str) else ""),
        calls=tuple(ToolCall(c.id or "", c.function.name, _arguments(c.function.arguments)) for c in calls),
        call_id=sent.tool_call_id or "",
    )


def _text(part: str | dict[str, Any], field: str) -> str:
    if isinstance(part, str):
        return part
    kind = checked(part.get("type", "text"), str, f"{field}.type")
    if kind in _REASONING_PARTS:
        return ""
    if kind not in _TEXT_PARTS:
        raise WeirError(f"a part of type {kind!r} is not supported; Weir serves text only", field)
    return checked(part.get(_TEXT_PARTS[kind]), str, f"{field}.{_TEXT_PARTS[kind]}")


def _arguments(sent: str | dict[str, Any] | None) -> dict[str, Any]:
    if not isinstance(sent, str):
        return sent or {}
    try:
        return msgspec.json.decode(sent.strip() or "{}", type=dict[str, Any] | None) or {}
    except (msgspec.DecodeError, RecursionError):
        # Agents send back truncated calls in their history. Refusing one would fail every later turn.
        return {"unparsed_arguments": sent}
