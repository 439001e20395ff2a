"""What the tracker, the rules and the stages know of the request's tools."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct

from weir_formats.schema.validation import Allowance, Finding, Validator, validator_for
from weir_formats.tool_names import ToolNames
from weir_formats.values.json_text import parsed

# What stands for a keyword where a call names a tool that may not be called.
_NAME = "name"
# Among the prepared schemas, the answer's. No tool has this name.
ANSWER = ""


class Function(Struct, frozen=True, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class DeclaredTools:
    """All of a request's choices share one, and with it the steps that their checks may take."""

    def __init__(
        self,
        declared: Iterable[Function] = (),
        offered: Iterable[Function] = (),
        required: bool = False,
        prepared: Mapping[str, bytes] | None = None,
        choices: int = 1,
    ) -> None:
        """`offered` are those that this turn may call, and with `required` it must call one.

        A schema that is not among the `prepared` is prepared on the thread that first needs it.
        """
        self.functions = {function.name: function for function in declared}
        self.allowance = allowance = Allowance(choices)
        ready = {name: Validator(partial(bytes, data), allowance) for name, data in (prepared or {}).items()}
        self.schemas = {
            name: ready.get(name) or validator_for(function.parameters, bool(function.strict), allowance)
            for name, function in self.functions.items()
        }
        # Where the answer's grammar is not enough.
        self.answer = ready.get(ANSWER)
        functions = list(offered)
        self.callable = ToolNames(function.name.encode() for function in functions)
        # The tools whose calls are written again if they fail their schemas.
        self.enforced = {
            function.name: function
            for function in functions
            if function.strict or (required and function.parameters)
        }

    def __bool__(self) -> bool:
        return bool(self.functions)

    def __contains__(self, name: bytes) -> bool:
        return name.decode(errors="replace") in self.functions

    def has_argument(self, name: bytes, key: bytes) -> bool:
        function = self.functions.get(name.decode(errors="replace"))
        properties = function and (function.parameters or {}).get("properties")
        return isinstance(properties, dict) and key.decode(errors="replace") in properties

    def field_of(self, name: str) -> str:
        return f"tools[{list(self.functions).index(name)}].function.parameters"

    def check(self, name: str, arguments: str) -> Finding:
        """Of a call with this JSON."""
        if name.encode() not in self.callable:
            return Finding(_NAME)
        return self.schemas[name].check_arguments(parsed(arguments), len(arguments))

    def accepts(self, name: str, arguments: str) -> bool:
        """Whether text that lacks a call's markers may count as this call."""
        return name.encode() in self.callable and not (
            name in self.enforced and self.check(name, arguments).fault
        )
