"""Refuses a request that is past a limit, before any work is spent on it."""

import msgspec

from weir_protocol.errors import WeirError
from weir_protocol.request import Request
from weir_protocol.settings.limits import LimitSettings


def check_size(size: int, most: int) -> None:
    if size > most:
        raise WeirError(f"the request is over the limit of {most:,} bytes (max_body_bytes)", code="too_large")


def check_request(request: Request, limits: LimitSettings) -> None:
    options = request.options

    def check(field: str, count: int, unit: str, setting: str) -> None:
        if count > (most := getattr(limits, setting)):
            raise WeirError(f"has {count:,} {unit}, over the limit of {most:,} ({setting})", field)

    check("messages", len(request.messages or ()), "messages", "max_messages")
    check("n", options.n, "choices", "max_choices")
    check("stop", len(options.stop), "strings", "max_stop_strings")
    check("stop", max(map(len, options.stop), default=0), "characters in one string", "max_stop_length")
    check("stop_token_ids", len(options.stop_token_ids), "ids", "max_stop_strings")
    check("tools", len(options.tools), "tools", "max_tools")
    schemas = {
        f"tools[{at}].function.parameters": tool.function.parameters for at, tool in enumerate(options.tools)
    }
    if options.response_format and options.response_format.json_schema:
        schemas["response_format.json_schema.schema"] = options.response_format.json_schema.schema
    for field, schema in schemas.items():
        if deeper_than(schema, most := limits.max_schema_depth):
            raise WeirError(f"is nested deeper than the limit of {most} levels (max_schema_depth)", field)
        check(field, len(msgspec.json.encode(schema)), "bytes", "max_schema_bytes")


def deeper_than(value: object, levels: int) -> bool:
    """Whether this JSON value has more levels of objects and lists."""
    level = [value]
    for _ in range(levels + 1):
        nests = [item for item in level if isinstance(item, (dict, list))]
        if not nests:
            return False
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]
    return True
