"""A chat completion, whole or in chunks, read as one reply."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct


class Call(Struct):
    name: str
    arguments: str


class Choice(Struct):
    content: str
    calls: list[Call]
    finish_reason: str | None
    # The names of Weir's.
    interventions: list[str]


class Reply(Struct):
    choices: list[Choice] = []
    error: str | None = None
    tokens: int | None = None
    seconds: float = 0.0
    # Only a stream has it.
    first_token_seconds: float | None = None


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Struct):
    index: int | None = None
    function: _Function | None = None


class _Message(Struct):
    content: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: list[_ToolCall] | None = None


class _Named(Struct):
    name: str


class _Part(Struct):
    """A whole choice has a `message`, and a chunk's has a `delta`."""

    index: int = 0
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    interventions: list[_Named] | None = None


class _Usage(Struct):
    completion_tokens: int | None = None


class Completion(Struct):
    """A whole one, or a chunk."""

    choices: list[_Part] | None = None
    usage: _Usage | None = None
    error: Any = None

    @property
    def has_output(self) -> bool:
        deltas = (part.delta for part in self.choices or () if part.delta)
        return any(
            each.content or each.reasoning or each.reasoning_content or each.tool_calls for each in deltas
        )


def joined(chunks: list[Completion]) -> Reply:
    parts: dict[int, list[_Part]] = {}
    tokens = None
    for chunk in chunks:
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
        for part in chunk.choices or ():
            parts.setdefault(part.index, []).append(part)
    choices = [_choice(parts[index]) for index in sorted(parts)]
    if not (choices and all(choice.finish_reason for choice in choices)):
        return Reply(error="the reply ended with no finish_reason")
    return Reply(choices, tokens=tokens)


def _choice(parts: list[_Part]) -> Choice:
    messages = [message for part in parts if (message := part.message or part.delta)]
    calls: dict[int, list[_Function]] = {}
    for part in parts:
        message = part.message or part.delta or _Message()
        for place, call in enumerate(message.tool_calls or ()):
            index = place if part.message or call.index is None else call.index
            calls.setdefault(index, []).append(call.function or _Function())
    return Choice(
        _text(message.content for message in messages),
        [
            Call(next((each.name for each in of if each.name), ""), _text(each.arguments for each in of))
            for of in calls.values()
        ],
        next((part.finish_reason for part in parts if part.finish_reason), None),
        [each.name for part in parts for each in part.interventions or ()],
    )


def _text(pieces: Iterable[str | None]) -> str:
    return "".join(filter(None, pieces))
