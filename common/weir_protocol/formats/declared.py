"""What the tracker knows of the request's tools."""

from bisect import bisect_left
from functools import cached_property

from weir_protocol.options import NamedTool, Options


class DeclaredTools:
    def __init__(self, options: Options) -> None:
        self._functions = {tool.function.name.encode(): tool.function for tool in options.tools}
        named = options.tool_choice.function.name if isinstance(options.tool_choice, NamedTool) else None
        # The tools whose calls count even without their markers. No grammar has checked such a call,
        # so it could not be promised to fit a strict schema.
        self.recoverable = frozenset(
            tool.function.name.encode()
            for tool in options.callable_tools
            if not tool.function.strict and named in (None, tool.function.name)
        )

    def __bool__(self) -> bool:
        return bool(self._functions)

    def __contains__(self, name: bytes) -> bool:
        return name in self._functions

    def is_strict(self, name: bytes) -> bool:
        return name in self._functions and bool(self._functions[name].strict)

    def has_argument(self, name: bytes, key: bytes) -> bool:
        schema = self._functions[name].parameters if name in self._functions else None
        properties = (schema or {}).get("properties")
        return isinstance(properties, dict) and key.decode(errors="replace") in properties

    def starts_a_name(self, start: bytes) -> bool:
        """Whether a recoverable tool's name begins with these bytes."""
        at = bisect_left(self._sorted, start)
        return at < len(self._sorted) and self._sorted[at].startswith(start)

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self.recoverable)
