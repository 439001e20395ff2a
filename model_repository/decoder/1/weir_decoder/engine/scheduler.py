"""Which rows the next step computes."""

import time
from collections import deque
from collections.abc import Container

from msgspec import Struct

from weir_decoder.engine.blocks import PagedCache
from weir_decoder.engine.sequence import Sequence

# Each row of a prompt that is scored costs a row of logits.
_SCORED_ROWS = 256


class Chunk(Struct, frozen=True, gc=False):
    """A sequence's rows in one step: its tokens from `start` to `end`, then a draft."""

    sequence: Sequence
    start: int
    end: int
    draft: list[int]
    # It reaches the sequence's last token, so it yields the next.
    final: bool
    # The places in the sequence for which it must give logits.
    predicted: range


class Scheduler:
    def __init__(self, cache: PagedCache, max_sequences: int) -> None:
        self.cache = cache
        self.max_sequences = min(max_sequences, cache.most_sequences)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self.preemptions = 0
        # The last one that did not fit, and the room that there was.
        self._refused: tuple[Sequence, int] | None = None

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.free(sequence.pages)
        self._refused = None

    def plan(self, busy_budget: int, idle_budget: int, ahead: Container[Sequence]) -> list[Chunk]:
        """A row for every stream that decodes, and prompt rows up to a budget.

        `busy_budget` applies while streams decode. Those `ahead` have one more token than the host knows.
        """
        decodes = self._decodes(ahead)
        self._admit(ahead)
        return decodes + self._prefills(busy_budget if decodes else idle_budget, decodes)

    def _decodes(self, ahead: Container[Sequence]) -> list[Chunk]:
        chunks = []
        # Preemption shortens the list from its end, which the loop has not reached.
        for sequence in self.running:
            # A prompt that is only echoed may fill the context, and no token follows it.
            end = len(sequence.tokens) + (sequence in ahead and not sequence.prompt_only)
            pages, draft = sequence.pages, sequence.draft
            if sequence.paused or sequence.unscored:
                continue
            if not self.cache.extend(pages, end + len(draft)):
                draft = []
                if not self._make_room(sequence, end):
                    continue
            if pages.length == end - 1:
                chunks.append(Chunk(sequence, end - 1, end, draft, True, range(end, end + len(draft) + 1)))
        return chunks

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Preempt the newest sequences until this one fits, or has been preempted itself."""
        while not self.cache.extend(sequence.pages, length):
            newest = self.running.pop()
            self.cache.free(newest.pages)
            self.waiting.appendleft(newest)
            newest.preempted = True
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _admit(self, ahead: Container[Sequence]) -> None:
        if not self.waiting:
            return
        # A request's other choices wait for the first one's prompt, and then fork from it.
        prefilling = {s.stream for s in self.running if s.pages.length < s.prompt_length - 1}
        for sequence in list(self.waiting):
            if len(self.running) >= self.max_sequences:
                return
            if sequence.paused or sequence in ahead or (sequence.choice and sequence.stream in prefilling):
                continue
            # To try again would hash its whole prompt in every step.
            room = self.cache.available - len(self.running)
            if self._refused and self._refused[0] is sequence and room <= self._refused[1]:
                return
            self._fork(sequence)
            # A spare block each, or the next few tokens would preempt it again.
            if not self.cache.extend(sequence.pages, len(sequence.tokens), spare=len(self.running)):
                self.cache.free(sequence.pages)
                self._refused = sequence, room
                return
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.admitted_at = min(sequence.admitted_at, time.monotonic())
            if sequence.pages.length < sequence.prompt_length - 1:
                prefilling.add(sequence.stream)

    def _prefills(self, budget: int, decodes: list[Chunk]) -> list[Chunk]:
        if len(decodes) == len(self.running):
            return []
        planned = {chunk.sequence for chunk in decodes}
        pending = [s for s in self.running if not s.paused and s not in planned and _left(s) > 0]
        # One that another thread has resumed since `_decodes` may lack its blocks.
        pending = [s for s in pending if self.cache.extend(s.pages, len(s.tokens))]
        if not pending:
            return []
        if any(sequence.unscored for sequence in pending):
            budget = min(budget, _SCORED_ROWS)
        # The oldest has half the budget, so it cannot starve; the rest lets short prompts pass long ones.
        shares = [(pending[0], budget // 2), *((s, budget) for s in sorted(pending, key=_left))]
        rows: dict[Sequence, int] = {}
        for sequence, share in shares:
            if not budget:
                break
            self._fork(sequence)
            ahead = self.cache.reach(sequence.pages, sequence.tokens) - sequence.pages.length
            if more := min(share, budget, ahead - rows.get(sequence, 0)):
                rows[sequence] = rows.get(sequence, 0) + more
                budget -= more
        return [_prefill(sequence, count) for sequence, count in rows.items()]

    def _fork(self, sequence: Sequence) -> None:
        if sequence.unscored:
            return
        before = sequence.pages.length
        self.cache.fork(sequence.pages, sequence.tokens)
        # After a preemption or a rollback, what it finds is its own work.
        if not (sequence.draws or sequence.preempted):
            # Counted afresh at each try to admit it.
            sequence.cached_tokens = (
                (sequence.cached_tokens if before else 0) + sequence.pages.length - before
            )


def _left(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.pages.length


def _prefill(sequence: Sequence, rows: int) -> Chunk:
    start, unscored, final = sequence.pages.length, sequence.unscored, rows == _left(sequence)
    end = start + rows
    first = max(unscored.start, start + 1) if unscored else end
    return Chunk(sequence, start, end, [], final, range(first, end + 1 if final or unscored else 0))
