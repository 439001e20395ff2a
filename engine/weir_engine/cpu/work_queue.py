"""A lock-free work queue. A forward pass is a series of phases, and threads claim each phase's tasks.

A phase ends when its tasks are done, not when every thread reaches a barrier. So a thread that has lost its
core to Triton or the shim delays no other, unless it is in the middle of a task.
"""

from collections.abc import Iterator

import numpy as np

from weir_engine.cpu.native import (
    Words,
    address,
    aligned,
    atomic_add,
    atomic_read,
    atomic_swap_if,
    kernel,
    sched_yield,
)

_SPINS_BEFORE_YIELD = 4000
# The queue's rows: two shared counters, then one row per thread, each on its own cache line. The counters
# keep rising through the phases of a pass.
_CLAIMED, _DONE, _FIRST_THREAD = 0, 1, 2


def new_board(threads: int) -> Words:
    """The queue's shared memory. Zero it before each pass."""
    return aligned((_FIRST_THREAD + threads, 16), np.int64)


@kernel
def num_threads(queue: Words) -> int:
    return len(queue) - _FIRST_THREAD


@kernel
def claim(queue: Words, thread: int, count: int) -> tuple[int, int]:
    """Claim the next range of this phase's `count` tasks.

    Call it until it returns an empty range, which it does only once every thread's tasks are done.
    """
    own = queue[_FIRST_THREAD + thread]
    base, in_progress = own[0], own[1]
    claimed, done = address(queue[_CLAIMED]), address(queue[_DONE])
    if in_progress:
        atomic_add(done, in_progress)
    start = atomic_read(claimed)
    while start < base + count:
        # Large ranges first, for sequential memory access, and small ones last, so that threads finish
        # together.
        size = max(1, (base + count - start) // (num_threads(queue) + 1))
        if atomic_swap_if(claimed, start, start + size):
            own[1] = size
            return start - base, start - base + size
        start = atomic_read(claimed)
    spins = 0
    while atomic_read(done) < base + count:
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            sched_yield()
    own[0], own[1] = base + count, 0
    return 0, 0


@kernel
def tasks(queue: Words, thread: int, count: int) -> Iterator[int]:
    """This thread's share of a phase's `count` tasks. It ends once every thread's are done."""
    while True:
        start, stop = claim(queue, thread, count)
        if start == stop:
            return
        for task in range(start, stop):  # noqa: UP028 (numba has no `yield from`)
            yield task
