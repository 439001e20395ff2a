"""The cache manager for hybrid models, whose recurrent state cannot be truncated.

Earlier states are therefore saved. A snapshot belongs to one sequence, and serves its rollbacks, drafts and
overlapped steps. A checkpoint is in the prefix cache, and serves any request.
"""

import sys
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from weir_engine.caches.blocks import BlockTable, PagedCache, digests
from weir_engine.caches.checkpoints import Checkpoint, Checkpoints
from weir_engine.runner import BLANK_STATE, BLOCK_SIZE, Ints

# Snapshots that one sequence may hold.
RING = 8
# Tokens between checkpoints while decoding.
_CHECKPOINT_INTERVAL = 4 * BLOCK_SIZE
# A checkpoint inside a prompt splits its prefill into one more pass, so checkpoints are this far apart.
_MIN_CHECKPOINT_GAP = 2 * BLOCK_SIZE
# A prompt's checkpoint is at least this far before its end, because chat templates leave the last few tokens,
# such as an opened `<think>`, out of the next turn's prompt.
_PROMPT_TAIL = 8


class _Snapshot(NamedTuple):
    length: int
    slot: int


@dataclass(slots=True)
class _SequenceSlots:
    """The state slots that one sequence references."""

    # The state after all of its cached tokens.
    slot: int = BLANK_STATE
    snapshots: list[_Snapshot] = field(default_factory=list)
    # The latest checkpoint on this sequence's prefix.
    checkpoint: Checkpoint | None = None
    # Where its prompt diverges from the cached blocks, and where its current prefill chunk must end.
    branch: int = 0
    stop: int = 0


class HybridCache(PagedCache):
    """Adds copy-on-write state slots: a step that reads a shared slot writes to a new one."""

    recurrent = True

    def __init__(self, total: int, slots: int) -> None:
        super().__init__(total)
        self.states_total = slots - 1
        # The other half is for snapshots and checkpoints.
        self.most_sequences = self.states_total // 2
        self._slot_ref_counts = [0] * slots
        self._free_slots = [slot for slot in reversed(range(slots)) if slot != BLANK_STATE]
        self._slots: defaultdict[BlockTable, _SequenceSlots] = defaultdict(_SequenceSlots)
        self._checkpoints = Checkpoints()

    @property
    def states_used(self) -> int:
        slots = {owned.slot for owned in self._slots.values()}
        slots.update(snapshot.slot for owned in self._slots.values() for snapshot in owned.snapshots)
        return len(slots - {BLANK_STATE})

    def truncate(self, block_table: BlockTable, length: int) -> None:
        """Go back to the last snapshot within `length`, or else to the start, where `fork` can apply."""
        if length >= block_table.length:
            return
        owned = self._slots[block_table]
        while owned.snapshots and owned.snapshots[-1].length > length:
            self._release_slot(owned.snapshots.pop().slot)
        back = owned.snapshots[-1] if owned.snapshots else _Snapshot(0, BLANK_STATE)
        super().truncate(block_table, back.length)
        self._move(owned, back.slot)
        while owned.checkpoint and owned.checkpoint.length > back.length:
            owned.checkpoint = owned.checkpoint.parent

    def fork(self, block_table: BlockTable, tokens: "array[int]") -> None:
        """Reuse the longest cached prefix that ends at a checkpoint. KV blocks alone are not enough."""
        owned = self._slots[block_table]
        # Blocks past a snapshot must not be shared, since a rollback overwrites them.
        if owned.snapshots:
            return
        found = self._cached(block_table, tokens)
        owned.branch = (len(block_table.digests) + len(found)) * BLOCK_SIZE
        while found and found[-1] not in self._checkpoints:
            found.pop()
        if not found:
            return
        checkpoint = self._checkpoints.use(found[-1])
        if checkpoint.length > block_table.length:
            self._share(block_table, found)
            block_table.length, owned.checkpoint = checkpoint.length, checkpoint
            self._move(owned, checkpoint.slot)

    def free(self, block_table: BlockTable) -> None:
        super().free(block_table)
        if owned := self._slots.pop(block_table, None):
            for slot in (owned.slot, *(snapshot.slot for snapshot in owned.snapshots)):
                self._release_slot(slot)

    def offer(self, block_table: BlockTable, tokens: "array[int]") -> None:
        owned, length = self._slots[block_table], block_table.length
        settled = owned.snapshots[0].length if owned.snapshots else length
        if settled >= (len(block_table.digests) + 1) * BLOCK_SIZE:
            self._offer(block_table, tokens, settled)
        if not length or length % (BLOCK_SIZE if length == owned.stop else _CHECKPOINT_INTERVAL):
            return
        *_, digest = *block_table.digests[-1:], *digests(block_table, tokens, length)
        if digest not in self._checkpoints:
            self._checkpoints.add(digest, Checkpoint(length, self._retain_slot(owned.slot), owned.checkpoint))
        owned.checkpoint = self._checkpoints.use(digest)

    def reach(self, block_table: BlockTable, tokens: "array[int]") -> int:
        owned = self._slots[block_table]
        end = (len(tokens) - _PROMPT_TAIL) // BLOCK_SIZE * BLOCK_SIZE
        least = max(
            block_table.length + 1, (owned.checkpoint.length if owned.checkpoint else 0) + _MIN_CHECKPOINT_GAP
        )
        owned.stop = min((stop for stop in (owned.branch, end) if stop >= least), default=len(tokens))
        return owned.stop

    def advance(self, stepping: Iterable[BlockTable]) -> Ints:
        moves, left = [], []
        for block_table in stepping:
            owned = self._slots[block_table]
            source = owned.slot
            while self._shared(source) and not self._free_slots:
                self._give_up_one()
            if self._shared(source):
                owned.slot = self._retain_slot(self._free_slots.pop())
                left.append(source)
            moves.append((source, owned.slot))
        # Only now, so that no sequence writes a slot that another reads in the same step.
        for slot in left:
            self._release_slot(slot)
        return np.array(moves, np.int32)

    def draft_room(self, block_table: BlockTable) -> int:
        # If its snapshot were evicted, a rejected draft would cost the whole prompt.
        if self._spare_slots() <= 2 * len(self._slots):
            return 0
        # A checkpoint needs a step that ends there.
        return -(block_table.length + 1) % _CHECKPOINT_INTERVAL

    def can_overlap(self) -> bool:
        return self._spare_slots() >= len(self._slots)

    def before_speculating(self, block_table: BlockTable, tokens: "array[int]") -> None:
        """After a rejection the sequence returns here, and its next step computes any accepted rows again."""
        # The first step to run ahead would otherwise pass this length before it is offered.
        self.offer(block_table, tokens)
        self._snapshot(block_table)

    def floor(self, block_table: BlockTable) -> int:
        snapshots = self._slots[block_table].snapshots
        return snapshots[0].length if snapshots else sys.maxsize

    def keep(self, block_table: BlockTable, lengths: list[int]) -> None:
        ring = self._slots[block_table].snapshots
        if lengths[-1:] == [block_table.length]:
            self._snapshot(block_table)
        if not ring:
            return
        # A rollback goes to the last snapshot within its length.
        starts = [snapshot.length for snapshot in ring]
        needed = {bisect_right(starts, length) - 1 for length in lengths}
        for index in reversed(range(len(ring))):
            if index not in needed:
                self._release_slot(ring.pop(index).slot)
        # Keep the oldest: most rollbacks go there, and any later state can be recomputed from it.
        if len(ring) > RING:
            self._release_slot(ring.pop(1).slot)

    def _spare_slots(self) -> int:
        return len(self._free_slots) + len(self._checkpoints)

    def _snapshot(self, block_table: BlockTable) -> None:
        owned = self._slots[block_table]
        if not (owned.snapshots and owned.snapshots[-1].length == block_table.length):
            owned.snapshots.append(_Snapshot(block_table.length, self._retain_slot(owned.slot)))

    def _forget(self, digest: bytes) -> None:
        super()._forget(digest)
        if digest in self._checkpoints:
            self._release_slot(self._checkpoints.remove(digest).slot)

    def _shared(self, slot: int) -> bool:
        return slot == BLANK_STATE or self._slot_ref_counts[slot] > 1

    def _give_up_one(self) -> None:
        """Evict a checkpoint, or else a snapshot. One exists, since each sequence can have two slots."""
        if self._checkpoints:
            self._release_slot(self._checkpoints.evict().slot)
        else:
            self._release_slot(max((owned.snapshots for owned in self._slots.values()), key=len).pop().slot)

    def _move(self, owned: _SequenceSlots, slot: int) -> None:
        left, owned.slot = owned.slot, self._retain_slot(slot)
        self._release_slot(left)

    def _retain_slot(self, slot: int) -> int:
        self._slot_ref_counts[slot] += 1
        return slot

    def _release_slot(self, slot: int) -> None:
        if slot != BLANK_STATE:
            self._slot_ref_counts[slot] -= 1
            if not self._slot_ref_counts[slot]:
                self._free_slots.append(slot)
