"""What a reply is worth. It uses none of Weir's own checking, which is what is being measured."""

import json
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft202012Validator  # type: ignore[import-untyped]

from bench.calls.question import Call, Json, Question

_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "unevaluatedProperties"}


@dataclass(frozen=True)
class Verdict:
    # None where the arguments of any call are no JSON object.
    calls: list[Call] | None
    right: bool = False
    # Why a call cannot be used, if one cannot.
    fault: str = ""
    # The reply says that it has such a call, or that it was cut.
    reported: bool = False
    # A call's markup was left in the answer.
    markup: bool = False
    error: str = ""

    @property
    def valid(self) -> bool:
        return bool(self.calls) and not self.fault


def judge(question: Question, reply: Json) -> Verdict:
    if "error" in reply:
        return Verdict(None, error=str(reply["error"]))
    [choice] = reply["choices"]
    message = choice["message"]
    calls = _decoded([call["function"] for call in message.get("tool_calls") or ()])
    names = {each["name"] for each in choice.get("interventions") or ()}
    return Verdict(
        calls,
        # As on the leaderboard, calls that cannot be decoded are no calls.
        right=question.is_right(calls or []),
        fault="not JSON" if calls is None else _fault(question.functions, calls),
        reported="call_invalid" in names or choice["finish_reason"] == "length",
        markup="tool_call>" in (message.get("content") or ""),
    )


def _decoded(functions: list[Json]) -> list[Call] | None:
    try:
        calls = [(each["name"], json.loads(each["arguments"], parse_constant=int)) for each in functions]
    except (ValueError, TypeError):
        return None
    return calls if all(isinstance(arguments, dict) for _, arguments in calls) else None


def _fault(functions: list[Json], calls: list[Call]) -> str:
    schemas = {function["name"]: function["parameters"] for function in functions}
    for name, arguments in calls:
        if name not in schemas:
            return "unknown tool"
        for error in Draft202012Validator(_closed(schemas[name])).iter_errors(arguments):
            return str(error.validator)
    return ""


def _closed(schema: Json) -> Json:
    """An object that lists properties, and says nothing of others, takes no others."""
    inner: dict[str, Any] = {"items": _closed(schema["items"])} if "items" in schema else {}
    if listed := schema.get("properties"):
        inner["properties"] = {key: _closed(each) for key, each in listed.items()}
        if not schema.keys() & _OPEN_KEYWORDS:
            inner["additionalProperties"] = False
    return schema | inner
