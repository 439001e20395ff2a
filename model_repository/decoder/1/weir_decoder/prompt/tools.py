"""Gives a template the tools in a form that it prints.

What it would drop is said in another way if there is one, and otherwise as JSON in the nearest description.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from weir_decoder.prompt.escaping import INVISIBLE, new_sentinel
from weir_decoder.prompt.probes import quoted_words
from weir_decoder.prompt.references import inlined
from weir_decoder.prompt.schema_probes import Fate, Path, SchemaProbes
from weir_decoder.prompt.template import Template
from weir_formats.arguments.syntax import as_json
from weir_formats.schema.keywords import Schema, rewritten, without
from weir_protocol.options import Tool

# Appended to a tool's name, to find it in the template's output.
TRACER = new_sentinel()

_REFERENCES = ("$ref", "$defs", "definitions")
# These say nothing of what to write.
_LABELS = ("title", "$schema", "$id", "$comment")
_VACUOUS: tuple[tuple[str, object], ...] = (
    ("additionalProperties", False),
    ("additionalProperties", True),
    ("additionalProperties", {}),
    ("description", ""),
    ("description", None),
    ("items", {}),
    ("nullable", False),
    ("properties", {}),
    ("properties", []),
    ("required", []),
)


class Offer(NamedTuple):
    # As they were sent, and as the template is to get them. It gets none if it shows none.
    sent: list[dict[str, Any]]
    fitted: list[dict[str, Any]]
    # What the template shows in no form.
    left_out: list[str]


class ToolFitter:
    """Safe to share between threads. With `shows_definitions`, the template follows a `$ref` itself."""

    def __init__(self, template: Template, shows_definitions: bool) -> None:
        self._probes, self._shows_definitions = SchemaProbes(template), shows_definitions
        self.verbatim = self._probes.verbatim
        self._quoted = quoted_words(template.source)

    def offer(self, tools: Sequence[Tool], shows_tools: bool) -> Offer:
        # `strict` is an order to the server, and must not change what the model writes.
        functions = [replace(tool, function=replace(tool.function, strict=None)) for tool in tools]
        sent, left_out = msgspec.to_builtins(functions), list[str]()
        if self.verbatim or not shows_tools:
            return Offer(sent, sent if shows_tools else [], left_out)
        fitted = [tool | {"function": self._function(tool["function"], left_out)} for tool in sent]
        return Offer(sent, fitted, left_out)

    def _function(self, function: dict[str, Any], left_out: list[str]) -> dict[str, Any]:
        description, lost = function.get("description", ""), Schema()
        if schema := function.get("parameters"):
            schema, lost = self._fitted(schema if self._shows_definitions else inlined(schema), ())
            function = function | {"parameters": schema}
        # Arguments are always an object, and Pydantic repeats the description.
        known = ("type", "object"), ("description", description)
        lost = {key: value for key, value in lost.items() if (key, value) not in known}
        if not self._probes.shows_description:
            left_out += ["tool description"] if description else []
            left_out += (f"schema {keyword}" for keyword in _keywords(lost))
        elif lost:
            function = function | {"description": _noted(description, "Parameters", lost)}
        return function

    def _fitted(self, part: Schema, path: Path) -> tuple[Schema, Schema]:
        """The part for the template, and what of it only a description further up can show."""
        if (unshown := self._unshown(part, path)) and (plainer := _plainer(part)) != part:
            return self._fitted(plainer, path)
        # Null as the default says no more than that the value may be left out.
        lost = {key: part[key] for key in unshown if (key, part[key]) != ("default", None)}
        fitted = {key: value for key, value in part.items() if unshown.get(key) is not Fate.REFUSED}
        if isinstance(items := part.get("items"), dict) and "items" not in lost:
            fitted["items"], below = self._fitted(items, (*path, "items"))
            lost |= {"items": below} if below else {}
        if isinstance(part.get("properties"), dict) and "properties" not in lost:
            members, below = self._members(part, path)
            fitted |= members
            lost |= {"properties": below} if below else {}
        if lost and path and isinstance(description := part.get("description") or "", str):
            described = fitted | {"description": _noted(description, "Schema", lost)}
            if self._probes.fate(path, described, "description") is Fate.SHOWN:
                return described, {}
        return fitted, lost

    def _members(self, part: Schema, path: Path) -> tuple[Schema, Schema]:
        """An object's `properties` and `required`, and what is lost of each property."""
        members: Schema = {"properties": {}}
        lost: Schema = {}
        for name, member in part["properties"].items():
            fitted, below = (
                self._fitted(member, (*path, "properties")) if isinstance(member, dict) else (member, {})
            )
            members["properties"][self._disguised(name)] = fitted
            lost |= {name: below} if below else {}
        if isinstance(required := part.get("required"), list):
            members["required"] = [
                self._disguised(name) if isinstance(name, str) else name for name in required
            ]
        return members, lost

    def _disguised(self, name: str) -> str:
        """A template may skip an argument with a name like `description`."""
        return name + INVISIBLE if name in self._quoted else name

    def _unshown(self, part: Schema, path: Path) -> dict[str, Fate]:
        skipped: tuple[str, ...] = (*_LABELS, *_REFERENCES) if self._shows_definitions else _LABELS
        # A template may take the type from what the part holds.
        if part.get("type") in ("object", "array") and part.keys() & {"properties", "items"}:
            skipped += ("type",)
        return {
            keyword: fate
            for keyword, value in part.items()
            if keyword not in skipped
            and (keyword, value) not in _VACUOUS
            and (fate := self._probes.fate(path, part, keyword)) is not Fate.SHOWN
        }


def traced(tools: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """With `TRACER` in a name, and then with the optional fields that some templates cannot do without."""
    functions = [dict(tool["function"]) for tool in tools]
    functions[-1]["name"] += TRACER
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    whole = [{"name": function["name"]} | empty | function for function in functions]
    for given in [functions] if whole == functions else [functions, whole]:
        yield [tool | {"function": function} for tool, function in zip(tools, given, strict=True)]


def _plainer(part: Schema) -> Schema:
    """The same meaning, one step nearer to the keywords that every template knows."""
    for keyword in ("anyOf", "oneOf", "allOf"):
        only, nullable = _sole(part.get(keyword), {"type": "null"})
        if isinstance(only, dict) and (merged := _merged(without(part, keyword), only)) is not None:
            return merged | nullable
    only, nullable = _sole(part.get("type"), "null")
    if isinstance(only, str):
        return part | {"type": only} | nullable
    if "const" in part and "enum" not in part:
        return without(part, "const") | {"enum": [part["const"]]}
    if "type" not in part:
        if isinstance(values := part.get("enum"), list) and all(isinstance(each, str) for each in values):
            return part | {"type": "string"}
        if "properties" in part or "items" in part:
            return part | {"type": "object" if "properties" in part else "array"}
    # A template may take the keywords of an object with no properties for its properties.
    return part | {"properties": {}} if part.get("type") == "object" and "properties" not in part else part


def _sole(choices: object, null: object) -> tuple[object, Schema]:
    """The only choice beside `null`, if there is just one, and the keywords that allow null instead."""
    others = [each for each in choices if each != null] if isinstance(choices, list) else []
    return others[0] if len(others) == 1 else None, {} if others == choices else {"nullable": True}


def _merged(outer: Schema, inner: Schema) -> Schema | None:
    """None if they differ in a keyword that both have."""
    if any(outer[key] != inner[key] for key in (outer.keys() & inner.keys()) - {"description", *_LABELS}):
        return None
    texts = dict.fromkeys(str(each["description"]) for each in (outer, inner) if each.get("description"))
    return inner | outer | ({"description": " ".join(texts)} if texts else {})


def _noted(description: str, label: str, lost: Schema) -> str:
    return (
        f"{description} ({label}: {as_json(rewritten(lost, lambda part: without(part, *_LABELS)))})".lstrip()
    )


def _keywords(lost: Schema) -> Iterator[str]:
    for keyword, value in lost.items():
        if keyword == "properties" and isinstance(value, dict):
            yield from (
                each for member in value.values() if isinstance(member, dict) for each in _keywords(member)
            )
        else:
            yield keyword
