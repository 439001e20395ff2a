"""What a template does with each kind of conversation, found by trying it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from weir_decoder.prompt.call_ids import with_ids
from weir_decoder.prompt.learning.learn import Learned
from weir_decoder.prompt.messages import Message
from weir_decoder.prompt.probes import (
    ANSWER,
    FOLLOW_UP,
    IDS,
    KEYS,
    NAMES,
    QUESTION,
    THOUGHT,
    VALUES,
    keeps,
    rendered,
    tool_for,
)
from weir_formats.arguments.syntax import ToolCall

_SYSTEM = Message("system", "probeSystem")
_CALLS = tuple(
    ToolCall(id_, name, {KEYS[0]: value}) for id_, name, value in zip(IDS, NAMES, VALUES, strict=True)
)
_RESULT = Message("tool", "probeResult", call_id=IDS[0])
_TOOLS = [*map(tool_for, _CALLS)]
_DEFINED = {"type": "object", "description": "A part.", "properties": {"probeInner": {"type": "string"}}}
_REFERRING = _TOOLS[0] | {
    "function": _TOOLS[0]["function"]
    | {
        "parameters": {
            "type": "object",
            "properties": {KEYS[0]: {"$ref": "#/$defs/Part"}},
            "$defs": {"Part": _DEFINED},
        }
    }
}


class Traits(Struct, frozen=True):
    """What a template supports natively. Tools and calls count only if it writes them in the format."""

    system: bool
    later_system: bool
    # It keeps the system message when the last message is not the user's.
    lasting_system: bool
    names: bool
    any_order: bool
    # It takes a conversation in which the user never speaks, and one in which the assistant speaks first.
    no_user: bool
    assistant_first: bool
    tools: bool
    # Those in a tool's `$defs`.
    definitions: bool
    calls: bool
    results: bool
    # With no answer between the two.
    user_after_calls: bool
    parallel_calls: bool
    text_beside_calls: bool
    # It still shows that text once the turn is over.
    lasting_text: bool
    # And it shows the text beside other calls than a conversation's first.
    later_text: bool
    # In a message of its own, before the one with the calls.
    text_before_calls: bool
    # It accepts both beside a call, even if it does not show them.
    text_with_reasoning: bool


def traits_of(learned: Learned) -> Traits:
    template, form, on = learned.template, learned.format, learned.switches.variables(True)

    def kept(*messages: Message, tools: Sequence[dict[str, Any]] = ()) -> bool:
        return keeps(rendered(template, messages, tools), messages, tools)

    def calling(*turn: Message, shown: object = None, then: Sequence[Message] = ()) -> bool:
        """Whether these messages, or what must be `shown` of them, come out with their results.

        The template must also accept those that come `then`, though it may drop the calls before them.
        """
        results = [Message("tool", f"probeResult{call.id}", call_id=call.id) for call in turn[-1].calls]
        messages = with_ids([QUESTION, *turn, *results], form.calls)
        if then and not rendered(template, [*messages, *then], _TOOLS, on):
            return False
        text = rendered(template, messages, _TOOLS, on)
        return keeps(text.partition(QUESTION.content)[2], turn if shown is None else shown, results)

    def needs_no_question(*turn: Message) -> bool:
        """Whether the template shows as much of these messages with no question before them."""
        for tools in [], _TOOLS:
            asked, alone = (
                rendered(template, with_ids([_SYSTEM] * system + [*start, *turn], form.calls), tools)
                for start in ([QUESTION], [])
            )
            if asked and not keeps(alone, asked.replace(QUESTION.content, "")):
                return False
        return True

    one = Message("assistant", calls=_CALLS[:1])
    system, any_order = kept(_SYSTEM, QUESTION), kept(ANSWER, QUESTION, FOLLOW_UP)
    more_system = [Message("system", "probeSecond"), QUESTION, ANSWER, Message("system", "probeThird")]
    calls = learned.support == "writes" and calling(one)
    beside, after = replace(ANSWER, calls=one.calls), [Message("assistant", "probeLast"), FOLLOW_UP]
    first_turn = [one, _RESULT] if calls else [ANSWER]
    return Traits(
        system=system,
        later_system=any_order and kept(_SYSTEM, *more_system, FOLLOW_UP),
        lasting_system=kept(_SYSTEM, QUESTION, ANSWER) or not (system and kept(QUESTION, ANSWER)),
        names=kept(replace(QUESTION, name="probeAsker"), replace(ANSWER, name="probeHelper")),
        any_order=any_order,
        no_user=needs_no_question(*first_turn) and (not system or needs_no_question()),
        assistant_first=any_order and needs_no_question(*first_turn, *after[not calls :]),
        tools=learned.support != "none" and kept(QUESTION, tools=_TOOLS),
        definitions=learned.support == "none" or kept(QUESTION, tools=[_REFERRING]),
        calls=calls,
        # The dialects' models were trained on results in a user's turn.
        results=calls
        or (
            learned.support == "asks"
            and not form.name
            and kept(QUESTION, ANSWER, Message("tool", "probeResult"))
        ),
        user_after_calls=not calls or calling(one, then=[FOLLOW_UP]),
        parallel_calls=not calls or calling(replace(one, calls=_CALLS)),
        text_beside_calls=not calls or calling(beside),
        lasting_text=not calls
        or ANSWER.content
        in rendered(template, with_ids([QUESTION, beside, _RESULT, *after], form.calls), _TOOLS),
        later_text=not calls or calling(one, _RESULT, beside, shown=ANSWER),
        text_before_calls=calls and calling(ANSWER, one, then=[ANSWER, FOLLOW_UP]),
        text_with_reasoning=not calls
        or calling(replace(ANSWER, calls=one.calls, reasoning=THOUGHT), shown=one),
    )


def between_turns(learned: Learned) -> str:
    """What the template writes from the end of an answer to the start of the next question."""
    text = rendered(learned.template, [QUESTION, ANSWER, FOLLOW_UP])
    return text.partition(ANSWER.content)[2].partition(FOLLOW_UP.content)[0]


def whole_conversation(learned: Learned) -> str:
    """What the template writes around each kind of message, as far as it takes them."""
    calling = Message("assistant", reasoning=THOUGHT, calls=_CALLS[:1])
    turns = [QUESTION, calling, _RESULT], [QUESTION, calling, _RESULT, ANSWER, FOLLOW_UP], [_SYSTEM, QUESTION]
    return "\n".join(
        rendered(
            learned.template, with_ids(messages, learned.format.calls), _TOOLS, learned.switches.variables(on)
        )
        for messages in turns
        for on in (True, False)
    )
