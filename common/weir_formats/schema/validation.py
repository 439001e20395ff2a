"""Checks what a model wrote against a prepared schema, on a thread that other streams need too."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from weir_formats.schema.checks import Check
from weir_formats.schema.keywords import Schema
from weir_formats.schema.matching import Patterns
from weir_formats.schema.nodes import FIRST
from weir_formats.schema.outlines import ROOT
from weir_formats.schema.prepared import Prepared, decode, prepared
from weir_formats.schema.shapes import Shape
from weir_formats.schema.steps import OutOfSteps, Steps
from weir_formats.values.json_text import compact_json

# What stands for a keyword where the arguments are no JSON object.
SYNTAX = "syntax"

# A step is some tenths of a microsecond. A request starts with the first, and can save up the second.
FREE_STEPS, MOST_STEPS = 150_000, 500_000
STEPS_A_CHECK, STEPS_A_CHARACTER = 256, 32


class Allowance(Steps):
    """The steps that all of one request's checks may take, which grow only with its output."""

    def __init__(self, choices: int = 1) -> None:
        super().__init__(FREE_STEPS)
        # The choices may all end their calls at once.
        self._most_earned = MOST_STEPS // choices

    def earn(self, characters: int) -> None:
        earned = min(STEPS_A_CHECK + STEPS_A_CHARACTER * characters, self._most_earned)
        self.left = min(self.left + earned, MOST_STEPS)


class Finding(NamedTuple):
    # The keyword that fails, if any does.
    fault: str | None = None
    # Some or all of the schema had to be skipped.
    unchecked: bool = False
    # Some value matches several alternatives of a `oneOf`.
    ambiguous: bool = False


class Validator:
    """`load` gives a prepared schema's bytes, which are decoded only once the model has used the schema."""

    def __init__(self, load: Callable[[], bytes], allowance: Allowance) -> None:
        self._load, self._allowance = load, allowance

    @cached_property
    def shape(self) -> Shape:
        return Shape(self._prepared.outlines, ROOT, self._search)

    def check_value(self, value: object, characters: int) -> Finding:
        self._allowance.earn(characters)
        return self._checked(value, False)

    def check_arguments(self, arguments: object, characters: int, unfinished: bool = False) -> Finding:
        """Where an object lists properties and says nothing of others, others are a fault.

        With `unfinished`, the last member at each depth may yet get more.
        """
        if not isinstance(arguments, dict):
            return Finding(SYNTAX)
        self._allowance.earn(characters)
        if undeclared := self.has_undeclared_key(arguments):
            return Finding("additionalProperties")
        found = self._checked(arguments, unfinished)
        return found._replace(unchecked=True) if undeclared is None else found

    def has_undeclared_key(self, arguments: Schema) -> bool | None:
        """None if that takes too long to find out."""
        try:
            return self.shape.has_undeclared_key(arguments, self._allowance)
        except OutOfSteps:
            return None

    def _checked(self, value: object, unfinished: bool) -> Finding:
        if not (nodes := self._prepared.nodes):
            return Finding(unchecked=True)
        check = Check(nodes, self._allowance, self._search)
        try:
            fault = check.fault(FIRST, value, unfinished)
        except (OutOfSteps, RecursionError):
            return Finding(unchecked=True)
        if check.skipped and check.negated:
            return Finding(unchecked=True)
        return Finding(fault, check.skipped, check.ambiguous)

    @cached_property
    def _prepared(self) -> Prepared:
        return decode(self._load())

    @cached_property
    def _search(self) -> Callable[[str, str], bool]:
        return Patterns(self._prepared.costs, self._allowance).search


def validator_for(
    parameters: Schema | None, strict: bool = False, allowance: Allowance | None = None
) -> Validator:
    """For a caller that holds up nobody, since the schema is prepared on its thread."""
    return Validator(partial(_data, parameters, strict), allowance or Allowance())


def _data(parameters: Schema | None, strict: bool) -> bytes:
    return prepared(parameters, strict).data


def call_fault(parameters: Schema | None, arguments: object) -> str | None:
    """The keyword that these arguments fail, if any."""
    return validator_for(parameters).check_arguments(arguments, len(compact_json(arguments))).fault
