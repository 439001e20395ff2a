"""Finds the calls that a conversation's last two turns both made, with the same result."""

from itertools import groupby
from typing import Any

import msgspec

from weir_formats.values.json_text import call_digest, parsed


def repeated_calls(messages: list[Any]) -> frozenset[str]:
    """Their `call_digest`s."""
    turns: list[set[tuple[str, bytes]]] = []
    after: list[Any] = []
    for own, group in groupby(reversed(messages), key=lambda message: _field(message, "role") == "assistant"):
        if not own:
            after = [message for message in group if _field(message, "role") == "tool"][::-1]
        elif len(turns := [*turns, _answered(list(group)[::-1], after)]) == 2 or not turns[0]:
            break
    return frozenset(digest for digest, _ in turns[0] & turns[1]) if len(turns) == 2 else frozenset()


def _answered(turn: list[Any], results: list[Any]) -> set[tuple[str, bytes]]:
    """Each call with its result, which is found by its id or else by its place."""
    calls = [
        call for message in turn if isinstance(made := _field(message, "tool_calls"), list) for call in made
    ]
    by_id = {
        str(_field(result, "tool_call_id")): result for result in results if _field(result, "tool_call_id")
    }
    found = set()
    for at, call in enumerate(calls):
        function = _field(call, "function")
        arguments = _field(function, "arguments") or {}
        if result := by_id.get(str(_field(call, "id"))) or (len(results) == len(calls) and results[at]):
            digest = call_digest(
                _field(function, "name"), parsed(arguments) if isinstance(arguments, str) else arguments
            )
            found.add((digest, msgspec.json.encode(_field(result, "content"))))
    return found


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None
