"""Times llguidance's matchers while they run, and fails one that would hold up the other streams."""

import time
from collections import deque
from itertools import count
from typing import Any

from llguidance import LLMatcher

from weir_decoder.grammar.work import GrammarWork
from weir_decoder.workers.jobs import Host, Limit, OverLimit
from weir_protocol.errors import WeirError

# All in seconds of CPU time. What one grammar's choices may take of one step of the engine, and what they may
# take once all grammars together have had `_BUSY_STEP`. Both are above the time at which the engine's
# sequences start to take turns, so that many honest ones slow down and do not fail.
_STEP, _SHARE_OF_BUSY_STEP, _BUSY_STEP = 0.55, 0.05, 0.7
# Once they have had this much, nothing more is drafted in that step.
_DRAFTING = 0.05
# What a call to a host costs both processes, beside the call itself.
_ROUND_TRIP = 0.00004
# What one matcher may take on average for a mask and for any other call, and how far it may get ahead.
_MASK, _OTHER, _AHEAD = 0.01, 0.003, 0.5
# In this process, a longer text is fed in parts, so that the meter can stop it.
_BYTES_A_CALL = 32
_HOSTED_CALL = Limit("it", "follow", 0.2, "", 0)
_TOO_SLOW = "it is too slow to follow; make it smaller or less ambiguous, or ask for fewer choices"

_numbers = count()


class StepBudget:
    """What each grammar has taken of the engine's current step."""

    def __init__(self) -> None:
        self._spent: dict[object, float] = {}
        self._total = 0.0

    def start_step(self) -> None:
        self._spent.clear()
        self._total = 0.0

    def charge(self, grammar: object, seconds: float) -> None:
        self._spent[grammar] = self._spent.get(grammar, 0.0) + seconds
        self._total += seconds

    @property
    def may_draft(self) -> bool:
        return self._total < _DRAFTING

    def is_spent(self, grammar: object) -> bool:
        return self._spent.get(grammar, 0.0) > (_STEP if self._total < _BUSY_STEP else _SHARE_OF_BUSY_STEP)


class MeteredMatcher:
    """The methods of an `LLMatcher` that Weir uses. Like one, it keeps its first error and never raises."""

    def __init__(self, budget: StepBudget, grammar: object) -> None:
        self._budget, self._grammar = budget, grammar
        self._ahead = 0.0
        self._error = ""

    @property
    def may_draft(self) -> bool:
        return self._budget.may_draft

    def get_error(self) -> str:
        return self._error

    def is_accepting(self) -> bool:
        return bool(self._call("is_accepting"))

    def compute_bitmask(self) -> bytes:
        return self._call("compute_bitmask", allowance=_MASK) or b""

    def validate_tokens(self, tokens: list[int]) -> int:
        return self._call("validate_tokens", tokens) or 0

    def try_consume_tokens(self, tokens: list[int]) -> int:
        return self._call("try_consume_tokens", tokens) or 0

    def rollback(self, count: int) -> None:
        self._call("rollback", count)

    def _call(self, method: str, *args: Any, allowance: float = _OTHER) -> Any:
        if not self._error and (self._ahead > _AHEAD or self._budget.is_spent(self._grammar)):
            self._error = _TOO_SLOW
        if self._error:
            return None
        result, seconds, self._error = self._timed(method, args)
        self._budget.charge(self._grammar, seconds)
        self._ahead = max(self._ahead + seconds - allowance, 0.0)
        return result

    def _timed(self, method: str, args: tuple[Any, ...]) -> tuple[Any, float, str]:
        """The result, the CPU time and the matcher's error."""
        raise NotImplementedError


class LocalMatcher(MeteredMatcher):
    """For a grammar that is too small for any one call to take long, since none can be interrupted."""

    def __init__(self, budget: StepBudget, grammar: object, start: LLMatcher) -> None:
        super().__init__(budget, grammar)
        self._matcher = start.deep_copy()

    def validate_tokens(self, tokens: list[int]) -> int:
        if len(tokens) <= _BYTES_A_CALL:
            return super().validate_tokens(tokens)
        if taken := self.try_consume_tokens(tokens):
            self.rollback(taken)
        return taken

    def try_consume_tokens(self, tokens: list[int]) -> int:
        taken = 0
        for start in range(0, len(tokens), _BYTES_A_CALL):
            if taken < start:
                break
            taken += super().try_consume_tokens(tokens[start : start + _BYTES_A_CALL])
        return taken

    def _timed(self, method: str, args: tuple[Any, ...]) -> tuple[Any, float, str]:
        began = time.thread_time()
        return getattr(self._matcher, method)(*args), time.thread_time() - began, self._matcher.get_error()


class HostedMatcher(MeteredMatcher):
    """One in a worker, which is killed if a call takes too long. `dropped` is shared by all of that host."""

    def __init__(
        self, budget: StepBudget, host: Host, work: GrammarWork, dropped: deque[int], start: int
    ) -> None:
        super().__init__(budget, host)
        self._host, self._work, self._dropped, self._start = host, work, dropped, start
        self._number = next(_numbers)

    def __del__(self) -> None:
        self._dropped.append(self._number)

    def _timed(self, method: str, args: tuple[Any, ...]) -> tuple[Any, float, str]:
        self._budget.charge(self._grammar, _ROUND_TRIP)
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        try:
            return self._host.run(
                self._work.call, self._start, self._number, method, args, dropped, limit=_HOSTED_CALL
            )
        except WeirError as error:
            return None, _HOSTED_CALL.seconds, _TOO_SLOW if isinstance(error, OverLimit) else error.message
