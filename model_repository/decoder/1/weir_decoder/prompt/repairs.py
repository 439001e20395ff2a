"""Rewrites a conversation so that the template loses none of it."""

from collections.abc import Iterator
from itertools import groupby, pairwise

from msgspec.structs import replace

from weir_decoder.prompt.call_ids import with_ids
from weir_decoder.prompt.calls import write_result
from weir_decoder.prompt.escaping import INVISIBLE
from weir_decoder.prompt.messages import Message
from weir_decoder.prompt.results import with_results_placed
from weir_decoder.prompt.traits import Traits
from weir_formats.chat_format import ChatFormat

# Some templates refuse a message with no text.
_EMPTY_QUESTION = Message("user", INVISIBLE)


def repair(messages: list[Message], traits: Traits, form: ChatFormat, instructions: str) -> list[Message]:
    """Work around what the template lacks, and append `instructions` to the system message."""
    has_user = any(message.role == "user" for message in messages)
    if not (traits.assistant_first and (has_user or traits.no_user)):
        messages = _with_user_first(messages)
    if not traits.later_system:
        messages = _with_one_system(messages)
    messages = with_ids(with_results_placed(messages, form), form.calls)
    if not traits.results:
        messages = _with_results_written(messages, form)
    if not traits.names:
        messages = [_with_name_written(message) for message in messages]
    if not traits.calls:
        messages = [_with_calls_written(message, form) for message in messages]
    if instructions:
        at = int(messages[0].role == "system")
        messages = [_merged([*messages[:at], Message("system", instructions)]), *messages[at:]]
    if not (traits.system and (traits.lasting_system or messages[-1].role == "user")):
        messages = _without_system(messages)
    if not traits.any_order:
        messages = _alternating(messages)
    if not traits.user_after_calls:
        messages = _with_turns_ended(messages)
    if not traits.parallel_calls:
        messages = _one_call_each(messages)
    return list(_with_texts_placed(messages, traits))


def _with_user_first(messages: list[Message]) -> list[Message]:
    at = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    if messages[at:] and messages[at].role == "user":
        return messages
    return [*messages[:at], _EMPTY_QUESTION, *messages[at:]]


def _with_results_written(messages: list[Message], form: ChatFormat) -> list[Message]:
    written: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            written.append(Message("user", "\n".join(write_result(result.content, form) for result in run)))
        else:
            written += run
    return written


def _with_turns_ended(messages: list[Message]) -> list[Message]:
    """An empty answer ends a turn that the user interrupted after its calls or their results."""
    ended = messages[:1]
    for last, message in pairwise(messages):
        if message.role == "user" and (last.calls or last.role == "tool"):
            ended.append(Message("assistant"))
        ended.append(message)
    return ended


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Each call of a turn becomes a turn of its own, which its results follow."""
    turns: list[Message] = []
    # The last turn's later calls, in reverse, while their results have not come.
    waiting: list[Message] = []
    last_id = ""
    for message in messages:
        while waiting and (message.role != "tool" or message.call_id != last_id):
            turns.append(waiting.pop())
            last_id = turns[-1].calls[0].id
        if message.calls:
            last_id = message.calls[0].id
            waiting = [Message("assistant", calls=(call,)) for call in message.calls[:0:-1]]
        turns.append(replace(message, calls=message.calls[:1]))
    return turns + waiting[::-1]


def _with_texts_placed(messages: list[Message], traits: Traits) -> Iterator[Message]:
    """Text beside calls goes where the template has room for it."""
    turns = [(at, bool(each.calls)) for at, each in enumerate(messages) if each.role == "assistant"]
    first_calls = min((at for at, calling in turns if calling), default=0)
    last_answer = max((at for at, calling in turns if not calling), default=0)
    for at, message in enumerate(messages):
        shown = (traits.lasting_text or at > last_answer) and (traits.later_text or at == first_calls)
        if not (message.calls and message.content):
            yield message
        elif not (traits.text_beside_calls and shown):
            yield Message("assistant", message.content)
            if not traits.text_before_calls:
                yield _EMPTY_QUESTION
            yield replace(message, content="")
        elif message.reasoning and not traits.text_with_reasoning:
            yield replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.content}")
        else:
            yield message


def _with_name_written(message: Message) -> Message:
    return message if message.role == "tool" else replace(message, content=message.named, name="")


def _with_calls_written(message: Message, form: ChatFormat) -> Message:
    if not message.calls:
        return message
    parts = message.content, form.calls.write(message.calls)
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
        neighbours = list(run)
        turns += neighbours if role == "tool" else [_merged(neighbours)]
    return turns


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    return Message(
        messages[0].role,
        "\n\n".join(text for message in messages if (text := message.named) not in ("", INVISIBLE)),
        reasoning="\n\n".join(filter(None, (message.reasoning for message in messages))),
        calls=tuple(call for message in messages for call in message.calls),
    )
