"""What the tracker knows of the request's tools."""

from weir_protocol.formats.tool_names import ToolNames
from weir_protocol.options import NamedTool, Options


class DeclaredTools:
    def __init__(self, options: Options) -> None:
        self._functions = {tool.function.name.encode(): tool.function for tool in options.tools}
        named = options.tool_choice.function.name if isinstance(options.tool_choice, NamedTool) else None
        self._required = options.call_required
        self.callable = ToolNames(
            tool.function.name.encode()
            for tool in options.callable_tools
            if named in (None, tool.function.name)
        )
        # The tools whose calls count even without their markers. No grammar has checked such a call,
        # so it could not be promised to fit a strict schema.
        self.recoverable = ToolNames(name for name in self.callable if not self.is_enforced(name))
        self.schemas = {tool.function.name: tool.function.parameters for tool in options.tools}

    def __bool__(self) -> bool:
        return bool(self._functions)

    def __contains__(self, name: bytes) -> bool:
        return name in self._functions

    def is_strict(self, name: bytes) -> bool:
        return name in self._functions and bool(self._functions[name].strict)

    def is_enforced(self, name: bytes) -> bool:
        """Whether a grammar holds its arguments to its schema, as it does in any call that is forced."""
        function = self._functions.get(name)
        return bool(function and (function.strict or (self._required and function.parameters)))

    def has_argument(self, name: bytes, key: bytes) -> bool:
        schema = self._functions[name].parameters if name in self._functions else None
        properties = (schema or {}).get("properties")
        return isinstance(properties, dict) and key.decode(errors="replace") in properties
