"""The `max_sequences` choices that may be on the engines at once, shared fairly."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from weir_decoder.generation import Generation
from weir_engine.fair_queue import Claim, FairQueue
from weir_engine.stats import Stats


class SlotClaim(Claim):
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self.paused = False
        self.granted = asyncio.Event()
        # While its task works in a slot, this interrupts it.
        self.scope: asyncio.Timeout | None = None


class Slots:
    def __init__(self, most: int, totals: Stats) -> None:
        self._most, self._totals = most, totals
        self._queue: FairQueue[SlotClaim] = FairQueue()
        self.add, self.remove = self._queue.add, self._queue.remove

    def admit(self) -> None:
        if self._queue.waiting:
            self._queue.admit(lambda claim: not (claim.paused or claim.scope), self._place)

    @asynccontextmanager
    async def held(self, claim: SlotClaim) -> AsyncIterator[asyncio.Timeout]:
        """Waits for a slot. The block ends early, with its scope expired, if the slot goes to another."""
        while claim in self._queue.waiting:
            claim.granted.clear()
            await claim.granted.wait()
        try:
            async with asyncio.timeout(None) as claim.scope:
                yield claim.scope
        except TimeoutError:
            if not (claim.scope and claim.scope.expired()):
                raise
        finally:
            claim.scope = None

    def give_way(self, claim: SlotClaim) -> None:
        """For a choice that has left its block unfinished."""
        if claim not in self._queue.waiting:
            self._queue.put_back(claim)
        self.admit()

    def _place(self, claim: SlotClaim) -> bool:
        if len(self._queue.running) >= self._most:
            if not (other := self._queue.displaced_by(claim)):
                return False
            self._queue.put_back(other)
            self._totals.preemptions += 1
            if other.scope:
                other.scope.reschedule(0)
        claim.granted.set()
        return True
