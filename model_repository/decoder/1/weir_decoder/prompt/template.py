"""A chat template, and what probing it shows."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from weir_decoder.prompt.messages import Message, ToolCall
from weir_protocol.errors import WeirError
from weir_protocol.formats.dialects import DIALECTS, DialectName

# The model's dialect is the first whose markers all appear in the template.
_DIALECT_MARKERS: dict[DialectName, tuple[str, ...]] = {
    "dsml": ("｜DSML｜",),
    "minimax": ("<minimax:tool_call>",),
    "glm47": ("<tool_call>", "<arg_key>"),
    "qwen3_xml": ("<tool_call>", "<function=", "<parameter="),
}
# What transformers and Jinja give a template, beside the arguments of `apply_chat_template`.
_TEMPLATE_GLOBALS = {
    "self",
    "messages",
    "conversations",
    "raise_exception",
    "strftime_now",
    "namespace",
    "range",
    "dict",
}
_BLANK_EDGES = re.compile(r"\A\s+(?=\{[{%#])|(?<=[}%#]\})\s+\Z")

# Every word that starts with "probe" must come out of the template for it to pass.
_PROBE_WORD = re.compile(r"probe\w+")
_SYSTEM = Message("system", "probeSystem")
_QUESTION = Message("user", "probeQuestion")
_ANSWER = Message("assistant", "probeAnswer")
_FOLLOW_UP = Message("user", "probeFollowUp")
_PARAMETERS = {"type": "object", "properties": {"probeKey": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probeTool", "description": "probeUse", "parameters": _PARAMETERS},
    }
]
_CALLS = tuple(ToolCall(f"call0000{n}", "probeTool", {"probeKey": f"probeValue{n}"}) for n in (1, 2))
_CALLING = [
    _QUESTION,
    replace(_ANSWER, calls=_CALLS),
    *(Message("tool", f"probeResult{call.id}", call.name, call_id=call.id) for call in _CALLS),
]


class Traits(Struct, frozen=True):
    """What a template supports natively. Tools and calls count only if it writes them in the dialect."""

    system: bool
    later_system: bool
    names: bool
    any_order: bool
    tools: bool
    calls: bool


def read_template(path: str) -> str:
    try:
        source = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise WeirError(f"cannot read {path}: {error.strerror}", "chat_template") from None
    except UnicodeError:
        raise WeirError(f"{path} is not UTF-8 text; save it as UTF-8", "chat_template") from None
    # Blank lines that an editor left around the template would end up in every prompt.
    return _BLANK_EDGES.sub("", source)


class Template:
    """The tokenizer's chat template. Raises WeirError if it cannot render a plain question."""

    def __init__(self, tokenizer: Any, dialect: DialectName | None) -> None:
        self._tokenizer = tokenizer
        self._arguments_as_text = False
        arguments = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}
        self.reserved = {*_TEMPLATE_GLOBALS, *arguments, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
        if _QUESTION.content not in self.render([_QUESTION]):
            raise WeirError("the chat template does not write the user's message", "messages")
        described = self._probe([_QUESTION], _TOOLS)
        source = tokenizer.get_chat_template(tools=_TOOLS) + described
        found: DialectName = next(
            (name for name, markers in _DIALECT_MARKERS.items() if all(s in source for s in markers)),
            "hermes",
        )
        syntax = DIALECTS[dialect or found]
        # A dialect may have several spellings of its call block. Put the one that this template uses first.
        self.dialect = replace(syntax, blocks=tuple(sorted(syntax.blocks, key=lambda b: b[0] not in source)))
        native = self.dialect.name == found
        any_order = bool(self._probe([_ANSWER, _QUESTION, _FOLLOW_UP]))
        self.traits = Traits(
            system=bool(self._probe([_SYSTEM, _QUESTION])),
            later_system=any_order and self._keeps_later_system(),
            names=bool(self._probe([replace(m, name=f"probe_{m.role}") for m in (_QUESTION, _ANSWER)])),
            any_order=any_order,
            tools=native and self.dialect.blocks[0][0] in described,
            calls=native and self._keeps_calls(),
        )

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] = {},
        open_turn: bool = True,
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                [self._plain(message) for message in messages],
                tools=list(tools) or None,
                add_generation_prompt=open_turn,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise WeirError(f"the chat template failed: {error}", "messages") from None
        return text

    def between_turns(self) -> str:
        """What the template writes from the end of an answer to the start of the next question."""
        text = self._probe([_QUESTION, _ANSWER, _FOLLOW_UP])
        return text.partition(_ANSWER.content)[2].partition(_FOLLOW_UP.content)[0]

    def _plain(self, message: Message) -> dict[str, Any]:
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": self._arguments_of(call)},
            }
            for call in message.calls
        ]
        optional = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.call_id,
        }
        return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}

    def _arguments_of(self, call: ToolCall) -> object:
        return json.dumps(call.arguments, ensure_ascii=False) if self._arguments_as_text else call.arguments

    def _probe(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = ()) -> str:
        """The rendered text, or nothing if the template raised or lost a word."""
        try:
            text = self.render(messages, tools)
        except WeirError:
            return ""
        return text if all(word in text for word in _PROBE_WORD.findall(repr((messages, tools)))) else ""

    def _keeps_later_system(self) -> bool:
        second, third = Message("system", "probeSecond"), Message("system", "probeThird")
        return bool(self._probe([_SYSTEM, second, _QUESTION, _ANSWER, third, _FOLLOW_UP]))

    def _keeps_calls(self) -> bool:
        """Whether the template keeps earlier calls. Also finds if it wants arguments as JSON text."""
        for as_text in (False, True):
            self._arguments_as_text = as_text
            turn = self._probe(_CALLING).partition(_QUESTION.content)[2]
            # The wrong form comes out as Python's repr, or encoded twice.
            if self.dialect.blocks[0][0] in turn and not re.search(r"probeKey['\\]", turn):
                return True
        return False
