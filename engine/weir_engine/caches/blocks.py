"""The KV cache's block manager: allocation, reference counts and prefix caching."""

import hashlib
import sys
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from weir_engine.runner import BLOCK_SIZE, Ints


@dataclass(slots=True, eq=False)
class BlockTable:
    """The KV cache blocks of one sequence."""

    # Only sequences with the same salt reuse one another's blocks.
    salt: bytes = b""
    # By a block's index, what its hash covers besides its tokens: the pixels of images.
    marks: dict[int, bytes] = field(default_factory=dict)
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    # The hash of each leading block that is full and in the prefix cache. Such a block is read-only.
    digests: list[bytes] = field(default_factory=list)
    # Tokens whose keys and values are in `blocks`; at least len(digests) * BLOCK_SIZE.
    length: int = 0


class PagedCache:
    """The scheduler's interface to the cache, implemented for attention-only models."""

    recurrent = False
    most_sequences = sys.maxsize
    states_total = 0
    window_places: Ints | None = None

    def __init__(self, total: int) -> None:
        self.total = total
        self._ref_counts = [0] * total
        # A stack, so that memory already touched is used again first.
        self._free = list(reversed(range(total)))
        # Cached blocks that no sequence references, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def states_used(self) -> int:
        return 0

    def extend(self, block_table: BlockTable, length: int, spare: int = 0) -> bool:
        """Make room for `length` tokens, if that leaves `spare` blocks."""
        needed = -(-length // BLOCK_SIZE) - len(block_table.blocks)
        if needed <= 0:
            return True
        if needed + spare > self.available:
            return False
        for _ in range(needed):
            block_table.blocks.append(self._allocate())
        return True

    def truncate(self, block_table: BlockTable, length: int) -> None:
        """Keep at most `length` tokens. A cut inside a shared block drops that whole block."""
        if length < len(block_table.digests) * BLOCK_SIZE:
            whole = length // BLOCK_SIZE
            # Release the tail first, so that a prefix is evicted later than what follows it.
            for block in reversed(block_table.blocks[whole:]):
                self._release(block)
            del block_table.blocks[whole:], block_table.digests[whole:]
            length = whole * BLOCK_SIZE
        block_table.length = min(block_table.length, length)

    def free(self, block_table: BlockTable) -> None:
        while block_table.blocks:
            self._release(block_table.blocks.pop())
        block_table.digests.clear()
        block_table.length = 0

    def fork(self, block_table: BlockTable, tokens: "array[int]") -> None:
        """Reuse the longest cached prefix. The last token is always computed, since its logits are needed."""
        if found := self._cached(block_table, tokens):
            self._share(block_table, found)
            block_table.length = max(block_table.length, len(block_table.digests) * BLOCK_SIZE)

    def offer(self, block_table: BlockTable, tokens: "array[int]") -> None:
        """Add the sequence's newly filled blocks to the prefix cache."""
        if block_table.length >= (len(block_table.digests) + 1) * BLOCK_SIZE:
            self._offer(block_table, tokens, block_table.length)

    def reach(self, block_table: BlockTable, tokens: "array[int]") -> int:
        """The position at which the sequence's next prefill chunk must end, at the latest."""
        return len(tokens)

    def advance(self, stepping: Iterable[BlockTable]) -> Ints | None:
        """For a step over these sequences, the slots of recurrent state that each reads and writes."""
        return None

    def draft_room(self, block_table: BlockTable) -> int:
        """The longest draft that may follow the sequence's next token."""
        return sys.maxsize

    def can_overlap(self) -> bool:
        """Whether every sequence could take back its next step, at no other sequence's cost."""
        return True

    def before_speculating(self, block_table: BlockTable, tokens: "array[int]") -> None:
        """Prepare to take back any part of a step with tokens that the rules have not judged yet."""

    def floor(self, block_table: BlockTable) -> int:
        """The shortest length that the sequence can go back to without computing its prompt again."""
        return 0

    def keep(self, block_table: BlockTable, lengths: list[int]) -> None:
        """Prepare for a rollback to any of these lengths (ascending), and drop what others needed."""

    def _offer(self, block_table: BlockTable, tokens: "array[int]", length: int) -> None:
        # The last token runs again if the rules refuse the one after it, so its block stays writable.
        full = list(digests(block_table, tokens, min(length, len(tokens) - 1)))
        for index, digest in enumerate(full, len(block_table.digests)):
            self._digest_of[self._block_of.setdefault(digest, block_table.blocks[index])] = digest
        self._share(block_table, full)

    def _cached(self, block_table: BlockTable, tokens: "array[int]") -> list[bytes]:
        """The hashes of the sequence's next blocks, for as long as the cache has them."""
        return list(takewhile(self._block_of.__contains__, digests(block_table, tokens, len(tokens) - 1)))

    def _share(self, block_table: BlockTable, found: list[bytes]) -> None:
        """Make these cached blocks the sequence's next full ones, in place of any that it had there."""
        blocks = array("i", map(self._block_of.__getitem__, found))
        for block in blocks:
            self._ref_counts[block] += 1
            self._evictable.pop(block, None)
        place = slice(len(block_table.digests), len(block_table.digests) + len(blocks))
        for own in block_table.blocks[place]:
            self._release(own)
        block_table.blocks[place] = blocks
        block_table.digests += found

    def _allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            self._forget(self._digest_of.pop(block))
        self._ref_counts[block] = 1
        return block

    def _forget(self, digest: bytes) -> None:
        del self._block_of[digest]

    def _release(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        if block in self._digest_of:
            self._evictable[block] = None
        else:
            self._free.append(block)


def digests(block_table: BlockTable, tokens: "array[int]", length: int) -> Iterator[bytes]:
    """Yields the chained hash of each full block within `length` that has not been hashed yet."""
    digest = block_table.digests[-1] if block_table.digests else block_table.salt
    for end in range((len(block_table.digests) + 1) * BLOCK_SIZE, length + 1, BLOCK_SIZE):
        own = tokens[end - BLOCK_SIZE : end].tobytes() + block_table.marks.get(end // BLOCK_SIZE - 1, b"")
        digest = hashlib.blake2b(digest + own, digest_size=16).digest()
        yield digest
