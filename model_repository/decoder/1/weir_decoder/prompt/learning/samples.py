"""What a template writes for an assistant's turn."""

import re
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from itertools import product
from typing import Any, get_args

from msgspec.structs import replace

from weir_decoder.prompt.learning.atoms import Atoms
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
    plain_template,
    rendered,
    tool_for,
)
from weir_decoder.prompt.switches import Switches
from weir_decoder.prompt.template import ReasoningPlace, Template
from weir_formats.arguments.syntax import ToolCall
from weir_formats.markers import ID, NAME, filled
from weir_protocol.errors import WeirError

Arguments = Mapping[str, Any]

ONE_ARGUMENT = {KEYS[0]: VALUES[0]}
# Where a template prints a call's id and not its name, the name is in the id.
_NAMED_ID = f"functions.{NAME}:{ID}"
# An id that the template itself makes of the name and a count.
_OWN_ID = re.compile(rf"([\w.]*){NAMES[0]}([:_.-])(\d+)\b")
# The template's code reads a message's calls, whether or not it gets as far as writing them.
_READS_CALLS = [re.compile(rf"""[.\[(]['"]?{key}\b""") for key in ("tool_calls", "arguments")]
# Arguments in the wrong form come out as Python's repr, or encoded twice.
_GARBLED = re.compile(rf"{KEYS[0]}['\\]")
# A template that does not read a content's parts may print them as they are.
_AS_DATA = re.compile(rf"""["']: ["']{THOUGHT}""")


class Samples:
    """Each text starts right after the user's question. It is empty if the template raises."""

    def __init__(self, tokenizer: Any, eos: Collection[str]) -> None:
        self.template = plain_template(tokenizer)
        self.source = source = self.template.source
        self.switches = Switches(self.template)
        self._on = self.switches.variables(True)
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        self.added = {entry.content for entry in added}
        # Only these can end a turn.
        self.controls = {entry.content for entry in added if entry.special} | {*eos}
        self.eos = eos
        self.id_form = ""
        if not self.last_turn(ANSWER):
            self._restyle(always_reasoning=True)
            self._restyle(always_reasoning=bool(self.last_turn(ANSWER)))
        self._restyle(needs_text=not rendered(self.template, [QUESTION, Message("assistant"), FOLLOW_UP]))
        self.has_calls = self._find_call_style()
        self.has_reasoning = self._find_reasoning_place()
        tokens = {token for token in self.added if token in source} | {*eos}
        self.atoms = Atoms(tokens, next(self.with_thought(), ""))

    def under(self, variables: dict[str, Any]) -> "Samples":
        """The same template's turns for a request with these variables, and with thinking on."""
        samples = copy(self)
        samples._on = variables | self._on
        return samples

    def prompt(self, thinking: bool = True) -> str:
        return self.prompt_with(self.switches.variables(thinking))

    def prompt_with(self, variables: dict[str, Any]) -> str:
        text = self._after_question([], variables, open_turn=True)
        # A template may put a turn of its own, such as a reminder, before the assistant's.
        between_turns = "".join(self.atoms.of(text)[:2])
        return text[text.rfind(between_turns) :] if text.count(between_turns) > 1 and between_turns else text

    def last_turn(self, message: Message) -> str:
        return self._after_question([message], self._on, open_turn=False)

    def earlier_turn(self, message: Message) -> str:
        return self._after_question([message, FOLLOW_UP], self._on, open_turn=True)

    def calling(self, *arguments: Arguments, reasoning: str = "") -> Message:
        """A message with one call for each of these."""
        calls = tuple(
            ToolCall(filled(self.id_form, NAMES[at], str(at)) or IDS[at], NAMES[at], dict(each))
            for at, each in enumerate(arguments)
        )
        return Message("assistant", reasoning=reasoning, calls=calls)

    def with_thought(self) -> Iterator[str]:
        """Turns in which the template shows reasoning: before an answer, then before a call."""
        for message in replace(ANSWER, reasoning=THOUGHT), self.calling(ONE_ARGUMENT, reasoning=THOUGHT):
            if keeps(text := self.last_turn(message), message) and not _AS_DATA.search(text):
                yield text

    def takes_any_id(self) -> bool:
        message = self.calling(ONE_ARGUMENT)
        calls = (replace(message.calls[0], id=id_) for id_ in ("0", f"call_{'a' * 24}"))
        return all(self.last_turn(replace(message, calls=(call,))) for call in calls)

    def id_scheme(self) -> tuple[str, bool]:
        """The form of the ids that the template writes, if it has one, and whether each turn counts anew."""
        message = self.calling(ONE_ARGUMENT)
        turn = [message, Message("tool", ANSWER.content, call_id=message.calls[0].id)]
        text = self._after_question([*turn, message], self._on, open_turn=False)
        if self.id_form or not (found := _OWN_ID.findall(text)) or found[0][2] != "0":
            return self.id_form, False
        return f"{found[0][0]}{NAME}{found[0][1]}{ID}", len(found) > 1 and found[-1][2] == "0"

    def why_no_calls(self) -> str:
        """For a template that has code to write calls, but wrote none. Nothing for any other."""
        if self.has_calls or not all(pattern.search(self.source) for pattern in _READS_CALLS):
            return ""
        try:
            self.template.render([QUESTION, self.calling(ONE_ARGUMENT)], variables=self._on, open_turn=False)
        except WeirError as error:
            return f"given a call, {error.message}"
        return "the template has code for calls, but leaves out a part of any call that it is given"

    def _after_question(self, messages: list[Message], variables: dict[str, Any], open_turn: bool) -> str:
        calls, text = [call for each in messages for call in each.calls], ""
        # A template may look up an argument's type, or trip over any but the plainest schema.
        plainest = [replace(call, arguments=ONE_ARGUMENT) for call in calls]
        for declared in (calls, plainest) if calls != plainest else (calls,):
            tools = [*map(tool_for, declared)]
            if text := rendered(self.template, [QUESTION, *messages], tools, variables, open_turn):
                break
        # Some templates append a word such as `/nothink` to the question.
        return re.sub(r"\A\s*/\w+", "", text.rpartition(QUESTION.content)[2])

    def _restyle(self, **changes: Any) -> None:
        self.template = Template(self.template.tokenizer, replace(self.template.style, **changes))

    def _find_call_style(self) -> bool:
        """Garbled calls count if there are no others, so that the proof refuses them."""
        either = (False, True)
        for garbled, named_id, as_text in product(either, either, either):
            self.id_form = _NAMED_ID if named_id else ""
            sizes = {}
            for null in either:
                self._restyle(null_content=null, arguments_as_text=as_text)
                text = self.last_turn(message := self.calling(ONE_ARGUMENT))
                if keeps(text, message) and (garbled or not _GARBLED.search(text)):
                    sizes[null] = len("".join(text.split()))
            if sizes:
                # Some templates write an empty answer for an empty string, and some `None` for null.
                self._restyle(null_content=min(sizes, key=sizes.__getitem__))
                return True
        self.id_form = ""
        self._restyle(null_content=False, arguments_as_text=False)
        return False

    def _find_reasoning_place(self) -> bool:
        shown = {}
        for place in get_args(ReasoningPlace):
            self._restyle(reasoning=place)
            shown[place] = len([*self.with_thought()])
        best = max(shown, key=lambda place: shown[place])
        self._restyle(reasoning=best)
        return bool(shown[best])
