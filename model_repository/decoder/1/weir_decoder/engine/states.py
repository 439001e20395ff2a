"""The cache's bookkeeping for a model with recurrent layers, whose state cannot be truncated."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from weir_decoder.engine.blocks import PagedCache, Pages, digests
from weir_decoder.engine.checkpoints import Checkpoint, Checkpoints
from weir_decoder.model.runner import BLANK_STATE, BLOCK_SIZE, Ints

# Snapshots that one sequence may hold.
RING = 8
# Tokens between checkpoints while decoding.
_STRIDE = 4 * BLOCK_SIZE
# A checkpoint inside a prompt costs one more pass, so it must be this far from the last.
_WORTH_A_PASS = 2 * BLOCK_SIZE
# Templates leave a prompt's last few tokens, such as an opened `<think>`, out of the next turn.
_LOOSE_END = 8


class _Snapshot(NamedTuple):
    length: int
    slot: int


@dataclass(slots=True)
class _Held:
    """One sequence's share of the states."""

    # The state after all of its cached tokens.
    slot: int = BLANK_STATE
    snapshots: list[_Snapshot] = field(default_factory=list)
    # The last one on its way.
    checkpoint: Checkpoint | None = None
    # Where its prompt leaves what is cached, and where its prefill was told to stop.
    branch: int = 0
    stop: int = 0


class HybridCache(PagedCache):
    """A slot with several holders is never written: the next step moves on to a new one."""

    recurrent = True

    def __init__(self, total: int, slots: int) -> None:
        super().__init__(total)
        self.states_total = slots - 1
        # The other half is for snapshots and checkpoints.
        self.most_sequences = self.states_total // 2
        self._slot_holders = [0] * slots
        self._free_slots = [slot for slot in reversed(range(slots)) if slot != BLANK_STATE]
        self._held: defaultdict[Pages, _Held] = defaultdict(_Held)
        self._checkpoints = Checkpoints()

    @property
    def states_used(self) -> int:
        slots = {held.slot for held in self._held.values()}
        slots.update(snapshot.slot for held in self._held.values() for snapshot in held.snapshots)
        return len(slots - {BLANK_STATE})

    def truncate(self, pages: Pages, length: int) -> None:
        """Go back to the last snapshot within `length`, or else to the start, from where it can fork."""
        if length >= pages.length:
            return
        held = self._held[pages]
        while held.snapshots and held.snapshots[-1].length > length:
            self._let_go(held.snapshots.pop().slot)
        back = held.snapshots[-1] if held.snapshots else _Snapshot(0, BLANK_STATE)
        super().truncate(pages, back.length)
        self._move(held, back.slot)
        while held.checkpoint and held.checkpoint.length > back.length:
            held.checkpoint = held.checkpoint.parent

    def fork(self, pages: Pages, tokens: "array[int]") -> None:
        """Keys and values are of use only as far as a checkpoint goes with them."""
        held = self._held[pages]
        # Blocks past a snapshot must stay its own, to be written again.
        if held.snapshots:
            return
        found = list(takewhile(self._block_of.__contains__, digests(pages, tokens, len(tokens) - 1)))
        held.branch = (len(pages.digests) + len(found)) * BLOCK_SIZE
        while found and found[-1] not in self._checkpoints:
            found.pop()
        if not found:
            return
        checkpoint = self._checkpoints.use(found[-1])
        if checkpoint.length > pages.length:
            for digest in found:
                self._share(pages, self._block_of[digest], digest)
            pages.length, held.checkpoint = checkpoint.length, checkpoint
            self._move(held, checkpoint.slot)

    def free(self, pages: Pages) -> None:
        super().free(pages)
        if held := self._held.pop(pages, None):
            for slot in (held.slot, *(snapshot.slot for snapshot in held.snapshots)):
                self._let_go(slot)

    def offer(self, pages: Pages, tokens: "array[int]") -> None:
        held, length = self._held[pages], pages.length
        super().offer(pages, tokens[: held.snapshots[0].length] if held.snapshots else tokens)
        if not length or length % (BLOCK_SIZE if length == held.stop else _STRIDE):
            return
        *_, digest = *pages.digests[-1:], *digests(pages, tokens, length)
        if digest not in self._checkpoints:
            self._checkpoints.add(digest, Checkpoint(length, self._hold(held.slot), held.checkpoint))
        held.checkpoint = self._checkpoints.use(digest)

    def reach(self, pages: Pages, tokens: "array[int]") -> int:
        held = self._held[pages]
        end = (len(tokens) - _LOOSE_END) // BLOCK_SIZE * BLOCK_SIZE
        least = max(pages.length + 1, (held.checkpoint.length if held.checkpoint else 0) + _WORTH_A_PASS)
        held.stop = min((stop for stop in (held.branch, end) if stop >= least), default=len(tokens))
        return held.stop

    def advance(self, stepping: Iterable[Pages]) -> Ints:
        moves = []
        for pages in stepping:
            held = self._held[pages]
            source = held.slot
            while self._shared(source) and not self._free_slots:
                self._give_up_one()
            if self._shared(source):
                self._move(held, self._free_slots.pop())
            moves.append((source, held.slot))
        for pages, held in self._held.items():
            pages.floor = held.snapshots[0].length if held.snapshots else sys.maxsize
        return np.array(moves, np.int32)

    def keep(self, pages: Pages, lengths: list[int]) -> None:
        held = self._held[pages]
        ring = held.snapshots
        if lengths[-1:] == [pages.length] and not (ring and ring[-1].length == pages.length):
            ring.append(_Snapshot(pages.length, self._hold(held.slot)))
        while ring and (not lengths or (len(ring) > 1 and ring[1].length <= lengths[0])):
            self._let_go(ring.pop(0).slot)
        # The oldest stays: a rollback most often goes there, and any later place can be computed from it.
        if len(ring) > RING:
            self._let_go(ring.pop(1).slot)

    def _forget(self, digest: bytes) -> None:
        super()._forget(digest)
        if digest in self._checkpoints:
            self._let_go(self._checkpoints.remove(digest).slot)

    def _shared(self, slot: int) -> bool:
        return slot == BLANK_STATE or self._slot_holders[slot] > 1

    def _give_up_one(self) -> None:
        """With no free slot there is a checkpoint or a snapshot, since slots outnumber sequences."""
        if self._checkpoints:
            self._let_go(self._checkpoints.evict().slot)
        else:
            self._let_go(max((held.snapshots for held in self._held.values()), key=len).pop().slot)

    def _move(self, held: _Held, slot: int) -> None:
        left, held.slot = held.slot, self._hold(slot)
        self._let_go(left)

    def _hold(self, slot: int) -> int:
        self._slot_holders[slot] += 1
        return slot

    def _let_go(self, slot: int) -> None:
        if slot != BLANK_STATE:
            self._slot_holders[slot] -= 1
            if not self._slot_holders[slot]:
                self._free_slots.append(slot)
