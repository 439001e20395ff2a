"""Threads that go through a pass's phases together, each taking tasks as it gets to them.

A phase ends when its tasks are done, not when every thread has arrived. So a thread that has lost
its core to Triton or the shim holds nobody up, unless it is in the middle of a task.
"""

import numpy as np

from weir_decoder.model.cpu.native import (
    Words,
    address,
    aligned,
    atomic_add,
    atomic_read,
    atomic_swap_if,
    give_way,
    kernel,
)

_SPINS_BEFORE_YIELD = 4000
# Rows of the board, a cache line apart. Counts run on through the phases of a pass.
_CLAIMED, _DONE, _FIRST_MEMBER = 0, 1, 2


def new_board(threads: int) -> Words:
    """What the threads share. Zero it before each pass."""
    return aligned((_FIRST_MEMBER + threads, 16), np.int64)


@kernel
def members(board: Words) -> int:
    return len(board) - _FIRST_MEMBER


@kernel
def claim(board: Words, member: int, count: int) -> tuple[int, int]:
    """The next run of a phase's `count` tasks, or an empty one once all are done. Call it until then."""
    own = board[_FIRST_MEMBER + member]
    base, held = own[0], own[1]
    claimed, done = address(board[_CLAIMED]), address(board[_DONE])
    if held:
        atomic_add(done, held)
    start = atomic_read(claimed)
    while start < base + count:
        # Long runs first, which stream well, and short ones last, which end together.
        size = max(1, (base + count - start) // (members(board) + 1))
        if atomic_swap_if(claimed, start, start + size):
            own[1] = size
            return start - base, start - base + size
        start = atomic_read(claimed)
    spins = 0
    while atomic_read(done) < base + count:
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            give_way()
    own[0], own[1] = base + count, 0
    return 0, 0
