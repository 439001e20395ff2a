"""A request of the benchmark, with its own judge of what is right."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]
# A tool's name and its arguments.
Call = tuple[str, Json]
# Develop on `tune`. Figures are reported on `test`, which has none of its questions.
Split = Literal["tune", "test"]

_MAX_TOKENS = 256


@dataclass(frozen=True)
class Question:
    id: str
    # The row of the report that counts it.
    group: str
    messages: list[Json]
    functions: list[Json]
    is_right: Callable[[list[Call]], bool]

    def body(self, strict: bool = False) -> Json:
        marked = {"strict": True} if strict else {}
        return {
            "messages": self.messages,
            "tools": [{"type": "function", "function": function | marked} for function in self.functions],
            "temperature": 0,
            "max_tokens": _MAX_TOKENS,
            "return_token_ids": True,
        }
