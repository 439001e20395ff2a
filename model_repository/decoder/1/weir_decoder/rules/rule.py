"""What a rule is, what it is given, and what it may decide."""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from weir_decoder.rules.output import Output
from weir_decoder.vocabulary import Vocabulary
from weir_engine.mask import Mask
from weir_protocol.frames import Cause
from weir_protocol.guards import ActiveGuards, Guard
from weir_protocol.options import Options
from weir_protocol.settings.rules import RuleSettings

UNLIMITED = sys.maxsize


@dataclass(frozen=True, slots=True)
class RuleSetup:
    output: Output
    options: Options
    vocabulary: Vocabulary
    settings: RuleSettings
    # The request's, clamped to the room in the context.
    max_tokens: int
    guards: ActiveGuards
    # The tokens that end the turn.
    stops: frozenset[int]

    def singles(self, *markers: str) -> frozenset[int]:
        """Those of these markers that are one token, and so can be masked."""
        return frozenset(t for marker in markers if (t := self.vocabulary.single(marker)) is not None)


@dataclass(frozen=True, slots=True)
class Stop:
    """End the turn after `offset` bytes, or after all of them and the `closing` tokens."""

    cause: Cause
    offset: int | None = None
    closing: tuple[int, ...] = ()
    # Withheld tokens past the offset are not sent.
    drop: bool = False


@dataclass(frozen=True, slots=True)
class Loop:
    """Roll back into the withheld tokens. Failing that, drop them and end the turn."""

    guard: Guard


@dataclass(frozen=True, slots=True)
class Retry:
    """Sample again from `index`, where this rule began to withhold, with the token there banned."""

    index: int
    reason: str


@dataclass(frozen=True, slots=True)
class Rewrite:
    """Go back to `index`, call `begin`, and take the same tokens again up to the first that is refused."""

    index: int
    begin: Callable[[], None]


@dataclass(frozen=True, slots=True)
class GoOn:
    """Ignore this EOS. The rule has arranged what comes in its place."""

    reason: str


@dataclass(frozen=True, slots=True)
class Wait:
    """Take no token until another thread has done this work. `then` makes a verdict of its result."""

    work: Future[Any]
    then: Callable[[Any], "Verdict | None"]


Verdict = Stop | Loop | Retry | Rewrite | GoOn | Wait


class Rule:
    """A rule rebinds its fields and never changes a value in place, so a shallow copy saves it."""

    # The index of the first token that it withholds while awake. A rollback can return to an index only
    # if it was set here before that token was sampled.
    withhold_from: int | None = None
    # Tokens that must come next, in a replay too.
    forced_tokens: tuple[int, ...] = ()
    # What an `overruled` says when it makes the model write something else. The request's own bans have none.
    reason = ""

    def __init__(self, setup: RuleSetup) -> None:
        self.setup = setup
        self.output = setup.output
        self.tracker = setup.output.tracker
        self.settings = setup.settings

    def may_mask(self) -> bool:
        """Whether `mask` or `suppresses_eos` may have something to say. Asked after each marker."""
        return True

    def mask(self) -> Mask | None:
        """What it allows the next token to be."""
        return None

    @property
    def masks_first(self) -> bool:
        """Whether its mask applies to the first draw, and not only after a refusal."""
        return not self.reason

    def refuses(self, token: int, data: bytes) -> bool:
        mask = self.mask()
        return mask is not None and not mask.allows(token)

    def suppresses_eos(self) -> bool:
        return False

    def see_eos(self) -> Verdict | None:
        """Judge the model's EOS, which ends the turn unless there is a verdict."""
        return None

    def awake(self) -> bool:
        """Whether to see every token, or only those that complete a marker. Asked after each marker."""
        return False

    def quiet_for(self) -> int:
        """How many tokens of plain text it need not see, though awake. Asked after each that it sees."""
        return 0

    def see(self) -> Verdict | None:
        """Judge the output's newest token."""
        return None

    def save(self) -> dict[str, Any]:
        return vars(self).copy()

    def restore(self, state: dict[str, Any]) -> None:
        self.__dict__ = state.copy()
