"""All that Weir knows of a model's output, as one value."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import astuple

from weir_formats.arguments.elements.syntax import Elements
from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.arguments.syntax import ToolCall
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.markers import ID, NAME, TAG, Marker, NeededMarker, filled, id_pattern, is_distinct

Syntax = JsonObject | JsonArguments | Tags | Literals | Elements
Pair = tuple[Marker, Marker]


class _Part(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Channels(_Part, frozen=True):
    """A turn made of messages, each with a header that says whether it is reasoning, answer or call."""

    # Between two messages: the end of one, and what comes before the next one's header.
    end: NeededMarker
    start: NeededMarker
    # What all headers end in, if anything.
    header_end: Marker = ""


class Calls(_Part, frozen=True):
    """How tool calls are written. An empty marker is one that the format does without."""

    syntax: Syntax
    # A block's opener and closer. The first pair is the one that Weir writes.
    blocks: Annotated[tuple[Pair, ...], Meta(min_length=1, max_length=8)] = (("", ""),)
    many_a_block: bool = False
    # A block's calls stand between `[` and `]`.
    listed: bool = False
    separator: Marker = ""
    # With channels: the header of a message that holds a block, or whether the opener is part of the header.
    header: Marker = ""
    in_header: bool = False
    # An opener ends thinking, with no closer before it.
    closes_thinking: bool = False
    # Unused, since arguments may come in any order. Saved format files and dumps may have it.
    sorted_keys: bool = False
    # Ids as the template needs them: a pattern with the name and a count, or a number of letters and digits.
    id_form: Marker = ""
    id_length: Annotated[int, Meta(ge=0, le=64)] = 0
    # The count in `id_form` starts at 0 in each turn, and not only in each conversation.
    ids_restart: bool = False

    def __post_init__(self) -> None:
        if self.bare and not self.first_characters:
            raise ValueError("calls with no opener must be listed, or start with a marker of their own")
        if self.id_form and not (NAME in self.id_form and ID in self.id_form):
            raise ValueError(f"id_form needs both {NAME} and {ID}")

    @property
    def openers(self) -> list[str]:
        return [opener.strip() for opener, _ in self.blocks if opener.strip()]

    @property
    def closers(self) -> list[str]:
        return [closer.strip() for _, closer in self.blocks if closer.strip()]

    @property
    def bare(self) -> bool:
        """No marker announces a call."""
        return not self.openers

    @property
    def announced(self) -> bool:
        """An opener, which is no ordinary text, is enough to tell a call."""
        return self.in_header or any(map(is_distinct, self.openers))

    @property
    def first_characters(self) -> str:
        """Those with which a block may start, after its opener."""
        return "[" if self.listed else self.syntax.first_characters

    @property
    def own_start(self) -> list[str]:
        """The texts with which a call starts, where that is neither a tag nor its name."""
        syntax = self.syntax
        if isinstance(syntax, JsonObject):
            return ["{", "["]
        if self.listed:
            return ["["]
        return (
            [] if syntax.name_start or not (start := syntax.name_open.strip()) else [start.partition(ID)[0]]
        )

    @property
    def starts_with_name(self) -> bool:
        """No marker stands between the opener and the name, so a call with no opener starts like prose."""
        syntax = self.syntax
        if isinstance(syntax, JsonObject) or self.listed or self.in_header or syntax.name_start:
            return False
        return syntax.unmarked if isinstance(syntax, Tags) else self.announced

    def id_in(self, head: str, name: str) -> str:
        """The id of the form `id_form` that the model wrote in a call's head, if a client can use it."""
        if self.ids_restart:  # Clients need ids that are unique in a conversation.
            return ""
        found = re.search(id_pattern(filled(self.id_form, name, ID)), head)
        return found[0] if found else ""

    def write(self, calls: Sequence[ToolCall]) -> str:
        opener, closer = self.blocks[0]
        bodies = [self.syntax.write(call) for call in calls]
        if self.many_a_block:
            bodies = [(f"{self.separator} " if self.separator else "\n").join(bodies)]
        before, after = ("[", "]") if self.listed else self.syntax.margins if opener and closer else ("", "")
        return "\n".join(f"{opener}{before}{body}{after}{closer}" for body in bodies)


class ChatFormat(_Part, frozen=True, cache_hash=True):
    calls: Calls
    # A known format's name, for logs only.
    name: Marker = ""
    # With channels, these are a header and the end of a message.
    reasoning: tuple[NeededMarker, NeededMarker] = ("<think>", "</think>")
    # Other markers that end thinking.
    other_think_closers: Annotated[tuple[NeededMarker, ...], Meta(max_length=8)] = ()
    answer: Pair = ("", "")
    channels: Channels | None = None
    # Around a tool's result, where Weir writes one itself or a model makes one up.
    tool_response: tuple[NeededMarker, NeededMarker] = ("<tool_response>", "</tool_response>")
    # What the model writes at the end of every turn, before its stop token.
    ending: Marker = ""
    # The control tokens that end a turn.
    stops: Annotated[tuple[Marker, ...], Meta(max_length=64)] = ()

    def __post_init__(self) -> None:
        if not all(map(str.strip, (*self.reasoning, *self.tool_response))):
            raise ValueError("a marker of reasoning or of a tool's result cannot be white space")

    @property
    def think_open(self) -> str:
        """As a reader finds it. A header may be written after a space."""
        return self.reasoning[0].strip()

    @property
    def think_openers(self) -> list[str]:
        """Where it is a tag and a word, models vary the space between them, or leave the word out."""
        found = re.fullmatch(rf"({TAG.pattern})(\w+)", self.think_open)
        return (
            [found[1], *(f"{found[1]}{gap}{found[2]}" for gap in ("", " ", "\n"))]
            if found
            else [self.think_open]
        )

    @property
    def think_close(self) -> str:
        return self.reasoning[1].strip()

    @property
    def answer_open(self) -> str:
        """As a reader finds it. One that is a plain word needs the white space after it."""
        return self.answer[0].strip() if is_distinct(self.answer[0]) else self.answer[0].lstrip()

    @property
    def after_thinking(self) -> str:
        """What leads from the reasoning's closer to the answer's first word."""
        return (self.channels.start if self.channels else "") + self.answer[0]

    @property
    def style(self) -> str:
        return self.name or str(self.calls.syntax.__struct_config__.tag)

    @property
    def summary(self) -> str:
        """For logs and `weir inspect`."""
        calls = self.calls
        place = "with no marker" if calls.bare else f"after {calls.openers[0]}"
        reasoning = "in a channel," if self.channels else "after"
        return f"{self.style} calls {place}; reasoning {reasoning} {self.think_open}".replace("\n", "\\n")

    @property
    def markers(self) -> frozenset[str]:
        """All the text that structures a turn. A control token that is part of any has to be seen."""
        parts = self.reasoning, self.answer, self.channels, self.tool_response, self.ending, self.calls
        return frozenset(
            filter(None, (filled(text).strip() for text in _texts((parts, self.other_think_closers))))
        )


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Struct | tuple):
        for part in astuple(value) if isinstance(value, Struct) else value:
            yield from _texts(part)
