"""Chooses the sequences and tokens of the next step, and preempts when the cache is full."""

import time
from collections import deque
from collections.abc import Container

from msgspec import Struct

from weir_engine.caches.blocks import PagedCache
from weir_engine.scheduling.sequence import Sequence

# The prefill budget while prompt logprobs are wanted, since each token then needs a row of logits.
_SCORED_ROWS = 256


class Segment(Struct, frozen=True, gc=False):
    """A sequence's rows in one step: its tokens from `start` to `end`, then a draft.

    One with no rows is sampled from the sequence's `kept_logits`.
    """

    sequence: Sequence
    start: int
    end: int
    draft: list[int]
    # The segment includes the sequence's last token, so a new token is sampled from it.
    final: bool
    # The positions in the sequence whose tokens it must give logits for.
    predicted: range


class Scheduler:
    def __init__(self, cache: PagedCache, max_sequences: int) -> None:
        self.cache = cache
        self.max_sequences = min(max_sequences, cache.most_sequences)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self.preemptions = 0
        # The last sequence that could not be admitted, and the free blocks at that time.
        self._refused: tuple[Sequence, int] | None = None

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.free(sequence.block_table)
        self._refused = None

    def plan(self, busy_budget: int, idle_budget: int, ahead: Container[Sequence]) -> list[Segment]:
        """One decode row for each running sequence, plus prefill chunks up to a token budget.

        `busy_budget` applies while any sequence decodes. A sequence in `ahead` has one more token, sampled on
        the GPU, that the host has not read yet.
        """
        decodes = self._decodes(ahead)
        self._admit(ahead)
        # After a rejected draft or a rollback, a stream catches up by prefill, and its client is waiting.
        busy = decodes or any(s.generation.draws and not s.idle for s in self.running)
        return decodes + self._prefills(busy_budget if busy else idle_budget, decodes)

    def _decodes(self, ahead: Container[Sequence]) -> list[Segment]:
        segments = []
        preemptions = self.preemptions
        for sequence in list(self.running):
            if sequence.idle or sequence.generation.unscored:
                continue
            if self.preemptions > preemptions and sequence not in self.running:
                continue
            end, block_table, draft = len(sequence.tokens), sequence.block_table, sequence.draft
            if sequence in ahead:
                end += 1
                # The token in flight is the last, unless the rules refuse it.
                if end >= sequence.longest:
                    continue
            if not self.cache.extend(block_table, end + len(draft)):
                draft = []
                if not self._make_room(sequence, end):
                    continue
            if (start := block_table.length) >= end - 1:
                segments.append(Segment(sequence, start, end, draft, True, range(end, end + len(draft) + 1)))
        return segments

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Preempt paused sequences, then the newest, until this one fits or has been preempted itself."""
        while not self.cache.extend(sequence.block_table, length):
            if not self._preempt_paused():
                self._preempt(newest := self.running[-1])
                if newest is sequence:
                    return False
        return True

    def _preempt_paused(self) -> bool:
        """A client that reads slowly must not keep the others from running."""
        paused = next((sequence for sequence in reversed(self.running) if sequence.gives_way), None)
        if paused:
            self._preempt(paused)
        return paused is not None

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.free(sequence.block_table)
        self.waiting.appendleft(sequence)
        sequence.preempted = True
        self.preemptions += 1
        self._refused = None

    def _admit(self, ahead: Container[Sequence]) -> None:
        if not self.waiting:
            return
        # A request's other choices wait for the first one's prompt, and then fork from it.
        prefilling = {
            s.generation.stream
            for s in self.running
            if s.block_table.length < s.prompt_length - 1 and not s.turn.waiting
        }
        for sequence in list(self.waiting):
            if (
                sequence.idle
                or sequence in ahead
                or (sequence.generation.choice and sequence.generation.stream in prefilling)
            ):
                continue
            while not self._place(sequence):
                if not self._preempt_paused():
                    return
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.generation.started_at = min(sequence.generation.started_at, time.monotonic())
            if sequence.block_table.length < sequence.prompt_length - 1:
                prefilling.add(sequence.generation.stream)

    def _place(self, sequence: Sequence) -> bool:
        """Give a waiting sequence its blocks, if there is room for it."""
        if len(self.running) >= self.max_sequences:
            return False
        # Don't retry until more blocks are free, since each try hashes the whole prompt.
        room = self.cache.available - len(self.running)
        if self._refused and self._refused[0] is sequence and room <= self._refused[1]:
            return False
        self._fork(sequence)
        # Leave a spare block per running sequence, or the next few tokens would preempt this one.
        if self.cache.extend(sequence.block_table, len(sequence.tokens), spare=len(self.running)):
            return True
        self.cache.free(sequence.block_table)
        self._refused = sequence, room
        return False

    def _prefills(self, budget: int, decodes: list[Segment]) -> list[Segment]:
        if len(decodes) == len(self.running):
            return []
        planned = {segment.sequence for segment in decodes}
        pending = [s for s in self.running if not s.idle and s not in planned and _left(s) > 0]
        # A failed step frees blocks, and `_decodes` does not get them back for a prompt that is being scored.
        pending = [s for s in pending if self.cache.extend(s.block_table, len(s.tokens))]
        if not pending:
            return []
        if any(sequence.generation.unscored for sequence in pending):
            budget = min(budget, _SCORED_ROWS)
        # The oldest has half the budget, so it cannot starve; the rest lets short prompts pass long ones.
        shares = [(pending[0], budget // 2), *((s, budget) for s in sorted(pending, key=_left))]
        rows: dict[Sequence, int] = {}
        for sequence, share in shares:
            if budget <= 0:
                break
            self._fork(sequence)
            ahead = self.cache.reach(sequence.block_table, sequence.tokens) - sequence.block_table.length
            planned_rows = rows.get(sequence, 0)
            more = min(share, budget, ahead - planned_rows)
            if sequence.images:
                more = sequence.images.chunk(sequence.block_table.length + planned_rows, more, not rows)
            if more > 0:
                rows[sequence] = planned_rows + more
                budget -= more
        return [_prefill(sequence, count) for sequence, count in rows.items()]

    def _fork(self, sequence: Sequence) -> None:
        if sequence.generation.unscored:
            return
        before = sequence.block_table.length
        self.cache.fork(sequence.block_table, sequence.tokens)
        # A hit after a preemption or a rollback is the sequence's own work, so it is not reported as cached.
        if not (sequence.generation.draws or sequence.preempted):
            # Restart the count on each attempt at admission.
            sequence.generation.cached_tokens = (
                (sequence.generation.cached_tokens if before else 0) + sequence.block_table.length - before
            )


def _left(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.block_table.length


def _prefill(sequence: Sequence, rows: int) -> Segment:
    start, unscored, final = (
        sequence.block_table.length,
        sequence.generation.unscored,
        rows == _left(sequence),
    )
    end = start + rows
    first = max(unscored.start, start + 1) if unscored else end
    return Segment(sequence, start, end, [], final, range(first, end + 1 if final or unscored else 0))
