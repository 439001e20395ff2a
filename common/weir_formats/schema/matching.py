"""Matches strings against a schema's patterns and formats. A match cannot be stopped, so it pays first."""

import math
import re
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from weir_formats.errors import SchemaError
from weir_formats.schema.patterns import TOKEN, runnable
from weir_formats.schema.steps import OutOfSteps, Steps

if TYPE_CHECKING:
    from jsonschema_rs import Validator

_COMPILED_BYTES = 1 << 20
# No pattern of that size has more states.
_MOST_STATES = 50_000
# At worst, the engine takes a step's time to move this many states on by one byte.
_STATES_A_STEP = 48
# A pattern that needs backtracking is allowed more of it only after less was not enough.
_BACKTRACKS = (32, 1024, 32768)
_NEEDS_BACKTRACKING = re.compile(r"\(\?(?:<?[=!]|>|P=)|\\[1-9k]|(?<!\\)[*+?]\+|\d\}\+")
# Subroutines, conditions and free spacing hide what a pattern costs.
_OPAQUE = re.compile(r"\\g|\(\?(?![:=!><]|P[<=]|[imsuU-]{1,6}[:)])")
_FOLDS_CASE = re.compile(r"\(\?[msuU]{0,4}i")
_UNICODE_CLASS = re.compile(r"\\[pP]")
_COUNTS = re.compile(r"\{[\d\s,]++\}")


class Unreadable(OutOfSteps):
    """No engine can compile the pattern."""


class Cost(NamedTuple):
    # In steps.
    to_compile: int
    # How many states a match may be in at once.
    states: int
    backtracks: bool
    # It looks around within a repeat, and so may read the string again from each place.
    rereads: bool


def cost_of(pattern: str) -> Cost:
    states, rereads, in_one_state = _measured(pattern)
    classes = len(_UNICODE_CLASS.findall(pattern))
    folded = classes + pattern.count("[") if _FOLDS_CASE.search(pattern) else 0
    to_compile = (
        200
        + 16 * len(pattern)
        + min(states * (400 if classes else 8), 12_000)
        + 400 * classes
        + 4000 * folded
    )
    return Cost(
        10**9 if _OPAQUE.search(pattern) else to_compile,
        min(states, len(pattern)) if in_one_state else states,
        bool(_NEEDS_BACKTRACKING.search(pattern)),
        rereads,
    )


def _measured(pattern: str) -> tuple[int, bool, bool]:
    """Its atoms with the repeats written out, `rereads`, and whether its one repeat has a fixed start."""
    # For each open group, its atoms so far and whether it looks around. Then the same of the last item.
    groups, last = [(0, False)], (0, False)
    rereads, repeats, simple = False, 0, pattern.startswith("^")
    for token in TOKEN.finditer(pattern):
        text, kind = token[0], token.lastgroup
        if (
            text in ("{", "[", "[]", "[^]")
            or (kind == "set" and "[" in text[1:])
            or (text == ")" and not groups[1:])
        ):
            # The engine may read this in another way, so any count may apply to all of it.
            counts = [
                max(map(int, re.findall(r"\d{1,9}", each)), default=1) for each in _COUNTS.findall(pattern)
            ]
            factor = 2 ** min(sum(math.log2(count or 1) for count in counts), 32)
            return min(int(len(pattern) * factor), _MOST_STATES), True, False
        simple &= text not in "(|" and kind != "look"
        if text == "(" or kind == "look":
            groups.append((0, kind == "look"))
            continue
        if kind == "count" or text in "*+?":
            times = max(map(int, re.findall(r"\d{1,9}", text)), default=1) or 1
            added = last[0] * (times - 1)
            repeats, rereads, last = (
                repeats + 1,
                rereads or (last[1] and text != "?"),
                (min(last[0] * times, _MOST_STATES), last[1]),
            )
        else:
            last = groups.pop() if text == ")" else (1, text[0] == "\\" and text[1:] in "123456789k")
            added = last[0]
        groups[-1] = min(groups[-1][0] + added, _MOST_STATES), groups[-1][1] or last[1]
    return max(sum(atoms for atoms, _ in groups), 1), rereads, simple and repeats <= 1


class Costs(dict[str, Cost]):
    """Works each out when it is first asked for."""

    def __missing__(self, pattern: str) -> Cost:
        return self.setdefault(pattern, cost_of(pattern))


class Patterns:
    """One schema's, each compiled when a string first meets it."""

    def __init__(self, costs: dict[str, Cost], steps: Steps) -> None:
        self._costs, self._steps = costs, steps
        self._compiled: dict[tuple[str, int], Validator | None] = {}

    def search(self, pattern: str, text: str) -> bool:
        import jsonschema_rs

        cost, length = self._costs[pattern], 1 + len(text) * (1 if text.isascii() else 4)
        for backtracks in _BACKTRACKS if cost.backtracks else (0,):
            runs = 1 + backtracks + length * (cost.rereads and cost.backtracks)
            self._steps.spend(8 + backtracks + runs * length * cost.states // _STATES_A_STEP)
            if (pattern, backtracks) not in self._compiled:
                self._steps.spend(cost.to_compile)
                self._compiled[pattern, backtracks] = _compiled(pattern, backtracks)
            if not (validator := self._compiled[pattern, backtracks]):
                raise Unreadable
            if not backtracks:
                return validator.is_valid(text)
            try:
                validator.validate(text)
            except jsonschema_rs.ValidationError as error:
                if not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Pattern):
                    continue
                return False
            return True
        raise OutOfSteps


def has_format(name: str, text: str) -> bool:
    return _format(name).is_valid(text)


@cache
def _format(name: str) -> "Validator":
    return _validator({"format": name}, validate_formats=True)


def _compiled(pattern: str, backtracks: int) -> "Validator | None":
    """As it is written, or else as the grammar spells it."""
    import jsonschema_rs

    options = (
        jsonschema_rs.FancyRegexOptions(backtracks, _COMPILED_BYTES)
        if backtracks
        else jsonschema_rs.RegexOptions(_COMPILED_BYTES)
    )
    with suppress(ValueError):
        return _validator({"pattern": pattern}, pattern_options=options)
    with suppress(ValueError, SchemaError):
        return _validator({"pattern": runnable(pattern, keep_assertions=True)[0]}, pattern_options=options)
    return None


def _validator(schema: dict[str, str], **options: Any) -> "Validator":
    # Imported here, so that the engine's GPU tests run on a machine without it.
    import jsonschema_rs

    return jsonschema_rs.Draft202012Validator(schema, **options)
