"""Decides, for any backend, which sequence starts next and which one gives way. It needs no torch.

Keys share by weight. Within a key, a lower `priority` goes first, then the request with the fewest running
sequences, then the oldest. So a priority takes nothing from another key.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from weir_engine.interface import Generation

# A request of at most this many steps is small. A stream that makes way for one waits no longer than that.
_SMALL = 64
# About this many of a prompt's tokens cost as much as one step.
_PROMPT_TOKENS_A_STEP = 16
# With more keys than slots, the keys take turns of this many tokens.
_TURN = 32

_IN_ORDER, _BY_SIZE = attrgetter("priority", "arrival"), attrgetter("priority", "size", "arrival")


class Claim:
    """One generation's claim to run."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.key, self.weight, request, self.priority = generation.share
        self.request = self.key, request or generation.stream
        self.arrival = 0
        self.size = self.steps_left()
        self.preempted = False
        # The generation's draws when it last started.
        self.started_after = 0

    @property
    def small(self) -> bool:
        return self.size <= _SMALL and not self.preempted

    def steps_left(self) -> int:
        """An upper bound, since only `max_tokens` is known."""
        generation = self.generation
        output = generation.turn.max_tokens - len(generation.turn.tokens)
        return output + (0 if generation.draws else len(generation.prompt) // _PROMPT_TOKENS_A_STEP)

    def has_drawn(self, tokens: int) -> bool:
        """Since it last started."""
        return self.generation.draws - self.started_after >= tokens


C = TypeVar("C", bound=Claim)


class _Line(Generic[C]):
    """The waiting claims of one key."""

    def __init__(self) -> None:
        self.claims: list[C] = []
        self.small: list[C] = []

    def add(self, claim: C) -> None:
        insort(self.claims, claim, key=_IN_ORDER)
        if claim.small:
            insort(self.small, claim, key=_BY_SIZE)

    def remove(self, claim: C) -> None:
        del self.claims[bisect_left(self.claims, _IN_ORDER(claim), key=_IN_ORDER)]
        if claim.small:
            del self.small[bisect_left(self.small, _BY_SIZE(claim), key=_BY_SIZE)]

    def first(self, slots: Counter[Hashable], ready: Callable[[C], bool]) -> C | None:
        best, fewest = None, 0
        for claim in self.claims:
            if best and (not fewest or claim.priority > best.priority):
                break
            if (not best or slots[claim.request] < fewest) and ready(claim):
                best, fewest = claim, slots[claim.request]
        return best


class FairQueue(Generic[C]):
    def __init__(self) -> None:
        # In the order in which they started.
        self.running: list[C] = []
        self.waiting: dict[C, None] = {}
        # The key that has gone longest without a turn is first.
        self._lines: dict[str, _Line[C]] = {}
        self._arrivals = count()
        self._key_slots: Counter[Hashable] = Counter()
        self._request_slots: Counter[Hashable] = Counter()

    def add(self, claim: C) -> None:
        if not claim.preempted:
            claim.arrival = next(self._arrivals)
        self.waiting[claim] = None
        self._lines.setdefault(claim.key, _Line()).add(claim)

    def remove(self, claim: C) -> None:
        if claim in self.waiting:
            del self.waiting[claim]
            (line := self._lines[claim.key]).remove(claim)
            if not line.claims:
                del self._lines[claim.key]
        else:
            self.running.remove(claim)
            self._count(claim, -1)

    def put_back(self, claim: C) -> None:
        """Makes a running claim wait again, in its old place among its key's."""
        self.remove(claim)
        claim.preempted = True
        self.add(claim)

    def admit(self, ready: Callable[[C], bool], place: Callable[[C], bool]) -> None:
        """Starts claims while `place` finds them room. To make some, it may `put_back` others."""
        blocked: dict[str, C] = {}
        while claim := self._next(ready, blocked):
            if place(claim):
                self._start(claim)
            else:
                blocked[claim.key] = claim
        for key, first in blocked.items():
            small = (each for each in self._lines[key].small if not self._request_slots[each.request])
            if (claim := next(filter(ready, small), first)) is not first and place(claim):
                self._start(claim)

    def held(self, measure: Callable[[C], int]) -> Counter[Hashable]:
        """How much the running claims of each key hold."""
        held: Counter[Hashable] = Counter()
        for claim in self.running:
            held[claim.key] += measure(claim)
        return held

    def last_in_line(self, claims: Iterable[C], held: Counter[Hashable]) -> C:
        """The running claim with the least right to what `held` counts."""
        slots = self._request_slots
        return max(claims, key=lambda c: (held[c.key] / c.weight, c.priority, slots[c.request], c.arrival))

    def displaced_by(self, claim: C, measure: Callable[[C], int] | None = None, need: int = 1) -> C | None:
        """The running claim that must give this one its slot, or what `measure` counts, if any must.

        None that is displaced could at once displace the other in turn, so equals simply wait.
        """
        held = self.held(measure) if measure else self._key_slots
        own = held[claim.key]
        others = [c for c in self.running if c.key != claim.key] if len(held) > bool(own) else []
        if others:
            last = self.last_in_line(others, held)
            left = held[last.key] - (measure(last) if measure else 1)
            if left / last.weight >= (own + need) / claim.weight or (not own and held[last.key] >= 2 * need):
                return last
        if not (own or measure) and (done := next((c for c in others if c.has_drawn(_TURN)), None)):
            return done
        return self._of_wider_request(claim) or self._much_longer(claim, any_key=not own)

    def _of_wider_request(self, claim: C) -> C | None:
        """It ignores priority, or one request with a low number could take every slot from its key."""
        slots = self._request_slots
        if len(slots) == len(self.running):
            return None
        wider = (
            c for c in self.running if c.key == claim.key and slots[c.request] > slots[claim.request] + 1
        )
        return max(wider, key=lambda c: (slots[c.request], c.arrival), default=None)

    def _much_longer(self, claim: C, any_key: bool) -> C | None:
        if not claim.small or self._request_slots[claim.request]:
            return None
        longer = (
            each
            for each in self.running
            if (each.priority >= claim.priority if each.key == claim.key else any_key)
            and each.steps_left() > 2 * claim.size
            # So it runs for half of the time, however many small requests come.
            and (not each.preempted or each.has_drawn(claim.size))
        )
        return max(longer, key=Claim.steps_left, default=None)

    def _next(self, ready: Callable[[C], bool], blocked: Container[str]) -> C | None:
        lines = (line for key, line in self._lines.items() if key not in blocked)
        firsts = filter(None, (line.first(self._request_slots, ready) for line in lines))
        return min(firsts, key=lambda claim: self._key_slots[claim.key] / claim.weight, default=None)

    def _start(self, claim: C) -> None:
        self.remove(claim)
        self.running.append(claim)
        self._count(claim, 1)
        claim.started_after = claim.generation.draws

    def _count(self, claim: C, change: int) -> None:
        for slots, holder in (self._key_slots, claim.key), (self._request_slots, claim.request):
            slots[holder] += change
            if not slots[holder]:
                del slots[holder]
        if line := self._lines.pop(claim.key, None):
            self._lines[claim.key] = line


def interleaved(claims: Iterable[C]) -> list[C]:
    """In an order of which any start is shared fairly. Equals keep the order that they have."""
    seen: Counter[Hashable] = Counter()

    def turn(holder: Hashable) -> int:
        seen[holder] += 1
        return seen[holder]

    by_request = sorted(claims, key=lambda claim: turn(claim.request))
    # Each key's first comes before any second, or a heavy key could leave a light one out of every step.
    return sorted(by_request, key=lambda claim: (turn(claim.key) - 1) / claim.weight)
