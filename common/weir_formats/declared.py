"""What the tracker, the rules and the stages know of the request's tools."""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct

from weir_formats.schema.validation import ToolSchema
from weir_formats.tool_names import ToolNames
from weir_formats.values.json_text import parsed

# What stands for a keyword where a call names a tool that may not be called.
_NAME = "name"


class Function(Struct, frozen=True, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class DeclaredTools:
    def __init__(
        self, declared: Iterable[Function] = (), offered: Iterable[Function] = (), required: bool = False
    ) -> None:
        """`offered` are those that this turn may call, and with `required` it must call one."""
        self.functions = {function.name: function for function in declared}
        self.schemas = {name: function.parameters for name, function in self.functions.items()}
        functions = list(offered)
        self.callable = ToolNames(function.name.encode() for function in functions)
        # The tools whose calls are written again if they fail their schemas.
        self.enforced = {
            function.name: function
            for function in functions
            if function.strict or (required and function.parameters)
        }
        self._checked: dict[str, ToolSchema] = {}

    def __bool__(self) -> bool:
        return bool(self.functions)

    def __contains__(self, name: bytes) -> bool:
        return name.decode(errors="replace") in self.functions

    def has_argument(self, name: bytes, key: bytes) -> bool:
        properties = (self.schemas.get(name.decode(errors="replace")) or {}).get("properties")
        return isinstance(properties, dict) and key.decode(errors="replace") in properties

    def schema_of(self, name: str) -> ToolSchema:
        if name not in self._checked:
            function = self.functions[name]
            self._checked[name] = ToolSchema(function.parameters, bool(function.strict))
        return self._checked[name]

    def field_of(self, name: str) -> str:
        return f"tools[{list(self.functions).index(name)}].function.parameters"

    def fault(self, name: str, arguments: str) -> str | None:
        """The keyword that a call with this JSON fails, if any."""
        return self.schema_of(name).fault(parsed(arguments)) if name.encode() in self.callable else _NAME

    def accepts(self, name: str, arguments: str) -> bool:
        """Whether text that lacks a call's markers may count as this call."""
        return name.encode() in self.callable and not (name in self.enforced and self.fault(name, arguments))
