"""Flattens the Responses API's custom and namespaced tools to plain functions, and maps calls back."""

from typing import Literal, NamedTuple

from msgspec import Struct

from weir.shim.api import Json, objects
from weir_protocol.errors import WeirError, checked
from weir_protocol.limits import check_count
from weir_protocol.options import Text
from weir_protocol.settings.limits import LimitSettings

# A custom tool takes free text, which travels as a function's only argument.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Named(Struct, kw_only=True):
    name: Text
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class InputFormat(Struct):
    definition: str | None = None


class Tool(Named):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None


class Namespace(Struct):
    name: Text
    tools: list[Json]
    description: str = ""


class AllowedTools(Struct):
    tools: list[Named]
    mode: Literal["auto", "required"] = "auto"


class Origin(NamedTuple):
    """A function as the client declared it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class Toolbox:
    def __init__(self, limits: LimitSettings) -> None:
        self._limits = limits
        # Each tool gets a copy of its namespace's name and description. This counts those characters.
        self._copied = 0
        # Keyed by the tool's path in the request, such as `tools[0]`.
        self._functions: dict[str, Json] = {}
        self._origins: dict[str, Origin] = {}
        # The tools that only their provider could run or define, which are left out.
        self.hosted: list[str] = []

    def add(self, tools: object, field: str, within: Namespace | None = None) -> None:
        for number, fields in enumerate(objects(tools, field)):
            where = f"{field}[{number}]"
            match fields.get("type"):
                case "function" | "custom" as kind:
                    self._add(checked(fields, Tool, where), kind == "custom", within, where)
                case "namespace" if within is None:
                    namespace = checked(fields, Namespace, where)
                    self.add(namespace.tools, f"{where}.tools", namespace)
                case str(hosted) if hosted != "namespace":
                    self.hosted.append(f"tool {hosted}")
                case other:
                    raise WeirError(f"{other!r} is not supported here", f"{where}.type")

    def options(self, choice: object, field_names: dict[str, str]) -> Json:
        """`tools` and `tool_choice` in the chat form."""
        functions = self._functions
        if isinstance(choice, dict):
            if choice.get("type") in ("function", "custom"):
                choice = {"function": {"name": checked(choice, Named, "tool_choice").flat_name}}
            elif choice.get("type") == "allowed_tools":
                allowed = checked(choice, AllowedTools, "tool_choice")
                kept = {tool.flat_name for tool in allowed.tools}
                functions = {where: f for where, f in functions.items() if f["name"] in kept}
                choice = allowed.mode
            else:
                raise WeirError(f"{choice.get('type')!r} is not supported", "tool_choice.type")
        field_names.update({f"tools[{number}].function": where for number, where in enumerate(functions)})
        return {"tools": [{"function": function} for function in functions.values()], "tool_choice": choice}

    def origin(self, flat_name: str) -> Origin:
        return self._origins.get(flat_name) or Origin(flat_name)

    def _add(self, tool: Tool, custom: bool, within: Namespace | None, where: str) -> None:
        check_count("tools", len(self._functions) + 1, "tools or more", self._limits, "max_tools")
        self._copied += len(within.name) + len(within.description) if within else 0
        check_count("tools", self._copied, "bytes once namespaces are spread", self._limits, "max_body_bytes")
        tool.namespace = within.name if within else None
        grammar = tool.format.definition if tool.format else None
        notes = (
            within.description if within else None,
            tool.description,
            grammar and f"`input` follows this grammar:\n{grammar}",
        )
        self._origins[tool.flat_name] = Origin(tool.name, tool.namespace, custom)
        self._functions[where] = {
            "name": tool.flat_name,
            "description": "\n\n".join(filter(None, notes)) or None,
            "parameters": _FREE_TEXT if custom else tool.parameters,
            "strict": custom or tool.strict,
        }
