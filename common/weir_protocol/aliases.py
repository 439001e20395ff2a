"""Other ways in which clients write the options, turned into the options' own fields."""

from collections.abc import Mapping
from typing import Any

from weir_protocol.errors import WeirError, checked, parse_json

# PHP and Lua write an empty object as an empty list.
_OBJECTS = frozenset(
    {"logit_bias", "chat_template_kwargs", "stream_options", "metadata", "parameters", "input_schema"}
)
_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")
_CONSTRAINT_OPTIONS = (
    "structural_tag",
    "disable_any_whitespace",
    "disable_additional_properties",
    "disable_fallback",
    "whitespace_pattern",
)
# vLLM's older names for the constraints.
GUIDED = {f"guided_{name}": name for name in _CONSTRAINTS}
_UNSET = {"max_tokens": -1, "max_completion_tokens": -1, "seed": -1}
_TOOL_TYPES = ("function", "custom")


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {} if name in _OBJECTS and value == [] else value
        for name, value in fields.items()
        if value is not None
    }


def with_usual_spelling(given: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if name not in _UNSET or value != _UNSET[name]}
    if given.get("tool_choice") == "any":
        given["tool_choice"] = "required"
    if isinstance(tools := given.get("tools"), list):
        given["tools"] = [tidied_tool(tool) for tool in tools if not is_hosted(tool)]
        hosted = [f"tool {tool['type']}" for tool in tools if is_hosted(tool)]
        given["left_out"] = [*checked(given.get("left_out", ()), list[str], "left_out"), *hosted]
    return given | _constraint(given)


def is_hosted(tool: object) -> bool:
    """Whether another provider's server would run it."""
    kind = tool.get("type") if isinstance(tool, dict) and "function" not in tool else None
    return isinstance(kind, str) and kind not in _TOOL_TYPES


def tidied_tool(tool: object) -> object:
    if isinstance(tool, dict) and isinstance(function := tool.get("function"), dict):
        return without_nulls(tool) | {"function": without_nulls(function)}
    return tool


def _check_constraints(fields: dict[str, Any]) -> None:
    """A constraint that is passed over would leave the answer free."""
    for name, value in without_nulls(fields).items():
        # vLLM's own class has private fields, which a client may send with the rest.
        if name not in (*_CONSTRAINTS, *_CONSTRAINT_OPTIONS) and not name.startswith("_"):
            raise WeirError(f"has {name!r}, which is none of {', '.join(_CONSTRAINTS)}", "structured_outputs")
        if name == "choice" and value in ([], ()):
            raise WeirError("has nothing to choose from", "structured_outputs.choice")


def _constraint(given: dict[str, Any]) -> dict[str, Any]:
    """vLLM's `structured_outputs` and `guided_*`. JSON becomes a `response_format`."""
    fields = {name: given[old] for old, name in GUIDED.items() if old in given}
    fields |= checked(given.get("structured_outputs") or {}, dict[str, Any], "structured_outputs")
    if fields.get("structural_tag"):
        raise WeirError("is not supported: use tools", "structured_outputs.structural_tag")
    _check_constraints(fields)
    wanted = {name: fields[name] for name in _CONSTRAINTS if fields.get(name) not in (None, False, "", [])}
    kind = (
        given.get("response_format", {}).get("type")
        if isinstance(given.get("response_format"), dict)
        else None
    )
    if wanted and len(wanted) + (kind == "json_schema") > 1:
        raise WeirError(
            "takes only one of json, regex, choice, grammar and a response_format's schema",
            "structured_outputs",
        )
    if (schema := wanted.pop("json", None)) is not None:
        schema = parse_json(schema, "structured_outputs.json") if isinstance(schema, str) else schema
        schema = checked(schema, dict[str, Any], "structured_outputs.json")
        return {
            "structured_outputs": None,
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        }
    if checked(wanted.pop("json_object", False), bool, "structured_outputs.json_object"):
        return {"structured_outputs": None, "response_format": {"type": "json_object"}}
    return {"structured_outputs": wanted, "response_format": None} if wanted else {"structured_outputs": None}
