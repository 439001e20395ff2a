"""The guards' names, and which of them act on a request."""

from typing import Literal, get_args

from msgspec import Struct

# The guards that can end a reply.
Guard = Literal[
    "tool_response",
    "think_skip",
    "tool_reopen_cap",
    "inter_tool_prose",
    "content_loop",
    "fuzzy_repetition",
    "in_think_tool_leak",
    "tool_call_cap",
    "suppress_streak",
    "semantic_loop",
    "line_loop",
]
# This one closes thinking, and the reply goes on.
GuardName = Guard | Literal["think_loop"]
GUARD_NAMES: tuple[str, ...] = (*get_args(Guard), "think_loop")
GuardLevel = Literal["safe", "eager"]


class ActiveGuards(Struct, frozen=True, omit_defaults=True):
    # None turns the loop guards off.
    level: GuardLevel | None = "safe"
    disabled: frozenset[str] = frozenset()

    def always(self, name: GuardName) -> bool:
        """For a guard that is not about loops, and so has no level."""
        return name not in self.disabled

    def at_any_level(self, name: GuardName) -> bool:
        return self.level is not None and name not in self.disabled

    def when_eager(self, name: GuardName) -> bool:
        return self.level == "eager" and name not in self.disabled
