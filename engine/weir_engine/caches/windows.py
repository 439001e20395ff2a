"""The cache manager for models whose sliding-window layers have a smaller pool of their own.

A block has a place in that pool only while it is in some sequence's window, and afterwards until the place is
needed. So a prefix hit or a rollback goes to the longest prefix whose last window is still there.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from weir_engine.caches.blocks import BlockTable, PagedCache
from weir_engine.runner import BLOCK_SIZE, WindowPool


class WindowedCache(PagedCache):
    def __init__(self, total: int, pool: WindowPool) -> None:
        super().__init__(total)
        self.window_places = self._places = np.zeros(total, np.int32)
        self._pool = pool
        self._free_places = list(reversed(range(pool.blocks)))
        # For each block that has a place, the number of windows that it is in.
        self._holders: dict[int, int] = {}
        # Those that are in none, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        # The range of each sequence's blocks that it holds.
        self._held: dict[BlockTable, range] = {}
        # Places are promised when a sequence grows, so that a step always finds them.
        self._promised: dict[BlockTable, int] = {}
        self._unpromised = pool.blocks - pool.per_step

    def extend(self, block_table: BlockTable, length: int, spare: int = 0) -> bool:
        most, promised = self._pool.per_sequence, self._promised.get(block_table, 0)
        more = max(0, min(-(-length // BLOCK_SIZE), most) - promised)
        growing = spare and sum(each < most for each in self._promised.values())
        if more + growing > self._unpromised or not super().extend(block_table, length, spare):
            return False
        self._promised[block_table] = promised + more
        self._unpromised -= more
        return True

    def truncate(self, block_table: BlockTable, length: int) -> None:
        if length < block_table.length:
            with self._moving(block_table):
                super().truncate(block_table, length)
                super().truncate(block_table, self._resumable(block_table.blocks, block_table.length))

    def free(self, block_table: BlockTable) -> None:
        with self._moving(block_table):
            super().free(block_table)
        del self._held[block_table]
        self._unpromised += self._promised.pop(block_table, 0)

    def fork(self, block_table: BlockTable, tokens: "array[int]") -> None:
        found = self._cached(block_table, tokens)
        own = len(block_table.digests)
        blocks = block_table.blocks[:own] + array("i", map(self._block_of.__getitem__, found))
        length = self._resumable(blocks, len(blocks) * BLOCK_SIZE)
        if length > block_table.length:
            with self._moving(block_table):
                self._share(block_table, found[: length // BLOCK_SIZE - own])
                block_table.length = length

    def offer(self, block_table: BlockTable, tokens: "array[int]") -> None:
        if block_table.length >= (len(block_table.digests) + 1) * BLOCK_SIZE:
            with self._moving(block_table):
                super().offer(block_table, tokens)

    def advance(self, stepping: Iterable[BlockTable]) -> None:
        for block_table in stepping:
            held, stop = self._held.get(block_table, range(0)), -(-block_table.length // BLOCK_SIZE)
            self._hold(block_table.blocks[held.stop : stop])
            self._held[block_table] = range(held.start, stop)

    def _window(self, length: int) -> range:
        """The blocks that the token after `length` others can see."""
        return range(max(0, length + 1 - self._pool.window) // BLOCK_SIZE, -(-length // BLOCK_SIZE))

    def _resumable(self, blocks: "array[int]", length: int) -> int:
        """The longest length, up to this one, whose whole window has places."""
        for index in reversed(range(-(-length // BLOCK_SIZE))):
            if index not in self._window(length):
                break
            if blocks[index] not in self._holders:
                length = index * BLOCK_SIZE
        return length

    @contextmanager
    def _moving(self, block_table: BlockTable) -> Iterator[None]:
        """Let go of the sequence's window, and then hold the one at its new length."""
        for index in self._held.get(block_table, ()):
            block = block_table.blocks[index]
            self._holders[block] -= 1
            if not self._holders[block]:
                self._idle[block] = None
        yield
        self._held[block_table] = window = self._window(block_table.length)
        self._hold(block_table.blocks[window.start : window.stop])

    def _hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block not in self._holders:
                if not self._free_places:
                    self._vacate(next(iter(self._idle)))
                self._places[block] = self._free_places.pop()
            self._holders[block] = self._holders.get(block, 0) + 1
            self._idle.pop(block, None)

    def _vacate(self, block: int) -> None:
        if block in self._holders:
            del self._holders[block], self._idle[block]
            self._free_places.append(int(self._places[block]))

    def _share(self, block_table: BlockTable, found: list[bytes]) -> None:
        # A cached block that has lost its place takes that of the copy which was just computed.
        computed = block_table.blocks[len(block_table.digests) : block_table.length // BLOCK_SIZE]
        for own, digest in zip(computed, found, strict=False):
            if (block := self._block_of[digest]) not in self._holders:
                self._places[block] = self._places[own]
                self._holders[block], self._idle[block] = self._holders.pop(own), self._idle.pop(own)
        super()._share(block_table, found)

    def _forget(self, digest: bytes) -> None:
        self._vacate(self._block_of[digest])
        super()._forget(digest)

    def _release(self, block: int) -> None:
        super()._release(block)
        if not self._ref_counts[block] and block not in self._digest_of:
            self._vacate(block)
