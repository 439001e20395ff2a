"""Chat messages as clients send them, read into one plain form."""

import re
from typing import Any, Literal

from msgspec import Struct

from weir_protocol.errors import WeirError, checked, parse_json
from weir_protocol.formats.arguments.syntax import ToolCall, as_json

Role = Literal["system", "user", "assistant", "tool"]

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
# A user who sends one expects it to be seen, so that is refused. Elsewhere it cannot be taken back.
_MEDIA = re.compile("(input_|output_)?(image|audio|video|file|document|resource)(_url|_embeds|_link)?")
_PAYLOADS = ("data", "source", "image_url", "file_data", "file_id", "file_url", "uri")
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
    arguments: Any = None


class _SentCustom(Struct):
    name: str
    input: str = ""


class _SentCall(Struct):
    # Neither, for a tool that another provider ran itself.
    function: _SentFunction | None = None
    custom: _SentCustom | None = None
    type: str | None = None
    id: str | None = None


class _Sent(Struct):
    role: str
    content: Any = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[_SentCall] | None = None
    function_call: _SentFunction | None = None
    tool_call_id: str | None = None
    audio: Any = None


def read_messages(sent: list[Any], max_values: int) -> tuple[list[Message], tuple[str, ...]]:
    """Also returns the kinds of content that had to be left out."""
    if not sent:
        raise WeirError("must hold at least one message", "messages")
    typed = checked(sent, list[_Sent], "messages")
    # Arguments are JSON inside a string, so their values have not been counted yet.
    arguments = "".join(
        text for one in typed for _, function in _calls(one) if isinstance(text := function.arguments, str)
    )
    if sum(map(arguments.count, ",[{")) > max_values:
        message = f"the calls' arguments are over the limit of {max_values:,} JSON values (max_json_values)"
        raise WeirError(message, "messages", "too_large")
    left_out: dict[str, None] = {}
    return [_message(one, f"messages[{at}]", left_out) for at, one in enumerate(typed)], tuple(left_out)


def _calls(sent: _Sent) -> list[tuple[str, _SentFunction]]:
    """Each with its id."""
    calls = [("", sent.function_call)] if sent.function_call else []
    return [
        (call.id or "", function)
        for call in sent.tool_calls or ()
        if (
            function := call.function
            or (call.custom and _SentFunction(call.custom.name, {"input": call.custom.input}))
        )
    ] + calls


def _message(sent: _Sent, field: str, left_out: dict[str, None]) -> Message:
    if sent.role not in _ROLES:
        raise WeirError(f"must be one of {', '.join(_ROLES)}", f"{field}.role")
    role, calls = _ROLES[sent.role], _calls(sent)
    if calls and role != "assistant":
        raise WeirError("only the assistant's messages hold calls", f"{field}.tool_calls")
    for at, call in enumerate(sent.tool_calls or ()):
        if not (call.function or call.custom):
            if call.type in (None, "function"):
                raise WeirError("has no function", f"{field}.tool_calls[{at}]")
            left_out[f"call {call.type}"] = None
    if sent.audio is not None:
        left_out["audio"] = None
    if role == "tool":
        texts = _result(sent.content, left_out)
    else:
        content = checked(sent.content, str | list[str | dict[str, Any]] | None, f"{field}.content")  # type: ignore[arg-type]
        parts = [content] if isinstance(content, str) else content or []
        texts = [_text(part, role, f"{field}.content[{at}]", left_out) for at, part in enumerate(parts)]
    return Message(
        role=role,
        content="\n".join(filter(None, [*texts, sent.refusal])),
        name=sent.name or "",
        reasoning=sent.reasoning_content or (sent.reasoning if isinstance(sent.reasoning, str) else ""),
        calls=tuple(ToolCall(call_id, each.name, _arguments(each.arguments)) for call_id, each in calls),
        call_id=sent.tool_call_id or "",
    )


def _text(part: str | dict[str, Any], role: Role, field: str, left_out: dict[str, None]) -> str:
    if isinstance(part, str):
        return part
    kind = checked(part.get("type", "text"), str, f"{field}.type")
    if kind in _TEXT_PARTS:
        return checked(part.get(_TEXT_PARTS[kind]), str, f"{field}.{_TEXT_PARTS[kind]}")
    if _MEDIA.fullmatch(kind) and role != "assistant":
        raise WeirError(f"a part of type {kind!r} is not supported; Weir serves text only", field)
    if kind not in _REASONING_PARTS:
        left_out[f"part {kind}"] = None
    return ""


def _result(content: object, left_out: dict[str, None]) -> list[str]:
    """A tool may return anything. What is neither text nor a list of parts is shown as JSON."""
    if content is None or isinstance(content, str):
        return [content or ""]
    parts = content if isinstance(content, list) else [content]
    texts = [_result_part(part, left_out) for part in parts]
    if parts and all(text is None for text in texts):
        return [as_json(content)]
    return [as_json(part) if text is None else text for part, text in zip(parts, texts, strict=True)]


def _result_part(part: object, left_out: dict[str, None]) -> str | None:
    """None if it is data, and no part."""
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    kind = str(part.get("type", "text" if part.keys() == {"text"} else ""))
    if isinstance(text := part.get(_TEXT_PARTS.get(kind)), str):
        return text
    # A listing's entry may be of the type `file` too, but it has nothing to be shown.
    if (media := _MEDIA.fullmatch(kind)) and part.keys() & {kind, *_PAYLOADS}:
        left_out[media[2]] = None
        return f"[{media[2]} left out: the model reads only text]"
    return None


def _arguments(sent: object) -> dict[str, Any]:
    try:
        value = parse_json(sent.strip() or "{}", "") if isinstance(sent, str) else sent
    except WeirError:
        value = sent
    # Agents send back truncated calls in their history. Refusing one would fail every later turn.
    return value if isinstance(value, dict) else {} if value in (None, []) else {"unparsed_arguments": sent}
