"""What the tracker, the rules and the stages know of the request's tools."""

from weir_protocol.formats.tool_names import ToolNames
from weir_protocol.formats.values.json_text import parsed
from weir_protocol.formats.values.validation import ToolSchema
from weir_protocol.options import NamedTool, Options

# What stands for a keyword where a call names a tool that may not be called.
_NAME = "name"


class DeclaredTools:
    def __init__(self, options: Options) -> None:
        self.functions = {tool.function.name: tool.function for tool in options.tools}
        self.schemas = {name: function.parameters for name, function in self.functions.items()}
        named = options.tool_choice.function.name if isinstance(options.tool_choice, NamedTool) else None
        functions = [tool.function for tool in options.callable_tools if named in (None, tool.function.name)]
        self.callable = ToolNames(function.name.encode() for function in functions)
        # The tools whose calls are written again if they fail their schemas.
        self.enforced = {
            function.name: function
            for function in functions
            if function.strict or (options.call_required and function.parameters)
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
