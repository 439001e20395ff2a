"""The soak's requests. Each is generated from its number, with the checks that its reply must pass."""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jsonschema import Draft202012Validator  # type: ignore[import-untyped]

from weir import CallDelta, Delta

Json = dict[str, Any]
Check = Callable[[Delta], None]

CHAT_APIS = ("gRPC", "chat", "responses", "messages")
# The APIs that have `n`, and those that have stop strings.
_CHOICE_APIS = ("gRPC", "chat", "completions")
_STOP_APIS = (*_CHOICE_APIS, "messages")
_WORDS = ("river", "stone", "mill", "bridge", "heron", "flood", "gate", "café", "水", "🌊", "the", "of")
CALLS = {
    "hermes": '<tool_call>\n{"name": "note", "arguments": {"text": "TEXT"}}\n</tool_call>',
    "qwen3_xml": "<tool_call>\n<function=note>\n<parameter=text>\nTEXT\n</parameter>\n"
    "</function>\n</tool_call>",
    "glm47": "<tool_call>note<arg_key>text</arg_key><arg_value>TEXT</arg_value></tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="note">\n<parameter name="text">TEXT</parameter>\n'
    "</invoke>\n</minimax:tool_call>",
    "dsml": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="note">\n'
    '<｜DSML｜parameter name="text" string="true">TEXT'
    "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
}
_NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
# More than any request can finish before it is abandoned.
_ENDLESS = 1000


class WrongReply(Exception):
    pass


@dataclass
class Case:
    api: str
    messages: list[Json]
    # In the form of OpenAI's chat.
    options: Json
    # One for each choice.
    checks: Sequence[Check] = ()
    # The field that a refusal must name.
    refused: str = ""
    # If either is set, the client drops the request after that many seconds or chunks.
    seconds: float | None = None
    chunks: int | None = None
    # It may be answered, or refused for its cost.
    hostile: bool = False
    kind: str = field(init=False, default="")
    stream: bool = field(init=False, default=False)

    def check(self, choices: Sequence[Delta]) -> None:
        expect("refusal", "", self.refused)
        expect("choices", [choice.index for choice in choices], list(range(len(self.checks))))
        for choice, check in zip(choices, self.checks, strict=True):
            check(choice)


class Cases:
    """`alone` has the idle server's answer to each of the first few `seeded` requests.

    One request in `hostile_every` is of the next of the `hostile` kinds.
    """

    def __init__(
        self,
        alone: Sequence[Sequence[Delta]],
        hostile: Sequence[Callable[[int], Case]] = (),
        hostile_every: int = 1,
    ) -> None:
        self._alone, self._hostile, self._hostile_every = alone, hostile, hostile_every
        self._kinds: Mapping[Callable[[random.Random, int], Case], int] = {
            self.sampled: 6,
            replayed_text: 4,
            replayed_calls: 3,
            stop_string: 2,
            forced_call: 2,
            json_answer: 2,
            refused: 1,
        }

    def __getitem__(self, number: int) -> Case:
        chance = random.Random(number)
        [kind] = chance.choices(list(self._kinds), list(self._kinds.values()))
        if number % 5 == 4:
            kind = abandoned
        turn, place = divmod(number, self._hostile_every)
        if self._hostile and not place:
            make = self._hostile[turn % len(self._hostile)]
            case, name = make(number), make.__name__
        else:
            case, name = kind(chance, number), kind.__name__
        case.kind = name.replace("_", " ")
        case.stream = bool(case.chunks) or chance.random() < 0.65
        return case

    def sampled(self, chance: random.Random, number: int) -> Case:
        which = chance.randrange(len(self._alone))
        case = seeded(which)
        if case.api != "completions":
            case.api = chance.choice(CHAT_APIS if case.options["n"] == 1 else ("gRPC", "chat"))
        case.checks = [_same_as(choice) for choice in self._alone[which]]
        return case


def seeded(which: int) -> Case:
    """A request whose answer depends on its prompt and its seed alone."""
    chance = random.Random(f"seeded {which}")
    options = {"temperature": chance.choice([0, 1]), "seed": which, "max_tokens": chance.randint(1, 32)}
    api = "completions" if which % 5 == 0 else "gRPC"
    return Case(api, _conversation(chance, which), options | {"n": chance.choice([1, 1, 1, 3])})


def replayed_text(chance: random.Random, number: int) -> Case:
    api, text = chance.choice([*CHAT_APIS, "completions"]), _text(chance, number)
    n = chance.choice([1, 1, 2]) if api in _CHOICE_APIS else 1
    thought = "" if api == "completions" else chance.choice(["", _text(chance, number)])
    replay = {"text": f"<think>{thought}</think>{text}" if thought else text}
    expected = Delta(reasoning=thought, content=text, finish_reason="stop")
    return Case(api, _conversation(chance, number), {"replay": replay, "n": n}, [_same_as(expected)] * n)


def replayed_calls(chance: random.Random, number: int) -> Case:
    dialect = chance.choice(list(CALLS))
    texts = [f"{index} {_text(chance, number)}" for index in range(chance.choice([1, 1, 1, 2]))]
    replay = {"text": "\n".join(CALLS[dialect].replace("TEXT", text) for text in texts), "dialect": dialect}
    calls = [CallDelta(index=0, name="note", arguments=json.dumps({"text": text})) for text in texts]
    check = _same_as(Delta(calls=calls, finish_reason="tool_calls"))
    options = {"replay": replay, "tools": [tool_of(_NOTE, strict=False)]}
    return Case(chance.choice(CHAT_APIS), _conversation(chance, number), options, [check])


def stop_string(chance: random.Random, number: int) -> Case:
    text, stop = _text(chance, number), f"[end {number}]"
    options = {"replay": {"text": f"{text}{stop}{_words(chance, 20)}"}, "stop": ["never", stop]}
    check = _same_as(Delta(content=text, finish_reason="stop", stop_reason=stop))
    return Case(chance.choice(_STOP_APIS), _conversation(chance, number), options, [check])


def forced_call(chance: random.Random, number: int) -> Case:
    schema = _schema(number)

    def check(choice: Delta) -> None:
        expect("finish", choice.finish_reason, "tool_calls")
        expect("calls", [call.name for call in choice.calls], ["note"])
        _fits(choice.calls[0].arguments, schema)

    options = {
        "tools": [tool_of(schema, strict=True)],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    options |= {"seed": number, "max_tokens": 600}
    return Case(chance.choice(CHAT_APIS), _conversation(chance, number), options, [check])


def json_answer(chance: random.Random, number: int) -> Case:
    api, schema = chance.choice([*CHAT_APIS, "completions"]), _schema(number)
    n = chance.choice([1, 1, 2]) if api in _CHOICE_APIS else 1

    def check(choice: Delta) -> None:
        expect("finished", choice.finish_reason in ("stop", "length"), True)
        _fits(choice.content, schema)

    # At the lower limit, Weir has to close the JSON.
    options = {"response_format": format_of(schema), "max_tokens": chance.choice([12, 600]), "seed": number}
    return Case(api, _conversation(chance, number), options | {"n": n}, [check] * n)


def refused(chance: random.Random, number: int) -> Case:
    faults: dict[str, Json] = {
        "temperature": {"temperature": 9},
        "logit_bias": {"logit_bias": {str(10**6 + number): 1}},
        "format": {"response_format": format_of(_schema(number) | {"type": "strng"})},
    }
    name, options = chance.choice(list(faults.items()))
    return Case(chance.choice(CHAT_APIS), _conversation(chance, number), options, refused=name)


def abandoned(chance: random.Random, number: int) -> Case:
    """A request that the client drops during plain text, a call or a JSON answer, or before any output."""
    dialect = chance.choice(list(CALLS))
    call = {"text": CALLS[dialect].replace("TEXT", _words(chance, _ENDLESS // 2)), "dialect": dialect}
    items = {"type": "array", "items": {"enum": [number, *_WORDS]}, "minItems": _ENDLESS}
    ways: list[Json] = [
        {"ignore_eos": True},
        {"replay": call, "tools": [tool_of(_NOTE, strict=False)]},
        {"response_format": format_of({"type": "object", "properties": {"all": items}, "required": ["all"]})},
    ]
    api = chance.choice(CHAT_APIS)
    options = chance.choice(ways) | {"max_tokens": _ENDLESS, "guards": False}
    options["n"] = chance.choice([1, 1, 2]) if api in _CHOICE_APIS else 1
    if chance.random() < 0.5:
        return Case(api, _conversation(chance, number), options, chunks=chance.randint(1, 3))
    return Case(api, _conversation(chance, number), options, seconds=10 ** chance.uniform(-2.7, -0.8))


def _conversation(chance: random.Random, number: int) -> list[Json]:
    # One of eight openings, so that requests share blocks.
    opening = _words(random.Random(chance.randrange(8)), 16)
    return [{"role": "system", "content": opening}, {"role": "user", "content": _text(chance, number)}]


def _words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))


def _text(chance: random.Random, number: int) -> str:
    return f"Number {number} is {_words(chance, chance.randint(1, 5))}."


def _schema(number: int) -> Json:
    """A schema unique to this request, so that it must be compiled and no other request's answer fits it."""
    properties = {
        "id": {"const": number},
        "w": {"enum": list(_WORDS)},
        "n": {"type": "integer", "minimum": 1, "maximum": 500},
        "s": {"type": "string", "maxLength": 3},
    }
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def tool_of(schema: Json, strict: bool) -> Json:
    return {"type": "function", "function": {"name": "note", "parameters": schema, "strict": strict}}


def format_of(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _same_as(expected: Delta) -> Check:
    def check(choice: Delta) -> None:
        for name in ("reasoning", "content", "finish_reason", "stop_reason"):
            expect(name, getattr(choice, name), getattr(expected, name))
        expect("calls", _calls(choice), _calls(expected))

    return check


def _calls(choice: Delta) -> list[object]:
    return [(call.name, _parsed(call.arguments)) for call in choice.calls]


def _fits(text: str, schema: Json) -> None:
    for error in Draft202012Validator(schema).iter_errors(_parsed(text)):
        raise WrongReply(f"{text!r} does not fit its schema: {error.message}")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise WrongReply(f"{text!r} is not JSON") from None


def expect(name: str, found: object, right: object) -> None:
    if found != right:
        raise WrongReply(f"{name}: {found!r} instead of {right!r}")
