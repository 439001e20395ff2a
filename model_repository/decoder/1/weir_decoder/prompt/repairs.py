"""Rewrites a conversation so that the template loses none of it."""

from itertools import groupby

from msgspec.structs import replace

from weir_decoder.prompt.calls import write_calls, write_result
from weir_decoder.prompt.messages import Message
from weir_decoder.prompt.template import Traits
from weir_protocol.formats.dialects import Dialect


def repair(messages: list[Message], traits: Traits, dialect: Dialect, instructions: str) -> list[Message]:
    """Work around what the template lacks, and append `instructions` to the system message."""
    messages = _place_results(messages, traits.calls)
    if not traits.names:
        messages = [_with_name_written(message) for message in messages]
    if not traits.calls:
        messages = [_with_calls_written(message, dialect) for message in messages]
    if not traits.later_system:
        messages = _with_one_system(messages)
    if instructions:
        at = int(messages[0].role == "system")
        messages = [_merged([*messages[:at], Message("system", instructions)]), *messages[at:]]
    if not traits.system:
        messages = _without_system(messages)
    return messages if traits.any_order else _alternating(messages)


def _place_results(messages: list[Message], native: bool) -> list[Message]:
    """Few templates print a call's id, so results must come in the order of their calls."""
    placed: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if not is_result:
            placed += run
            continue
        calls = placed[-1].calls if placed else ()
        order = {call.id: at for at, call in enumerate(calls)}
        results = sorted(run, key=lambda result: order.get(result.call_id, len(calls)))
        if native and calls:
            placed += results
        else:
            # With no call before it, only its name says what a result is.
            texts = [_named(result) if not calls else result.content for result in results]
            placed.append(Message("user", "\n".join(map(write_result, texts))))
    return placed


def _named(message: Message) -> str:
    return f"{message.name}: {message.content}" if message.name else message.content


def _with_name_written(message: Message) -> Message:
    return message if message.role == "tool" else replace(message, content=_named(message), name="")


def _with_calls_written(message: Message, dialect: Dialect) -> Message:
    if not message.calls:
        return message
    parts = message.content, write_calls(message.calls, dialect)
    return replace(message, content="\n".join(filter(None, parts)), calls=())


def _with_one_system(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message.role == "system"]
    return [_merged(system), *(m for m in messages if m.role != "system")] if system else messages


def _without_system(messages: list[Message]) -> list[Message]:
    if messages[0].role != "system":
        return messages
    end = 2 if messages[1:] and messages[1].role == "user" else 1
    return [replace(_merged(messages[:end]), role="user"), *messages[end:]]


def _alternating(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        if role == "assistant" and (not turns or turns[-1].role == "system"):
            turns.append(Message("user"))
        neighbours = list(run)
        turns += neighbours if role == "tool" else [_merged(neighbours)]
    return turns


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    content = "\n\n".join(filter(None, map(_named, messages)))
    return Message(messages[0].role, content, calls=tuple(call for m in messages for call in m.calls))
