"""Checks a call's arguments against its tool's schema."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from weir_formats.errors import SchemaError
from weir_formats.schema.lookups import Schema, types_of, undeclared_key
from weir_formats.schema.patterns import runnable
from weir_formats.schema.schemas import check_references, rewritten
from weir_formats.schema.spellings import in_current_draft, with_habits_read

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

# What stands for a keyword where the arguments are no JSON object.
SYNTAX = "syntax"

# An object or a list that fails one of these may pass once it has more members.
_MORE_MAY_FIX = frozenset({"required", "minProperties", "minItems", "contains", "oneOfMultipleValid"})
_KEYWORDS = {"oneOfNotValid": "oneOf", "oneOfMultipleValid": "oneOf", "falseSchema": "false"}
# References can double the work at each level, so a check may follow only so many, and more for each byte.
_REFERENCES, _REFERENCES_A_BYTE = 1000, 2
# Each takes milliseconds to compile. A schema may have so many for keys, and a check may meet so many more.
_MOST_PATTERNS = 64
# Beside a keyword that combines schemas, each `unevaluated` one can double the work.
_MOST_UNEVALUATED = 8
_COMBINING = ("allOf", "anyOf", "oneOf", "if", "dependentSchemas")
# All faults are listed only if the schema's bytes times the arguments' values are no more than this.
_MOST_TO_LIST = 2_000_000
_PATTERN_BYTES, _PATTERN_BACKTRACKS = 1 << 20, 10_000
_METER, _PATTERN = "x-weir-meter", "x-weir-pattern"

Path = list[str | int]


class _Meter:
    """Bounds one check's work. It is apart from the validator, since a cycle through that is never freed."""

    def __init__(self) -> None:
        self.references_left = 0
        self.patterns_met: set[str] = set()

    @property
    def spent(self) -> bool:
        return self.references_left < 0 or len(self.patterns_met) > _MOST_PATTERNS

    def follow_reference(self, _: object, value: object) -> bool:
        self.references_left -= 1
        return self.references_left >= 0

    def matches(self, pattern: str, value: object) -> bool:
        if not isinstance(value, str):
            return True
        self.patterns_met.add(pattern)
        return len(self.patterns_met) > _MOST_PATTERNS or _pattern(pattern).is_valid(value)


class ToolSchema:
    """A tool's parameters. Where they list properties and say nothing of others, others are a fault."""

    def __init__(self, parameters: Schema | None, strict: bool = False) -> None:
        # A strict tool with no parameters takes no arguments.
        self._given = parameters or ({"additionalProperties": False} if strict else {})
        self._strict = strict
        self._meter = _Meter()
        self._key_patterns = self._unevaluated = self._bytes = 0
        # A check has had to skip some or all of the schema.
        self.unchecked = False

    @cached_property
    def schema(self) -> Schema:
        """In the current draft's words. One that is not strict may also use Python's names for types."""
        read = in_current_draft if self._strict else lambda part: in_current_draft(with_habits_read(part))
        schema: Schema = rewritten(self._given, read)
        return schema

    def check_well_formed(self) -> None:
        if isinstance(validator := self._validator, SchemaError):
            raise validator
        if "object" not in types_of([self.schema], self.schema):
            raise SchemaError("must describe an object")

    def fault(self, arguments: object, unfinished: bool = False) -> str | None:
        """The keyword that fails. With `unfinished`, the last member at each depth may yet get more."""
        if not isinstance(arguments, dict):
            return SYNTAX
        if undeclared := undeclared_key(arguments, self.schema):
            return "additionalProperties"
        self.unchecked |= undeclared is None
        if isinstance(validator := self._validator, SchemaError):
            self.unchecked = True
            return None
        meter = self._meter
        references = _REFERENCES + _REFERENCES_A_BYTE * len(msgspec.json.encode(arguments))
        meter.references_left, meter.patterns_met = references, set()
        error = _first_error(validator, arguments)
        # The library finds all errors before it gives any, and each holds a copy of its part of the schema.
        if error and unfinished and _may_pass(error, growing := _last_path(arguments)):
            meter.references_left = references
            if self._bytes * _count(arguments) <= _MOST_TO_LIST:
                error = next((e for e in validator.iter_errors(arguments) if not _may_pass(e, growing)), None)
        self.unchecked |= meter.spent
        if error is None or meter.spent:
            return None
        keyword = "pattern" if error.kind.name in ("custom", _PATTERN) else error.kind.name
        return _KEYWORDS.get(keyword, keyword)

    @cached_property
    def _validator(self) -> "Validator | SchemaError":
        import jsonschema_rs

        try:
            text = msgspec.json.encode(self.schema)
            schema, self._bytes = self.schema, len(text)
            if any(word in text for word in (b'Ref"', b'"$ref"', b'"pattern', b'"unevaluated')):
                check_references(schema)
                schema = json.loads(text, object_hook=self._bounded)
            own = {_METER: _keyword(self._meter.follow_reference), _PATTERN: _keyword(self._meter.matches)}
            return _compiled(schema, own)
        except SchemaError as error:
            return error
        except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError, ValueError) as error:
            return SchemaError(f"is not a valid JSON schema: {str(error).partition(chr(10))[0][:300]}")

    def _bounded(self, part: Schema) -> Schema:
        """Each reference passes a meter, and a pattern is compiled only when a string meets it."""
        if isinstance(pattern := part.get("pattern"), str) and "type" in part:
            if self._strict:
                runnable(pattern)  # It raises if the pattern is malformed.
            part[_PATTERN] = part.pop("pattern")
        self._key_patterns += isinstance(part.get("pattern"), str)
        self._key_patterns += len(keys) if isinstance(keys := part.get("patternProperties"), dict) else 0
        if self._key_patterns > _MOST_PATTERNS:
            raise SchemaError(f"has over {_MOST_PATTERNS} patterns of keys or of untyped values")
        for key in ("$ref", "$dynamicRef"):
            if isinstance(part.get(key), str) and isinstance(others := part.get("allOf", []), list):
                part["allOf"] = [*others, {"if": {_METER: True}, "then": {key: part.pop(key)}}]
        for key in ("unevaluatedProperties", "unevaluatedItems"):
            if key in part and not part.keys().isdisjoint(_COMBINING):
                self._unevaluated += 1
                if self._unevaluated > _MOST_UNEVALUATED:
                    self.unchecked = True
                    del part[key]
        return part


def call_fault(parameters: Schema | None, arguments: object) -> str | None:
    """The keyword that these arguments fail, if any."""
    return ToolSchema(parameters).fault(arguments)


def _compiled(schema: Schema, keywords: dict[str, Any] | None = None) -> "Validator":
    # Imported here, so that the engine's GPU tests run on a machine without it.
    import jsonschema_rs

    patterns = jsonschema_rs.FancyRegexOptions(_PATTERN_BACKTRACKS, _PATTERN_BYTES)
    return jsonschema_rs.Draft202012Validator(
        schema, validate_formats=True, pattern_options=patterns, keywords=keywords, offline=True
    )


class _Keyword:
    """A keyword of our own, in the form that the library asks for."""

    def __init__(self, holds: Callable[[Any, object], bool], value: object) -> None:
        self._holds, self._value = holds, value

    def validate(self, instance: object) -> None:
        if not self._holds(self._value, instance):
            raise ValueError


def _keyword(holds: Callable[[Any, object], bool]) -> Callable[[object, object, object], _Keyword]:
    return lambda parent, value, path: _Keyword(holds, value)


def _first_error(validator: "Validator", value: object) -> "ValidationError | None":
    import jsonschema_rs

    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        return error.with_traceback(None)  # The traceback would tie the caller's frame to itself.
    return None


def _count(value: object) -> int:
    """Of the values in it."""
    values = [value]
    for each in values:
        if isinstance(each, dict | list):
            values += each.values() if isinstance(each, dict) else each
    return len(values)


@lru_cache(maxsize=256)
def _pattern(pattern: str) -> "Validator":
    """As it is written, or else as the grammar reads it. One that neither can read matches anything."""
    with suppress(ValueError):
        return _compiled({"pattern": pattern})
    with suppress(ValueError, SchemaError):
        return _compiled({"pattern": runnable(pattern)[0]})
    return _compiled({})


def _last_path(value: object) -> Path:
    path: Path = []
    while isinstance(value, dict | list) and value:
        path.append(step := next(reversed(value)) if isinstance(value, dict) else len(value) - 1)
        value = value[step]
    return path


def _may_pass(error: "ValidationError", growing: Path) -> bool:
    """Whether more members could end this fault. `growing` leads to the last one so far."""
    if error.instance_path != growing[: len(error.instance_path)]:
        return False
    return error.kind.name in _MORE_MAY_FIX or any(
        all(_may_pass(each, growing) for each in errors) for errors in getattr(error.kind, "context", ())
    )
