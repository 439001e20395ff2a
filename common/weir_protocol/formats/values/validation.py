"""Checks a call's arguments against its tool's schema."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from weir_protocol.errors import WeirError
from weir_protocol.formats.grammar.patterns import runnable
from weir_protocol.formats.grammar.schemas import check_references, rewritten
from weir_protocol.formats.values.schema import Schema, types_of, undeclared_key
from weir_protocol.formats.values.spellings import in_current_draft, with_habits_read

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

# What stands for a keyword where the arguments are no JSON object.
SYNTAX = "syntax"

# An object or a list that fails one of these may pass once it has more members.
_MORE_MAY_FIX = frozenset({"required", "minProperties", "minItems", "contains", "oneOfMultipleValid"})
_KEYWORDS = {"oneOfNotValid": "oneOf", "oneOfMultipleValid": "oneOf", "falseSchema": "false"}
# References can double the work at each level, so a check may follow only so many, and more for each byte.
_REFERENCES, _REFERENCES_A_BYTE = 1000, 2
_MOST_KEY_PATTERNS = 64
_PATTERN_BYTES, _PATTERN_BACKTRACKS = 1 << 20, 10_000
_METER, _PATTERN = "x-weir-meter", "x-weir-pattern"

Path = list[str | int]


class ToolSchema:
    """A tool's parameters. Where they list properties and say nothing of others, others are a fault."""

    def __init__(self, parameters: Schema | None, strict: bool = False) -> None:
        # A strict tool with no parameters takes no arguments.
        self._given = parameters or ({"additionalProperties": False} if strict else {})
        self._strict = strict
        self._references_left = 0
        self._key_patterns = 0
        # A check has had to skip some or all of the schema.
        self.unchecked = False

    @cached_property
    def schema(self) -> Schema:
        """In the current draft's words. One that is not strict may also use Python's names for types."""
        read = in_current_draft if self._strict else lambda part: in_current_draft(with_habits_read(part))
        schema: Schema = rewritten(self._given, read)
        return schema

    def check_well_formed(self) -> None:
        if isinstance(validator := self._validator, WeirError):
            raise validator
        if "object" not in types_of([self.schema], self.schema):
            raise WeirError("must describe an object")

    def fault(self, arguments: object, unfinished: bool = False) -> str | None:
        """The keyword that fails. With `unfinished`, the last member at each depth may yet get more."""
        if not isinstance(arguments, dict):
            return SYNTAX
        if undeclared_key(arguments, self.schema):
            return "additionalProperties"
        if isinstance(validator := self._validator, WeirError):
            self.unchecked = True
            return None
        self._references_left = _REFERENCES + _REFERENCES_A_BYTE * len(msgspec.json.encode(arguments))
        growing = _last_path(arguments) if unfinished else None
        error = next((e for e in validator.iter_errors(arguments) if not _may_pass(e, growing)), None)
        if error is None or self._references_left < 0:
            self.unchecked |= self._references_left < 0
            return None
        keyword = "pattern" if error.kind.name in ("custom", _PATTERN) else error.kind.name
        return _KEYWORDS.get(keyword, keyword)

    @cached_property
    def _validator(self) -> "Validator | WeirError":
        import jsonschema_rs

        try:
            text = msgspec.json.encode(self.schema)
            schema = self.schema
            if b'Ref"' in text or b'"$ref"' in text or b'"pattern' in text:
                check_references(schema)
                schema = json.loads(text, object_hook=self._bounded)
            return _compiled(schema, {_METER: _keyword(self._follow_reference), _PATTERN: _keyword(_matches)})
        except WeirError as error:
            return error
        except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError, ValueError) as error:
            return WeirError(f"is not a valid JSON schema: {str(error).partition(chr(10))[0][:300]}")

    def _bounded(self, part: Schema) -> Schema:
        """Each reference passes a meter, and a pattern is compiled only when a string meets it."""
        if isinstance(pattern := part.get("pattern"), str) and "type" in part:
            if self._strict:
                runnable(pattern)  # It raises if the pattern is malformed.
            part[_PATTERN] = part.pop("pattern")
        self._key_patterns += isinstance(part.get("pattern"), str)
        self._key_patterns += len(keys) if isinstance(keys := part.get("patternProperties"), dict) else 0
        if self._key_patterns > _MOST_KEY_PATTERNS:
            raise WeirError(f"has over {_MOST_KEY_PATTERNS} patterns of keys or of untyped values")
        for key in ("$ref", "$dynamicRef"):
            if isinstance(part.get(key), str) and isinstance(others := part.get("allOf", []), list):
                part["allOf"] = [*others, {"if": {_METER: True}, "then": {key: part.pop(key)}}]
        return part

    def _follow_reference(self, _: object, value: object) -> bool:
        self._references_left -= 1
        return self._references_left >= 0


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


def _matches(pattern: str, value: object) -> bool:
    return not isinstance(value, str) or _pattern(pattern).is_valid(value)


@lru_cache(maxsize=256)
def _pattern(pattern: str) -> "Validator":
    """As it is written, or else as the grammar reads it. One that neither can read matches anything."""
    with suppress(ValueError):
        return _compiled({"pattern": pattern})
    with suppress(ValueError, WeirError):
        return _compiled({"pattern": runnable(pattern)[0]})
    return _compiled({})


def _last_path(value: object) -> Path:
    path: Path = []
    while isinstance(value, dict | list) and value:
        path.append(step := next(reversed(value)) if isinstance(value, dict) else len(value) - 1)
        value = value[step]
    return path


def _may_pass(error: "ValidationError", growing: Path | None) -> bool:
    """Whether more members could end this fault. `growing` leads to the last one so far."""
    if growing is None or error.instance_path != growing[: len(error.instance_path)]:
        return False
    return error.kind.name in _MORE_MAY_FIX or any(
        all(_may_pass(each, growing) for each in errors) for errors in getattr(error.kind, "context", ())
    )
